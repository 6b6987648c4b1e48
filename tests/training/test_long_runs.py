"""Kills, restarts and many saves."""

import time

import numpy as np
import pytest

import shardkeep as sk
from tests.support import scripts
from tests.support.oracle import assert_same

pytestmark = [pytest.mark.engine, pytest.mark.longest, pytest.mark.slow, pytest.mark.stress]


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


@pytest.mark.processes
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


@pytest.mark.processes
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
