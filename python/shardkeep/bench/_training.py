"""The built-in benchmarks of what a training loop pays: `incremental` and `background`."""

import dataclasses
import functools
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

import shardkeep as sk
from shardkeep import _arguments, multihost
from shardkeep.bench import _checkpoint, _contenders, _folder
from shardkeep.bench._check import Expected
from shardkeep.bench._definition import Context, Options, benchmark
from shardkeep.bench._metrics import Metrics


@dataclasses.dataclass(frozen=True)
class IncrementalOptions(Options):
    changed: float = 0.01

    def __post_init__(self) -> None:
        _arguments.positive("changed", self.changed)


@benchmark(IncrementalOptions)
def incremental(context: Context[IncrementalOptions], metrics: Metrics) -> None:
    """Fine-tuning: the tree stays frozen, and an adapter of `changed` times its size is trained."""
    mesh = context.mesh
    path = context.path
    rows = context.options.changed * _checkpoint.nbytes(context.pytree) / 4096
    shape = (max(1, round(rows / mesh.size)) * mesh.size, 1024)
    adapter = _checkpoint.ArraySpec(shape, sharding=[list(mesh.axis_names)])
    before, after = (
        jax.block_until_ready({"frozen": context.pytree, "adapter": adapter.make("a", mesh, seed)})
        for seed in range(2)
    )
    sk.save(path / "base", before)
    with metrics.measure("full save"):
        full = sk.save(path / "full", after)
    with metrics.measure("incremental save"):
        part = sk.save(path / "next", after, base=path / "base")
    metrics.record("full written", full.written_bytes, "bytes", combine="sum")
    metrics.record("incremental written", part.written_bytes, "bytes", combine="sum")
    _folder.remove_together(path / "base")
    Expected(after).check(sk.load(path / "next", after), after)


@dataclasses.dataclass(frozen=True)
class BackgroundOptions(Options):
    contender: _contenders.Name = "shardkeep"
    steps: int = 5

    def __post_init__(self) -> None:
        _arguments.whole("steps", self.steps, 1)


@functools.partial(jax.jit, donate_argnums=0)
def _train_step(state: Any) -> Any:
    """Rewrites every floating-point array in place, as an optimiser does."""
    return jax.tree.map(lambda x: x * 0.99 if jnp.issubdtype(x.dtype, jnp.floating) else x, state)


def _seconds_a_step(state: Any, steps: int) -> float:
    state = jax.block_until_ready(_train_step(state))
    multihost.sync_global_processes("steps alone")
    began = time.perf_counter()
    for _ in range(steps):
        state = jax.block_until_ready(_train_step(state))
    return (time.perf_counter() - began) / steps


@benchmark(BackgroundOptions)
def background(context: Context[BackgroundOptions], metrics: Metrics) -> None:
    """Trains on through a save. What those steps take beyond their usual time is lost."""
    contender = _contenders.get(context.options.contender)
    path = context.path / "checkpoint"
    usual = _seconds_a_step(_checkpoint.fresh_copy(context.pytree), context.options.steps)
    state = _checkpoint.fresh_copy(context.pytree)
    steps = 0

    def finish(wait: _contenders.Wait) -> None:
        wait()
        _folder.flush(path)

    _folder.flush(path)
    with ThreadPoolExecutor(1) as pool, metrics.measure("save with training"):
        began = time.perf_counter()
        saving = pool.submit(finish, contender.start_save(path, state))
        stall = time.perf_counter() - began
        while not (steps and saving.done()):
            state = jax.block_until_ready(_train_step(state))
            steps += 1
        taken = time.perf_counter() - began
        saving.result()
    # Steps are timed again, so that a machine whose speed drifts does not pass for a cost.
    usual = (usual + _seconds_a_step(state, context.options.steps)) / 2
    metrics.record("training lost", taken - steps * usual, "s")
    metrics.record("stall", stall, "s")
    metrics.record("usual step", usual, "s")
    like = _checkpoint.abstract(context.pytree)
    Expected(context.pytree).check(contender.load(path, like), like)
