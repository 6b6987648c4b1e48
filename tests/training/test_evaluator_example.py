"""`examples/evaluator.py`, killed at random while its evaluator follows it."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import shardkeep as sk
from tests.support import scripts
from tests.support.oracle import assert_same
from tests.support.paths import ROOT

pytestmark = [pytest.mark.longest, pytest.mark.processes, pytest.mark.stress]


EXAMPLE = ROOT / "examples/evaluator.py"
# Each trainer is a fork of this process, which spares it the imports. JAX has not started yet.
FORKER = """
    import runpy
    train = runpy.run_path(sys.argv[1])["train"]

    def log(line):
        os.write(1, f"{line}\\n".encode())
        if line.startswith(f"step {pause_after} "):
            time.sleep(600)

    for request in sys.stdin:
        run, pause_after = request.split()
        if (child := os.fork()) == 0:
            print(os.getpid())
            train(run, log)
            os._exit(0)
        print("ended", os.waitpid(child, 0)[1])
"""


def test_a_killed_run_sees_the_same_batches_and_ends_with_the_same_bits(tmp_path):
    pytest.importorskip("grain")
    calm, killed, rng = tmp_path / "calm", tmp_path / "killed", np.random.default_rng(0)
    environment = {"XLA_FLAGS": "", "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    environment |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    prelude = f"    os.environ.update({environment!r})"

    def train(run, kill_after=None):
        print(run, kill_after, file=forker.stdin, flush=True)
        child, lines = int(forker.stdout.readline()), []
        try:
            while not (line := forker.stdout.readline()).startswith("ended"):
                assert line
                lines.append(line)
                if line.startswith(f"step {kill_after} "):
                    time.sleep(rng.uniform(0, 0.01))
                    os.kill(child, signal.SIGKILL)
        except BaseException:
            os.kill(child, signal.SIGKILL)
            raise
        assert line.split()[1] == ("0" if kill_after is None else "9")
        return lines

    command = [sys.executable, EXAMPLE, "evaluate", killed]
    with (
        scripts.start(prelude + FORKER, EXAMPLE, stdin=-1, stderr=None) as forker,
        subprocess.Popen(command, env=scripts.ENVIRONMENT, stdout=-1, text=True) as evaluator,
    ):
        try:
            expected, seen, scores = train(calm), [], {}
            # A multiple of ten is in the middle of its save.
            for kill_after in (int(rng.integers(11, 30)), 40, int(rng.integers(51, 80)), 90):
                seen += train(killed, kill_after)
                latest = sk.Checkpointer(killed).latest_step()
                while latest not in scores:
                    step = int(evaluator.stdout.readline().split()[2].rstrip(":"))
                    scores[step] = None
                ckpt = sk.Checkpointer(killed)
                scores |= {step: ckpt.metrics(step).get("val_loss") for step in ckpt.steps()}
            seen += train(killed)
            assert evaluator.wait(200) == 0
        finally:
            evaluator.kill()
    assert len(expected) == 120 and set(seen) == set(expected)
    assert len(seen) < 120 + 4 * 21, "it started again from scratch"
    assert_same(sk.load(killed / "120"), sk.load(calm / "120"))

    # Without scores all steps stay. With them, the last two and the best do.
    assert sk.Checkpointer(calm).steps() == list(range(10, 121, 10))
    ckpt = sk.Checkpointer(killed)
    best = ckpt.metrics(ckpt.best_step("val_loss"))["val_loss"]
    assert best <= min(score for score in scores.values() if score is not None)
    assert all("val_loss" in ckpt.metrics(step) for step in ckpt.steps()[:-2])
