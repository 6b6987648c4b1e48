"""Reads wanted arrays: in one pass for the host, and in bounded waves for accelerators."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardkeep import _engine
from shardkeep._devices.boxes import Box, windows
from shardkeep._devices.transfer import DEFAULT_STAGING
from shardkeep._load.wanted import Wanted
from shardkeep._records import ReadRequest
from shardkeep._tree import dtypes

T = TypeVar("T")
Part = tuple[Wanted, Box]


class Readable(Protocol):
    """What a `Reader` uses of an `_engine.Source`."""

    def edges(self, array: int, /) -> list[list[int]]: ...

    def read(
        self,
        requests: Sequence[ReadRequest],
        checked: bool,
        memory_limit: int | None,
        reads: _engine.Reads,
        /,
    ) -> None: ...


class Reader:
    """Reads the arrays of one load, and puts them on their devices within a memory limit."""

    def __init__(
        self, source: Readable, checked: bool, limit: int | None, monitor: _engine.Monitor
    ) -> None:
        self._source, self._checked, self._reads = source, checked, _engine.Reads(monitor)
        self._engine_limit = limit and (limit + 1) // 2
        # One wave is read while the one before travels, and the engine has the other half.
        self.wave_bytes = max(1, DEFAULT_STAGING // 2 if limit is None else limit // 4)

    def read(self, wanted: Sequence[Wanted]) -> None:
        """Sets the result of each."""
        direct, small, large = [], [], []
        for array in wanted:
            if not array.is_staged:
                direct.append(array)
            elif array.nbytes > self.wave_bytes and _is_in_device_memory(array):
                large.append(array)
            else:
                small.append(array)
        self._read_whole(direct)
        travelling: list[Any] = []
        for wave in waves(small, self.wave_bytes, lambda array: array.nbytes):
            self._read_whole(wave)
            _wait_for(travelling)
            travelling = [array.result for array in wave]
        _wait_for(travelling)
        for array in large:
            self._read_in_windows(array)

    def edges(self, array: Wanted) -> list[list[int]]:
        return self._source.edges(array.origin) if isinstance(array.origin, int) else []

    def fill(self, parts: Sequence[Part], buffers: Sequence[NDArray[Any]]) -> None:
        requests = []
        for (array, box), buffer in zip(parts, buffers, strict=True):
            if isinstance(array.origin, int):
                requests.append(
                    ReadRequest(array.origin, box.start, dtypes.name_of(array.dtype), buffer)
                )
            else:
                buffer[...] = array.origin
        self._source.read(requests, self._checked, self._engine_limit, self._reads)

    def _read_whole(self, wanted: Sequence[Wanted]) -> None:
        parts = all_parts(wanted)
        buffers = allocate(parts)
        self.fill(parts, buffers)
        assemble(wanted, buffers)

    def _read_in_windows(self, array: Wanted) -> None:
        """Builds the shards on their devices, from windows that are cut between stored tiles."""
        import jax
        import jax.numpy as jnp

        local = array.placement.local if array.placement else {None: 0}
        bounds, size = (
            Box.around(list(array.boxes.values())),
            self.wave_bytes // array.dtype.itemsize,
        )
        carrier = dtypes.carrier(array.dtype)
        with jax.set_mesh(None):
            shards = {
                device: jnp.zeros(array.boxes[number].shape, carrier, device=device)
                for device, number in local.items()
            }
            for window in windows(bounds, self.edges(array), size):
                cut = {number: box.intersect(window) for number, box in array.boxes.items()}
                parts = {number: (array, box) for number, box in cut.items() if box.size}
                buffers = dict(zip(parts, allocate(list(parts.values())), strict=True))
                self.fill(list(parts.values()), list(buffers.values()))
                _wait_for(list(shards.values()))
                for device, number in local.items():
                    if number in buffers:
                        piece = jax.device_put(buffers[number].view(carrier), device)
                        offset = cut[number].offset_in(array.boxes[number])
                        shards[device] = _paster()(shards[device], piece, offset)
            pieces = [_viewer()(shard, array.dtype) for shard in shards.values()]
        _wait_for(pieces)
        if array.sharding is not None:
            pieces = [jax.make_array_from_single_device_arrays(array.shape, array.sharding, pieces)]
        array.finish(pieces[0])


def all_parts(wanted: Sequence[Wanted]) -> list[Part]:
    return [(array, box) for array in wanted for box in array.boxes.values()]


def allocate(parts: Sequence[Part]) -> list[NDArray[Any]]:
    memory = _engine.allocate([box.size * array.dtype.itemsize for array, box in parts])
    return [
        np.ndarray(box.shape, array.dtype, raw)
        for (array, box), raw in zip(parts, memory, strict=True)
    ]


def assemble(wanted: Sequence[Wanted], buffers: Sequence[NDArray[Any]]) -> None:
    """Makes the results from the buffers of `all_parts`."""
    rest = iter(buffers)
    for array in wanted:
        array.assemble([next(rest) for _ in array.boxes])


def waves(items: Sequence[T], size: float, nbytes: Callable[[T], int]) -> Iterator[list[T]]:
    """Runs of `items` of at most `size` bytes, or of one item."""
    wave: list[T] = []
    filled = 0
    for item in items:
        if wave and filled + nbytes(item) > size:
            yield wave
            wave, filled = [], 0
        wave.append(item)
        filled += nbytes(item)
    if wave:
        yield wave


def _is_in_device_memory(array: Wanted) -> bool:
    return array.sharding is None or array.sharding.memory_kind in (None, "device")


def _wait_for(arrays: list[Any]) -> None:
    for array in arrays:
        array.block_until_ready()


@functools.cache
def _paster() -> Any:
    import jax

    return jax.jit(jax.lax.dynamic_update_slice, donate_argnums=0)


@functools.cache
def _viewer() -> Any:
    import jax

    return jax.jit(lambda array, dtype: array.view(dtype), static_argnums=1, donate_argnums=0)
