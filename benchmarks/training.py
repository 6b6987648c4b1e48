"""The benchmarks of `training.yaml` and `idle.yaml`: idle steps, memory, and listing a long run."""

import dataclasses
import os
import time

import jax

import shardkeep as sk
from shardkeep import bench

IDLE_STEPS = 100_000
LISTED_STEPS = 10_000


@bench.benchmark(bench.Options)
def idle_step(context, metrics):
    with sk.Checkpointer(context.path, every_seconds=1e6) as ckpt:
        began = time.perf_counter()
        for step in range(IDLE_STEPS):
            ckpt.maybe_save(step, None)
        metrics.record("maybe_save", (time.perf_counter() - began) / IDLE_STEPS * 1e6, "µs")


@dataclasses.dataclass(frozen=True)
class MemoryOptions(bench.Options):
    limit_mib: int | None = None


@bench.benchmark(MemoryOptions)
def memory(context, metrics):
    path = context.path / "checkpoint"
    limit = context.options.limit_mib and context.options.limit_mib << 20
    with metrics.measure("save"):
        sk.save(path, context.pytree, memory_limit=limit)
    with metrics.measure("load"):
        jax.block_until_ready(sk.load(path, context.pytree, memory_limit=limit))


@bench.benchmark(bench.Options)
def listing(context, metrics):
    run = context.path
    sk.save(run / 0, 0)
    for step in range(1, LISTED_STEPS):
        os.mkdir(run / step)
        os.link(run / "0/root.shardkeep", run / f"{step}/root.shardkeep")
    with metrics.measure("steps"):
        assert len(sk.Checkpointer(run).steps()) == LISTED_STEPS
