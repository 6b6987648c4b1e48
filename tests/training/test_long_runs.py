"""Kills, restarts and many saves."""

import os
import shutil
import textwrap
import time

import numpy as np
import pytest

import shardkeep as sk
from tests.support import scripts
from tests.support.oracle import assert_same

MODEL = """
    def tree(step):
        return {"step": step, "frozen": np.arange(200_000), "w": np.arange(300_000) * (step + 2)}

    def loss(step):
        return float("nan") if step % 5 == 3 else step * 7 % 11

    def open_run(folder):
        return sk.Checkpointer(folder, keep=[sk.Last(2), sk.Best(1, "loss")], incremental=True)
"""
SAVER = f"""{MODEL}
    ckpt = open_run(sys.argv[1])
    for line in sys.stdin:
        print("started")
        ckpt.save(int(line), tree(int(line)), metrics={{"loss": loss(int(line))}})
        ckpt.wait()
        print("done")
"""


def kept_by_the_rules(steps, loss):
    best = min(steps, key=lambda step: (np.nan_to_num(loss(step), nan=np.inf), -step))
    return {best, *sorted(steps)[-2:]}


@pytest.mark.parametrize("seed", range(3))
def test_saves_kills_restarts_and_deletions_agree_with_a_model(path, seed):
    model = {"np": np, "sk": sk}
    exec(textwrap.dedent(MODEL), model)
    tree, loss, rng = model["tree"], model["loss"], np.random.default_rng(seed)
    steps, saver, took = set(), None, 0.02
    try:
        for step in range(50):
            action = rng.choice(["save", "kill", "restart", "delete"], p=[0.5, 0.3, 0.1, 0.1])
            if action in ("save", "kill"):
                saver = saver or scripts.start(SAVER, path, stdin=-1)
                print(step, file=saver.stdin, flush=True)
                assert saver.stdout.readline() == "started\n"
            if action == "save":
                began = time.perf_counter()
                assert saver.stdout.readline() == "done\n"
                took, steps = time.perf_counter() - began, kept_by_the_rules(steps | {step}, loss)
                assert [
                    name
                    for name in os.listdir(path)
                    if os.listdir(path / name) and int(name) not in steps
                ] == []
            elif action == "delete" and steps:
                steps.remove(victim := rng.choice(sorted(steps)))
                shutil.rmtree(path / str(victim))
            elif saver:
                time.sleep(rng.uniform(0, took))
                saver.kill()
                saver, _ = None, saver.communicate()
            with model["open_run"](path) as reader:
                found = set(reader.steps())
                if action == "kill" and step in found:
                    assert kept_by_the_rules(steps | {step}, loss) <= found <= steps | {step}
                    steps = found
                assert found == steps
                for saved in steps:
                    assert_same(reader.load(saved), tree(int(saved)))
                assert reader.restore_or(tree(0))[1] == max(steps, default=None)
    finally:
        if saver:
            saver.kill()
            saver.communicate()


TRAINER = """
    import jax, jax.numpy as jnp, optax
    from tests.support.oracle import sharded

    optimizer = optax.adam(1e-2)
    w = jax.device_put(jnp.ones((256, 256)), sharded(["x"]))
    state = {"w": w, "opt": optimizer.init(w), "key": jax.random.key(0)}

    @jax.jit(donate_argnums=0)
    def train_step(state):
        key, subkey = jax.random.split(state["key"])
        x = jax.random.normal(subkey, (8, 256))
        grads = jax.grad(lambda w: (jnp.tanh(x @ w / 16) ** 2).mean())(state["w"])
        updates, opt = optimizer.update(grads, state["opt"])
        return {"w": state["w"] + updates, "opt": opt, "key": key}

    with sk.Checkpointer(sys.argv[1] + "/run", every=2, keep=sk.Last(2), incremental=True) as ckpt:
        state, last = ckpt.restore_or(state)
        for step in range(0 if last is None else last + 1, 200):
            state = jax.block_until_ready(train_step(state))
            ckpt.maybe_save(step, state)
            print(step)
            if sys.argv[2] == "paced":
                input()
    sk.save(sys.argv[1] + "/final", state)
"""


def test_training_that_is_killed_twenty_times_ends_with_the_same_bits(tmp_path):
    scripts.run(TRAINER, tmp_path / "calm", "free")
    rng, resumed_at = np.random.default_rng(0), []
    for _ in range(20):
        with scripts.start(TRAINER, tmp_path / "killed", "paced", stdin=-1) as trainer:
            resumed_at.append(int(trainer.stdout.readline()))
            trainer.stdin.write("\n" * rng.integers(3, 9))
            trainer.stdin.flush()
            for _ in range(3):
                trainer.stdout.readline()
            time.sleep(rng.uniform(0, 0.02))
            trainer.kill()
    assert resumed_at == sorted(resumed_at)
    assert len(set(resumed_at)) > 10
    scripts.run(TRAINER, tmp_path / "killed", "free")
    assert_same(sk.load(tmp_path / "killed/final"), sk.load(tmp_path / "calm/final"))


def test_memory_threads_and_open_files_stay_flat_over_500_saves(path):
    code = """
        import gc, jax, psutil
        from tests.support.oracle import sharded
        gc.disable()
        me, w = psutil.Process(), jax.device_put(np.arange(1 << 18, dtype=np.int32), sharded(["x"]))
        with sk.Checkpointer(sys.argv[1], keep=sk.Last(2), incremental=True) as ckpt:
            for step in range(500):
                ckpt.save(step, {"w": w + step, "host": np.arange(1 << 17) + step})
                if step in (99, 499):
                    ckpt.wait()
                    time.sleep(0.2)
                    print(me.memory_info().rss >> 20, me.num_threads(), me.num_fds())
    """
    early, late = (np.array(line.split(), int) for line in scripts.run(code, path)[0].splitlines())
    assert (late - early <= [16, 1, 0]).all(), (early, late)


def test_ten_thousand_steps_are_listed_without_reading_their_roots(path):
    for step in range(10_000):
        (path / str(step)).mkdir(parents=True)
        (path / f"{step}/root.shardkeep").write_text("reading this would be an error")
    assert sk.Checkpointer(path).steps() == list(range(10_000))
