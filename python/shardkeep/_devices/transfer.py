"""The one seam to the devices: every transfer, and every program that runs for one.

Callers use `transfer.link`, inside `explicit()`. Tests replace it with a simulated accelerator.
"""

import collections
import contextlib
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkeep import _jax_private, _jax_versions
from shardkeep._devices.placement import Placement
from shardkeep._tree import dtypes

# A `jax.Array` on one device.
Shard = Any


_jax = _jax_versions.supported_jax


def explicit() -> contextlib.AbstractContextManager[None]:
    """The user has asked for these transfers, so no transfer guard applies to them."""
    allowed: contextlib.AbstractContextManager[None] = _jax().transfer_guard("allow")
    return allowed


def _apart_from_mesh(program: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Runs a program on the devices of its arguments, whatever mesh the user has set."""
    with _jax_versions.set_mesh(None):
        return program(*arguments, **options)


def is_out_of_memory(error: Exception) -> bool:
    text = str(error)
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in text or "OUT_OF_MEMORY" in text


_LONGEST_PAUSE = 0.01


class Link:
    """What XLA can do for a checkpoint. Only `elements`, `views` and `wait` block."""

    def has_pools(self, device: Any) -> bool:
        """Whether XLA keeps pinned memory for the device. It does not for one that only poses."""
        return bool(device.platform == "gpu")

    def adopts_buffers(self, device: Any) -> bool:
        """Whether an array on the device may go on using the buffer that it was made from."""
        return bool(device.platform == "cpu")

    def pinned_bytes(self) -> Mapping[Any, int]:
        """By device, the bytes of the program's arrays in pinned memory."""
        found: collections.Counter[Any] = collections.Counter()
        for array in self._live_arrays():
            sharding = array.sharding
            if sharding.memory_kind == "pinned_host":
                nbytes = math.prod(sharding.shard_shape(array.shape)) * array.dtype.itemsize
                found.update(dict.fromkeys(sharding.addressable_devices, nbytes))
        return found

    def _live_arrays(self) -> Sequence[Any]:
        return list(_jax().live_arrays())

    def memory_stats(self, device: Any) -> Mapping[str, int]:
        """The counters of the device's allocator. Some allocators have none."""
        return device.memory_stats() or {}

    def shards(self, array: Any, placement: Placement) -> list[Shard]:
        """The array's buffers, in the order of `placement.local`.

        They are new objects. JAX keeps a host copy for as long as the object that asked for it.
        """
        if (shards := _jax_private.fresh_shards(array)) is not None:
            return shards
        alias = _jax().make_array_from_single_device_arrays
        if array.sharding.num_devices == 1 and placement.local:
            # Its only shard would refer back to it, and keep it until the garbage is collected.
            return [alias(array.shape, array.sharding, [array])]
        found = {shard.device: shard.data for shard in array.addressable_shards}
        return [alias(s.shape, s.sharding, [s]) for s in map(found.__getitem__, placement.local)]

    def cut(self, shard: Shard, start: tuple[int, ...], shape: tuple[int, ...]) -> Shard:
        """A copy of a region on the same device, in the carrier of its dtype."""
        return _apart_from_mesh(_cutter(), shard, start, shape)

    def clone(self, shards: Sequence[Shard]) -> list[Shard]:
        """Starts a copy of each shard on its own device. Nothing is compiled."""
        places = [shard.sharding for shard in shards]
        return list(_jax().device_put(list(shards), places, may_alias=False))

    def copy_to_pinned(self, shards: Sequence[Shard]) -> list[Shard]:
        """Starts copies to pinned host memory."""
        pinned = [_single_device_sharding(shard.device, "pinned_host") for shard in shards]
        return list(_jax().device_put(list(shards), pinned, may_alias=False))

    def copy_to_pageable(self, shard: Shard) -> None:
        """Starts the copy that `elements` will give."""
        shard.copy_to_host_async()

    def elements(self, shard: Shard) -> NDArray[Any]:
        """On a CPU, and in an accelerator's host memory, this may be a view of the buffer."""
        return np.asarray(shard)

    def views(self, shards: list[Shard], dtype: dtypes.DType) -> Sequence[object]:
        """For a save: a DLPack capsule or a NumPy view of each shard of a CPU device."""
        capsules = _jax_private.dlpack_capsules(shards) if dtypes.fills_bytes(dtype) else None
        return list(map(self.elements, shards)) if capsules is None else capsules

    def put(self, buffers: Sequence[NDArray[Any]], places: Sequence[Any]) -> list[Shard]:
        """Starts to copy each buffer to a device, to a sharding of one, or to the default, None."""
        return list(_jax().device_put(list(buffers), list(places), may_alias=True))

    def put_array(
        self,
        buffers: dict[int, NDArray[Any]],
        shape: tuple[int, ...],
        dtype: dtypes.DType,
        sharding: Any,
        placement: Placement,
    ) -> Any:
        """As `put` and `join`, from a buffer for each shard number. A CPU adopts the buffers."""
        each = [buffers[number] for number in placement.local.values()]
        array = _jax_private.put_shards(each, list(placement.local), shape, dtype, sharding)
        if array is not None:
            return array
        places = [on_one_device(sharding, device) for device in placement.local]
        return self.join(self.put(each, places), shape, dtype, sharding)

    def join(
        self, shards: Sequence[Shard], shape: tuple[int, ...], dtype: dtypes.DType, sharding: Any
    ) -> Any:
        """The array that consists of these shards. Nothing is copied."""
        join = _jax().make_array_from_single_device_arrays
        return join(shape, sharding, list(shards), dtype=dtype)

    def zeros(self, shape: tuple[int, ...], dtype: dtypes.DType, device: Any) -> Shard:
        # With `device=`, JAX would build the zeros on the default device and copy them.
        with contextlib.nullcontext() if device is None else _jax().default_device(device):
            return _apart_from_mesh(_jax().numpy.zeros, shape, dtype)

    def paste(self, shard: Shard, piece: Shard, start: tuple[int, ...]) -> Shard:
        """`shard`, which is donated, with `piece` in it."""
        return _apart_from_mesh(_paster(), shard, piece, start)

    def view(self, array: Any, dtype: dtypes.DType) -> Any:
        """The bits of `array`, which is donated, as `dtype`."""
        return array if array.dtype == dtype else _apart_from_mesh(_viewer(), array, dtype)

    def lay_out(self, shard: Shard, layout: Any) -> Shard:
        """`shard`, which is donated, in another layout."""
        wanted = _jax_versions.make_format(layout, shard.sharding)
        return _apart_from_mesh(_jax().device_put, shard, wanted, donate=True)

    def compile(self, program: Any, *arguments: Any) -> None:
        """Compiles ahead, so that `run` cannot fail to compile while other processes wait in it."""
        _apart_from_mesh(lambda: program.lower(*arguments).compile())

    def run(self, program: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a program that spans processes, which must all run it in the same order."""
        return _apart_from_mesh(program, *arguments)

    def wait(self, arrays: Sequence[Any]) -> None:
        for array in arrays:
            array.block_until_ready()


link = Link()


def poll_until_ready(arrays: Sequence[Any], should_wait: Callable[[], bool]) -> bool:
    """Returns True once JAX has computed the arrays, or False once `should_wait` does.

    Nothing can end JAX's own wait, and a collective never ends if another process has left it.
    """
    began = time.monotonic()
    for array in arrays:
        while not array.is_ready():
            if not should_wait():
                return False
            # Pauses add about a hundredth to the wait.
            time.sleep(min((time.monotonic() - began) / 100, _LONGEST_PAUSE))
    return True


def on_one_device(sharding: Any, device: Any) -> Any:
    """The sharding of the part of an array that is on `device`."""
    return _single_device_sharding(device, sharding.memory_kind)


@functools.cache
def _single_device_sharding(device: Any, memory_kind: str | None) -> Any:
    return _jax_versions.single_device_sharding(device, memory_kind)


@functools.cache
def _cutter() -> Any:
    def cut(array: Any, start: tuple[int, ...], shape: tuple[int, ...]) -> Any:
        return _jax().lax.dynamic_slice(array.view(dtypes.carrier(array.dtype)), start, shape)

    return _jax().jit(cut, static_argnums=2)


@functools.cache
def _paster() -> Any:
    return _jax().jit(_jax().lax.dynamic_update_slice, donate_argnums=0)


@functools.cache
def _viewer() -> Any:
    return _jax().jit(lambda array, dtype: array.view(dtype), static_argnums=1, donate_argnums=0)
