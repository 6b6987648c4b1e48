"""Copies arrays from devices to the host."""

import functools
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkeep._devices import placement
from shardkeep._devices.boxes import Box
from shardkeep._tree import dtypes

# Host memory for copies of arrays, where `memory_limit` is not given.
DEFAULT_STAGING = 128 << 20


def to_host(shards: list[Any]) -> list[NDArray[Any]]:
    """A snapshot of each single-device array. All copies start before the first is waited for."""
    copies = []
    for data in shards:
        whole = Box.whole(data.shape)
        is_here = placement.is_host(next(iter(data.devices())))
        copies.append(data if is_here else start_copy(data, whole, whole))
    return [np.asarray(copy) for copy in copies]


def start_copy(data: Any, shard: Box, window: Box) -> Any:
    jax = sys.modules["jax"]
    (device,) = data.devices()
    if window != shard:
        with jax.set_mesh(None):
            data = _slicer()(data, window.offset_in(shard), window.shape)
    if device.platform == "gpu":
        # GPUs copy fastest to pinned memory, which NumPy can then view.
        pinned = jax.sharding.make_single_device_sharding(device, memory_kind="pinned_host")
        return jax.device_put(data, pinned)
    # JAX keeps a host copy for as long as the array that asked for it, so ask through a new one.
    alias = jax.make_array_from_single_device_arrays(data.shape, data.sharding, [data])
    alias.copy_to_host_async()
    return alias


@functools.cache
def _slicer() -> Any:
    jax = sys.modules["jax"]

    def cut(array: Any, start: tuple[int, ...], shape: tuple[int, ...]) -> Any:
        return jax.lax.dynamic_slice(array.view(dtypes.carrier(array.dtype)), start, shape)

    return jax.jit(cut, static_argnums=2)
