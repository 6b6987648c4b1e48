"""The benchmarks of `growth.yaml`: whether time and memory grow linearly."""

import dataclasses
import gc
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xxhash

import shardkeep as sk
from shardkeep import bench

# At a scale of 10: the number of float32 leaves, and their shape.
WORKLOADS: dict[str, Callable[[int], tuple[int, tuple[int, int]]]] = {
    "bytes": lambda scale: (13 * scale, (4096, 4096)),
    "leaves": lambda scale: (10_000 * scale, (16, 16)),
    "one-array": lambda scale: (1, (8192 * scale, 14336)),
}


def fingerprint(tree: Any) -> list[int]:
    shards = (shard for leaf in jax.tree.leaves(tree) for shard in leaf.addressable_shards)
    return [xxhash.xxh3_64_intdigest(np.asarray(shard.data)) for shard in shards]


@dataclasses.dataclass(frozen=True)
class WorkloadOptions(bench.Options):
    workload: str = "bytes"
    scale: int = 1


@bench.benchmark(WorkloadOptions)
def workload(context: bench.Context[WorkloadOptions], metrics: bench.Metrics) -> None:
    """It makes a tree of its own, since memory has no room for a suite's three copies."""
    count, shape = WORKLOADS[context.options.workload](context.options.scale)
    sharding = jax.NamedSharding(context.mesh, jax.P("devices"))
    random = np.random.default_rng(0)

    def shard(_: object) -> np.ndarray:
        return random.random(sharding.shard_shape(shape), np.float32)

    tree = {f"w{i}": jax.make_array_from_callback(shape, sharding, shard) for i in range(count)}
    nbytes = sum(leaf.nbytes for leaf in jax.block_until_ready(tree).values())
    metrics.record("leaves", count)
    metrics.record("arrays", nbytes, "bytes")
    gc.collect()
    with metrics.measure("save"):
        sk.save(context.path / "checkpoint", tree)

    like = dict.fromkeys(tree, jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding))
    saved = fingerprint(tree)
    tree.clear()
    gc.collect()  # JAX frees buffers that came from NumPy only now.
    # As a suite's `prime_memory`. A virtual machine is slow to hand out idle memory.
    np.ones(nbytes + nbytes // 4, np.uint8)
    with metrics.measure("cold load"):
        loaded = jax.block_until_ready(sk.load(context.path / "checkpoint", like))
    assert fingerprint(loaded) == saved, "the load differs from what was saved"


# Each job prepares itself at a size in a folder, and returns the call to time.
Call = Callable[[], object]


def layer_names(folder: Path, count: int) -> list[str]:
    names = [f"model.layers.{layer}.weight" for layer in range(count)]
    sk.save(folder, {name: np.ones(1) for name in names})
    return names


def rules(folder: Path, count: int) -> Call:
    names = layer_names(folder, count)
    mapping = sk.WeightMap([sk.MapRule(name, f"layer{i}") for i, name in enumerate(names)])
    return lambda: sk.open(folder, mapping=mapping)


def globs(folder: Path, count: int) -> Call:
    layer_names(folder, count)
    return lambda: sk.load(folder, select=[f"*.layers.{layer}.*" for layer in range(count)])


def resize_globs(folder: Path, count: int) -> Call:
    like = dict.fromkeys(layer_names(folder, count), np.zeros(2))
    return lambda: sk.load(folder, like, resize=[f"*.layers.{layer}.*" for layer in range(count)])


def renames(folder: Path, count: int) -> Call:
    names = layer_names(folder, count)
    rename = {re.escape(name): f"layer{i}" for i, name in enumerate(names)}
    return lambda: sk.load(folder, rename=rename)


def experts(folder: Path, count: int) -> Call:
    tree = {"w": np.ones((count, 4, 8), np.float32)}
    mapping = sk.WeightMap([sk.MapRule("w", "experts.{x}.weight", "x e f -> x f e")])
    return lambda: sk.convert(tree, folder, to="safetensors", mapping=mapping)


def per_process(folder: Path, count: int) -> Call:
    tree = {f"w{i}": sk.PerProcess(np.ones(1)) for i in range(count)}
    return lambda: (sk.save(folder, tree), sk.load(folder, tree))


def added_metrics(folder: Path, count: int) -> Call:
    sk.save(folder / "1", {"w": np.ones(1)})

    def add() -> None:
        with sk.Checkpointer(folder) as run:
            for task in range(count):
                run.add_metrics(1, {f"task{task}": task})

    return add


def followed_steps(folder: Path, count: int) -> Call:
    sk.save(folder / "0", {"w": np.ones(1)})
    for step in range(1, count):
        shutil.copytree(folder / "0", folder / str(step))

    def follow() -> None:
        with sk.Checkpointer(folder) as run:
            assert len(list(run.follow(timeout=0))) == count

    return follow


def kept_steps(folder: Path, count: int) -> Call:
    def train() -> None:
        with sk.Checkpointer(folder) as run:
            for step in range(count):
                run.save(step, {"step": step})
                run.wait()

    return train


# Each job, and a tenth of its full size.
JOBS: dict[str, tuple[Callable[[Path, int], Call], int]] = {
    "rules": (rules, 2000),
    "globs": (globs, 500),
    "resize-globs": (resize_globs, 500),
    "renames": (renames, 500),
    "experts": (experts, 3000),
    "per-process": (per_process, 1000),
    "added-metrics": (added_metrics, 100),
    "followed-steps": (followed_steps, 100),
    "kept-steps": (kept_steps, 100),
}
MOST_GROWTH = 15


@dataclasses.dataclass(frozen=True)
class JobOptions(bench.Options):
    job: str = dataclasses.field(default_factory=lambda: list(JOBS))


@bench.benchmark(JobOptions)
def job(context: bench.Context[JobOptions], metrics: bench.Metrics) -> None:
    """CPU seconds at a tenth of the job's size and in full, each the least of three runs."""
    prepare, tenth = JOBS[context.options.job]

    def seconds(count: int) -> float:
        with tempfile.TemporaryDirectory(dir=context.path) as folder:
            call = prepare(Path(folder, "job"), count)
            # Python's full collections take a share of a long job, and none of a short one.
            gc.disable()
            began = time.process_time()
            call()
            gc.enable()
            return time.process_time() - began

    small, large = (min(seconds(count) for _ in range(3)) for count in (tenth, 10 * tenth))
    metrics.record("size", tenth)
    metrics.record("CPU", small, "s")
    metrics.record("CPU at ten times the size", large, "s")
    metrics.record("growth", large / small)
    assert large <= MOST_GROWTH * small, (
        f"ten times the size took {large / small:.1f} times the CPU"
    )
