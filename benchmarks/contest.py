"""One round of `compare.py`, as each process of the job runs it."""

import functools
import mmap
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import workloads

import shardkeep as sk
from shardkeep.multihost import process_count, sync_global_processes

# A function that starts a save and returns one that waits for it; and a function that loads.
Library = tuple[Callable[[Path, Any], Callable[[], Any]], Callable[[Path, Any], Any]]


def shardkeep(compression: Any) -> Library:
    return lambda path, tree: sk.save_async(path, tree, compression=compression).result, sk.load


def orbax() -> Library:
    import orbax.checkpoint as ocp

    checkpointer = ocp.StandardCheckpointer()

    def start(path: Path, tree: Any) -> Callable[[], Any]:
        checkpointer.save(path, tree)
        return checkpointer.wait_until_finished

    return start, checkpointer.restore


def safetensors() -> Library:
    from safetensors.numpy import load_file, save_file

    def start(path: Path, tree: Any) -> Callable[[], Any]:
        path.mkdir()
        save_file(
            {str(i): x for i, x in enumerate(jax.device_get(jax.tree.leaves(tree)))}, path / "all"
        )
        return lambda: None

    def load(path: Path, like: Any) -> Any:
        stored, (leaves, structure) = load_file(path / "all"), jax.tree.flatten(like)
        return structure.unflatten(
            jax.device_put(stored[str(i)], x.sharding) for i, x in enumerate(leaves)
        )

    return start, load


LIBRARIES = {
    "shardkeep": functools.partial(shardkeep, "auto"),
    "shardkeep-none": functools.partial(shardkeep, "none"),
    "shardkeep-float": functools.partial(shardkeep, "float"),
    "orbax": orbax,
    "safetensors": safetensors,
}


@functools.cache
def prepare(workload: str, library: str) -> tuple[Any, Library | None]:
    return getattr(workloads, workload)(), LIBRARIES[library]() if library in LIBRARIES else None


def timed(action: Callable[[], Any]) -> tuple[float, Any]:
    # A virtual machine may hand memory that has been free for a while back to its host. Touching
    # it again then costs more than a load does, so each contender starts with memory just in use.
    ballast = np.ones((3 << 30) // process_count(), np.uint8)
    sync_global_processes("touched")
    del ballast
    sync_global_processes("start")
    began, result = time.perf_counter(), jax.block_until_ready(action())
    sync_global_processes("end")
    return time.perf_counter() - began, result


def checksums(tree: Any) -> list[int]:
    """For each array, a sum of its bits that depends on their positions and not on its sharding."""

    def checksum(array: jax.Array) -> jax.Array:
        bits = array.view(f"uint{8 * array.dtype.itemsize}").astype(np.uint32)
        for axis in range(array.ndim):
            bits *= 2 * (axis + 1) * jax.lax.broadcasted_iota(np.uint32, array.shape, axis) + 1
        return bits.sum()

    return [int(total) for total in map(jax.jit(checksum), jax.tree.leaves(tree))]


def play(rank: int, workload: str, library: str, path: Path) -> dict[str, float]:
    original, calls = prepare(workload, library)
    if calls is None:
        return storage_limit(path, sum(leaf.nbytes for leaf in jax.tree.leaves(original)))
    # A copy, since JAX remembers an array's host value once a library has asked for it.
    tree = jax.block_until_ready(jax.tree.map(lambda leaf: leaf.copy(), original))
    figures = {}

    def save() -> None:
        began, cpu = time.perf_counter(), time.process_time()
        wait = calls[0](path, tree)
        figures["stall"] = time.perf_counter() - began
        wait()
        os.sync()
        figures["save CPU"] = time.process_time() - cpu

    os.sync()
    figures["save"], _ = timed(save)
    files, expected = [file for file in path.rglob("*") if file.is_file()], checksums(original)
    for name, axis in (("cold load", 0), ("warm load", 0), ("reshard", -1)):
        for file in files if rank == 0 else ():
            set_cached(file, name != "cold load")
        like = jax.tree.map(functools.partial(abstract, axis), tree)
        figures[name], loaded = timed(functools.partial(calls[1], path, like))
        assert checksums(loaded) == expected, f"{library} loaded other values"
        del loaded
    return figures | {"MiB": sum(file.stat().st_size for file in files) / 2**20}


def abstract(axis: int, leaf: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=workloads.cut(axis, leaf.ndim))


def set_cached(file: Path, cached: bool) -> None:
    with file.open("rb", buffering=0) as stream:
        if not cached:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        while cached and stream.read(1 << 22):
            pass


def storage_limit(path: Path, size: int) -> dict[str, float]:
    """The same number of bytes by direct I/O, in four streams of 8 MiB requests."""
    request, streams = 8 << 20, 4
    buffers = [mmap.mmap(-1, request) for _ in range(streams)]
    for buffer in buffers:
        buffer.write(os.urandom(request))
    path.mkdir()
    descriptor = os.open(path / "raw", os.O_CREAT | os.O_RDWR | os.O_DIRECT)

    def transfer(call: Callable[[int, Any, int], int]) -> None:
        def stream(number: int) -> None:
            for offset in range(number * request, size, streams * request):
                call(descriptor, [buffers[number]], offset)

        os.posix_fallocate(descriptor, 0, size + request)
        with ThreadPoolExecutor(streams) as pool:
            list(pool.map(stream, range(streams)))
        os.fsync(descriptor)

    figures = {
        "save": timed(lambda: transfer(os.pwritev))[0],
        "cold load": timed(lambda: transfer(os.preadv))[0],
    }
    os.close(descriptor)
    return figures | {"MiB": size / 2**20}
