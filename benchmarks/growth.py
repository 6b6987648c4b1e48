"""Whether time and memory grow linearly: each workload at its full size and at a tenth of it.

It needs 12 GiB of memory, and 8 GiB in the temporary folder.
"""

import argparse
import gc
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    names = parser.parse_args().only
    print("workload | leaves | MiB | save s | CPU s | added MiB | cold load s | CPU s | added MiB")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for name in names:
            for scale in 1, 10:
                print(pool.submit(row, name, scale).result(), flush=True)


if __name__ == "__main__":
    main()
