"""Checks that a load gave what was saved, whatever the shardings, without moving any array."""

import collections
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from shardkeep import multihost
from shardkeep._errors import MismatchError, abridge


class Expected:
    """The checksums of a tree. All processes make it, and call `check`, together."""

    def __init__(self, tree: Any) -> None:
        self._sums = _checksums(jax.tree.leaves(tree))

    def check(self, loaded: Any, like: Any) -> None:
        structures: list[Any] = [jax.tree.structure(tree) for tree in (loaded, like)]
        if structures[0] != structures[1]:
            raise MismatchError("the load gave a tree of another structure")
        leaves = jax.tree.leaves(loaded)
        faults = []
        for (path, wanted), leaf, found, saved in zip(
            jax.tree.leaves_with_path(like), leaves, _checksums(leaves), self._sums, strict=True
        ):
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            if (leaf.shape, leaf.dtype) != (wanted.shape, wanted.dtype):
                faults.append(f"{name} has another shape or dtype")
            elif not leaf.sharding.is_equivalent_to(wanted.sharding, leaf.ndim):
                faults.append(f"{name} has another sharding")
            elif found != saved:
                faults.append(f"{name} has other values")
        if faults:
            raise MismatchError("\n  ".join(["the load is not what was saved:", *abridge(faults)]))


def _checksums(arrays: list[jax.Array]) -> list[set[int]]:
    """For each array, the checksums of its replicas: one, if they are all equal."""
    shards = [(n, shard) for n, array in enumerate(arrays) for shard in array.addressable_shards]
    # Threads only slow down small shards, whose cost is Python's.
    is_large = sum(array.nbytes for array in arrays) > len(shards) << 16
    with ThreadPoolExecutor() as pool:
        each: Any = pool.map if is_large else map
        terms = each(_shard_term, [shard for _, shard in shards])
        rows = [(n, shard.replica_id, term) for (n, shard), term in zip(shards, terms, strict=True)]
    replicas = [collections.Counter[int]() for _ in arrays]
    for table in multihost.all_gather(np.array(rows, np.uint64)):
        for number, replica, term in table.tolist():
            replicas[number][replica] += term
    return [{total % 2**64 for total in totals.values()} for totals in replicas]


def _shard_term(shard: Any) -> int:
    """The sum of the shard's words, each times a weight of its position in the whole array."""
    data = np.asarray(shard.data)
    width = min(data.itemsize, 4)
    words = np.ascontiguousarray(data).reshape(-1).view(f"u{width}")
    shape = list(data.shape) or [1]
    starts = [part.start or 0 for part in shard.index] or [0]
    shape[-1] *= data.itemsize // width
    starts[-1] *= data.itemsize // width
    words = words.reshape(shape)
    for axis in reversed(range(len(shape))):
        words = np.einsum("...i,i", words, _weights(axis, starts[axis], shape[axis]))
    return int(words)


@functools.lru_cache(maxsize=256)
def _weights(axis: int, start: int, count: int) -> np.ndarray:
    return np.random.PCG64(axis).advance(start).random_raw(count) | np.uint64(1)
