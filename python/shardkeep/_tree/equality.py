"""Whether two leaves are the same, bit for bit."""

import struct
import sys
from typing import Any

import numpy as np

from shardkeep._tree import pytrees

# Bytes that are compared at once, which bounds the memory that a comparison takes.
_BATCH = 1 << 22


def same_leaves(a: Any, b: Any) -> bool:
    """Of an array that spans processes, only this process's shards are compared."""
    if a is b:
        return True
    if pytrees.is_array(a) and pytrees.is_array(b):
        return tuple(a.shape) == tuple(b.shape) and a.dtype == b.dtype and _same_arrays(a, b)
    if type(a) is not type(b) or pytrees.is_array(a):
        return False
    if isinstance(a, float | complex):
        return struct.pack("dd", a.real, a.imag) == struct.pack("dd", b.real, b.imag)
    return bool(a == b)


def _same_arrays(a: Any, b: Any) -> bool:
    if not (pytrees.is_jax_array(a) or pytrees.is_jax_array(b)):
        return _same_bytes(a, b)
    jax = sys.modules["jax"]
    if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
        a = jax.random.key_data(a)
        b = jax.random.key_data(b)
    ours = _local_shards(a)
    theirs = _local_shards(b)
    if ours.keys() == theirs.keys():
        return all(_same_bytes(jax.device_get(ours[i]), jax.device_get(theirs[i])) for i in ours)
    for whole, shards in ((a, theirs), (b, ours)):
        if getattr(whole, "is_fully_addressable", True) or whole.is_fully_replicated:
            elements = np.asarray(jax.device_get(whole))
            return all(
                _same_bytes(elements[tuple(slice(*axis) for axis in index)], jax.device_get(shard))
                for index, shard in shards.items()
            )
    # Both span processes, in different ways, so only all processes together can tell.
    return _same_arrays(a, jax.device_put(b, a.sharding))


def _local_shards(array: Any) -> dict[tuple[tuple[int, ...], ...], Any]:
    """One copy of each shard, by its start, stop and step along each axis."""
    if not pytrees.is_jax_array(array):
        return {tuple((0, length, 1) for length in array.shape): array}
    return {
        tuple(axis.indices(n) for axis, n in zip(shard.index, array.shape, strict=True)): shard.data
        for shard in array.addressable_shards
    }


def _same_bytes(a: Any, b: Any) -> bool:
    ours, theirs = (np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in (a, b))
    return all(
        np.array_equal(ours[start : start + _BATCH], theirs[start : start + _BATCH])
        for start in range(0, ours.size, _BATCH)
    )
