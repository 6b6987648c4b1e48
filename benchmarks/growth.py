"""Whether time and memory grow linearly: each workload at its full size and at a tenth of it.

The workloads on arrays need 12 GiB of memory, and 8 GiB in the temporary folder. The jobs, which have
many rules, names or steps, need little. It fails if ten times a job takes over 15 times the CPU.
"""

import argparse
import gc
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=8")

import jax
import numpy as np
import xxhash

import shardkeep as sk
from tests.support.oracle import abstract, sharded
from tests.support.scripts import growth

# At a scale of 10: the number of float32 leaves, and their shape.
WORKLOADS: dict[str, Callable[[int], tuple[int, tuple[int, int]]]] = {
    "bytes": lambda scale: (13 * scale, (4096, 4096)),
    "leaves": lambda scale: (10_000 * scale, (16, 16)),
    "one-array": lambda scale: (1, (8192 * scale, 14336)),
}


def fingerprint(tree: Any) -> list[int]:
    shards = (shard for leaf in jax.tree.leaves(tree) for shard in leaf.addressable_shards)
    return [xxhash.xxh3_64_intdigest(np.asarray(shard.data)) for shard in shards]


def measure(action: Callable[[], Any]) -> tuple[float, float, int]:
    """Wall seconds, CPU seconds, and MiB of peak memory added."""
    wall = cpu = 0.0

    def timed() -> None:
        nonlocal wall, cpu
        began, began_cpu = time.perf_counter(), time.process_time()
        action()
        wall, cpu = time.perf_counter() - began, time.process_time() - began_cpu

    peak = growth(timed)
    return wall, cpu, peak


def prime(mib: int) -> None:
    """As a suite's `prime_memory`. A virtual machine is slow to hand out idle memory."""
    np.ones((mib + mib // 4) << 20, np.uint8)


def row(name: str, scale: int) -> str:
    count, shape = WORKLOADS[name](scale)
    rng, sharding, part = np.random.default_rng(0), sharded(["x"]), (shape[0] // 8, shape[1])

    def leaf() -> jax.Array:
        return jax.make_array_from_callback(shape, sharding, lambda _: rng.random(part, np.float32))

    tree = jax.block_until_ready({f"w{i}": leaf() for i in range(count)})
    mib, loaded = count * shape[0] * shape[1] * 4 >> 20, []
    with tempfile.TemporaryDirectory() as folder:
        save = measure(lambda: sk.save(f"{folder}/a", tree))
        like, saved = jax.tree.map(lambda x: abstract(x, sharding), tree), fingerprint(tree)
        tree.clear()
        gc.collect()  # JAX frees buffers that came from NumPy only now.
        prime(mib)
        load = measure(lambda: loaded.append(jax.block_until_ready(sk.load(f"{folder}/a", like))))
    assert fingerprint(loaded) == saved, "the load differs from what was saved"
    cells = [name, f"{count:,}", f"{mib:,}"]
    for (wall, cpu, peak), arrays in (save, 0), (load, mib):
        cells += [f"{wall:.2f}", f"{cpu:.2f}", f"{peak - arrays:,}"]
    return " | ".join(cells)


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
    "renames": (renames, 500),
    "experts": (experts, 3000),
    "per-process": (per_process, 1000),
    "added-metrics": (added_metrics, 100),
    "followed-steps": (followed_steps, 100),
    "kept-steps": (kept_steps, 100),
}
MOST_GROWTH = 15


def job_seconds(name: str) -> list[float]:
    """CPU seconds at a tenth of the job's size and in full, each the least of three runs."""
    prepare, tenth = JOBS[name]

    def seconds(count: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            call = prepare(Path(folder, "job"), count)
            began = time.process_time()
            call()
            return time.process_time() - began

    return [min(seconds(count) for _ in range(3)) for count in (tenth, 10 * tenth)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    everything = [*WORKLOADS, *JOBS]
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    names = parser.parse_args().only
    too_steep = []
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        if workloads := [name for name in names if name in WORKLOADS]:
            print(
                "workload | leaves | MiB | save s | CPU s | added MiB"
                " | cold load s | CPU s | added MiB"
            )
        for name in workloads:
            for scale in 1, 10:
                print(pool.submit(row, name, scale).result(), flush=True)
        if jobs := [name for name in names if name in JOBS]:
            print("job | size | CPU s | at ten times the size, CPU s | growth")
        for name in jobs:
            small, large = pool.submit(job_seconds, name).result()
            cells = [name, f"{JOBS[name][1]:,}", f"{small:.3f}", f"{large:.3f}"]
            print(" | ".join([*cells, f"{large / small:.1f}"]), flush=True)
            if large > MOST_GROWTH * small:
                too_steep.append(name)
    if too_steep:
        sys.exit(f"these took over {MOST_GROWTH} times the CPU: {', '.join(too_steep)}")


if __name__ == "__main__":
    main()
