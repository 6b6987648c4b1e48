"""The step that JAX is still computing is no part of a save's stall."""

import threading
import time

import jax
import jax.numpy as jnp
import pytest

import shardkeep as sk

pytestmark = pytest.mark.slow


HOUR = 3600


@pytest.fixture
def slow_step(monkeypatch):
    """Starts a step, which takes an hour by the clocks. That passes while its caller waits."""
    hours, owed, sleep = [0], [], time.sleep
    for name in ("monotonic", "perf_counter"):
        real = getattr(time, name)
        monkeypatch.setattr(time, name, lambda now=real: now() + hours[0] * HOUR)

    def pause(seconds):
        if owed and threading.current_thread() is threading.main_thread():
            hours[0] += owed.pop()
        sleep(seconds)

    @jax.jit
    def step(weights):
        return jax.lax.fori_loop(0, 40, lambda _, w: jnp.tanh(w @ w), weights).sum()

    def start():
        owed[:] = [1]
        return step(jnp.ones((512, 512)))

    monkeypatch.setattr(time, "sleep", pause)
    return start


@pytest.mark.parametrize("where", ["tree", "metrics", "metadata"])
@pytest.mark.parametrize("local", [False, True])
def test_max_overhead_saves_every_step_that_takes_far_longer_than_a_save(
    tmp_path, slow_step, where, local
):
    options = {"local": tmp_path / "host", "replicas": 0} if local else {}
    with sk.Checkpointer(tmp_path / "run", max_overhead=0.05, **options) as ckpt:
        for step in range(3):
            values = {"loss": slow_step()}
            arguments = {"tree": step, where: {"last": values} if where == "metadata" else values}
            ckpt.maybe_save(step, **arguments)
            ckpt.wait()
            # If the step had ended before the save, its hour passes here.
            time.sleep(0)
    assert {"0", "1", "2"} <= {folder.name for folder in (tmp_path / "run").iterdir()}


def test_a_report_does_not_count_the_step_as_snapshot(tmp_path, slow_step):
    # On a busy machine, a step may end before its save has begun to wait.
    reports = (sk.save_async(tmp_path / str(step), slow_step()).result() for step in range(100))
    report = next(report for report in reports if report.seconds["total"] > HOUR)
    assert report.seconds["snapshot"] < HOUR
