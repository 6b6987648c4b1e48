"""Kills a trainer and its samplers at random, and flips bits. `SHARDKEEP_KILLS` sets how often."""

import os
import random
import select

import pytest

import shardkeep as sk
from tests.live.histories import History, assert_weights, eventually
from tests.support import scripts
from tests.support.oracle import flip

pytestmark = [pytest.mark.processes, pytest.mark.engine, pytest.mark.stress]

# The scripts use only NumPy's own dtypes, and so start several times as fast.
WEIGHTS = """
    def weights(branch, step):
        embed = np.random.default_rng(0).integers(0, 1 << 12, (256, 512), np.uint16)
        rng = np.random.default_rng([branch, step])
        embed.flat[rng.integers(0, embed.size, 700)] += 1
        return {"embed": embed, "norm": rng.random(96), "branch": branch}
"""
# Each restart goes back a little, and on with other values.
TRAINER = f"""{WEIGHTS}
    branch, step = map(int, sys.argv[2:])
    with sk.Publisher(sys.argv[1], full_every=3) as out:
        while True:
            out.publish(step, weights(branch, step)).result()
            print(step)
            step += 1
            time.sleep(0.01)
"""
SAMPLER = f"""{WEIGHTS}
    params = None
    with sk.Subscriber(sys.argv[1]) as feed:
        while True:
            old = params
            try:
                params, version = feed.update(params)
            except sk.CorruptError:
                pass
            if params is not old:
                for name, values in weights(params["branch"], version).items():
                    assert np.array_equal(params[name], values), name
                print(params["branch"], version)
            time.sleep(0.01)
"""


class Process:
    """A script, and the lines that it has printed."""

    def __init__(self, code, log, *arguments):
        self._log = log
        with log.open("a") as errors:
            self._process = scripts.start(code, *arguments, stderr=errors)
        self._printed = b""

    def lines(self):
        assert self._process.poll() is None, self._log.read_text()
        if select.select([self._process.stdout], [], [], 0)[0]:
            self._printed += os.read(self._process.stdout.fileno(), 1 << 20)
        return [list(map(int, line.split())) for line in self._printed.split(b"\n")[:-1]]

    def kill(self):
        self._process.kill()
        self._process.communicate()


def flip_a_bit(path, rng):
    try:
        file = rng.choice([f for f in sorted(path.rglob("*")) if f.is_file() and f.stat().st_size])
        flip(file, rng.randrange(file.stat().st_size), rng.randrange(8))
    except (FileNotFoundError, IndexError):
        # The trainer has removed the file, or cut it to its final size.
        flip_a_bit(path, rng)


def test_every_version_that_a_sampler_gets_is_exact(path, tmp_path):
    rng, log = random.Random(0), tmp_path / "errors.txt"
    branch = 0
    trainer = Process(TRAINER, log, path, branch, 0)
    samplers = [Process(SAMPLER, log, path) for _ in range(2)]

    def go_on():
        """Until the trainer has published more, and both samplers have got that far."""
        count = len(trainer.lines()) + rng.randrange(1, 5)
        eventually(lambda: len(trainer.lines()) >= count)
        aim = [branch, *trainer.lines()[count - 1]]
        eventually(lambda: all(max(it.lines(), default=[]) >= aim for it in samplers))

    try:
        for turn in range(int(os.environ.get("SHARDKEEP_KILLS", "4"))):
            go_on()
            flip_a_bit(path, rng)
            if turn % 2:
                samplers.pop(0).kill()
                samplers.append(Process(SAMPLER, log, path))
            else:
                step = max(0, min(20, *trainer.lines()[-1]) - rng.randrange(3))
                trainer.kill()
                branch += 1
                trainer = Process(TRAINER, log, path, branch, step)
        go_on()
    finally:
        for process in (trainer, *samplers):
            process.kill()

    history = History(shapes={"w": (64, 64)})
    for step in range(2):
        with sk.Publisher(path) as out:
            out.publish(step, history[step])
    with sk.Subscriber(path) as feed:
        assert_weights(feed.update()[0], history[1])
    assert len(list(path.glob("*.full"))) == 2 and not list((path / "patches").iterdir())
