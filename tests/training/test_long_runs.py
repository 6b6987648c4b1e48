"""Kills, restarts and many saves."""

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
WORKER = f"""{MODEL}
    ckpt = open_run(sys.argv[1])
    for line in sys.stdin:
        action, step = line.split()[0], int(line.split()[1])
        print("started")
        if action == "save":
            ckpt.save(step, tree(step), metrics={{"loss": loss(step)}})
        elif action == "score":
            ckpt.add_metrics(step, {{"loss": -step % 13, "scored": True}})
        else:
            getattr(ckpt, action)(step)
        ckpt.wait()
        print("done")
"""
ACTIONS = {"save": 0.5, "score": 0.14, "delete": 0.08, "rollback": 0.08}
ACTIONS |= {"hold": 0.08, "release": 0.04, "restart": 0.04, "rm -r": 0.04}


def best_of(steps):
    """`steps` has the metrics of each."""
    ranked = [step for step in steps if not np.isnan(steps[step]["loss"])]
    return min(ranked, key=lambda step: (steps[step]["loss"], -step), default=None)


def outcome(action, step, steps, held, loss):
    """The steps and their metrics, once an action has run to its end."""
    if action == "save":
        steps = steps | {step: {"loss": loss(step)}}
        kept = {best_of(steps), held, *sorted(steps)[-2:]}
    elif action == "score":
        return steps | {step: {"loss": -step % 13, "scored": True}}
    else:
        kept = {n for n in steps if (n <= step if action == "rollback" else n != step)}
    return {n: metrics for n, metrics in steps.items() if n in kept}


@pytest.mark.parametrize("seed", range(3))
def test_all_operations_with_kills_and_restarts_agree_with_a_model(path, seed):
    model = {"np": np, "sk": sk}
    exec(textwrap.dedent(MODEL), model)
    tree, loss, rng = model["tree"], model["loss"], np.random.default_rng(seed)
    steps, worker, follower, held, took = {}, None, None, None, {}

    def kill():
        nonlocal worker
        if worker:
            worker.kill()
            worker, _ = None, worker.communicate()

    try:
        for _ in range(60):
            action = str(rng.choice(list(ACTIONS), p=list(ACTIONS.values()))) if steps else "save"
            step = max(steps, default=0) + 1 if action == "save" else int(rng.choice(sorted(steps)))
            expected, is_killed = steps, False
            if action == "restart":
                kill()
            elif action == "hold":
                follower = sk.Checkpointer(path).follow(after=step - 1)
                assert (held := next(follower)) == step
            elif action == "release":
                follower = held = None
            elif action == "rm -r":
                shutil.rmtree(path / str(step))
                expected = outcome("delete", step, steps, held, loss)
            else:
                expected = outcome(action, step, steps, held, loss)
                worker = worker or scripts.start(WORKER, path, stdin=-1)
                print(action, step, file=worker.stdin, flush=True)
                assert worker.stdout.readline() == "started\n"
                began = time.perf_counter()
                if is_killed := rng.random() < 0.3:
                    time.sleep(rng.uniform(0, took.get(action, 0.005)))
                    kill()
                else:
                    assert worker.stdout.readline() == "done\n", worker.stderr.read()
                    took[action] = time.perf_counter() - began

            with model["open_run"](path) as reader:
                found = {n: reader.metrics(n) for n in reader.steps()}
                if is_killed:
                    # Each step is as it was before, or as it would be afterwards.
                    assert set(steps) & set(expected) <= set(found) <= set(steps) | set(expected)
                    for n, metrics in found.items():
                        assert repr(metrics) in (repr(steps.get(n)), repr(expected.get(n)))
                    if action == "rollback":
                        assert max(found) in (max(steps), step)
                    if action == "save" and step not in found:
                        assert set(found) == set(steps)
                else:
                    assert repr(found) == repr(expected)
                if action == "save" and not is_killed:
                    assert {int(file.parent.name) for file in path.glob("*/*")} == set(found)
                steps, held = found, held if held in found else None
                for saved in steps:
                    assert_same(reader.load(saved), tree(saved))
                if steps:
                    assert reader.restore_or(tree(0))[1] == max(steps)
                assert reader.best_step("loss") == best_of(steps)
    finally:
        kill()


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
