"""The three ways in which an array goes from storage to its devices.

Small arrays go several to a wave. A large one goes a few whole shards at a time. Only a shard that
is too large for the host is built on its device from windows, which needs compilations.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkeep._devices import transfer, uploads
from shardkeep._devices.boxes import Box, windows
from shardkeep._load.stream import Allocate, Budget, Wave
from shardkeep._load.wanted import Buffers, Wanted
from shardkeep._records import ReadRequest
from shardkeep._tree import dtypes

# Shards below this size share one buffer with the others of their array.
_SMALL_SHARD = 64 << 10
# JAX adopts a buffer without a copy only at this alignment.
_ALIGNMENT = 64

Edges = Sequence[Sequence[int]]


class WholeArrays(Wave):
    def __init__(self, arrays: list[Wanted], nbytes: int, staged_bytes: int = 0) -> None:
        self._arrays = arrays
        self.nbytes = nbytes
        self.staged_bytes = staged_bytes
        self.needs_new_memory = not nbytes or any(array.needs_new_memory for array in arrays)
        self._buffers: list[Buffers] = []

    def begin(self, allocate: Allocate) -> list[ReadRequest]:
        self._buffers = allocate_shards(self._arrays, allocate)
        requests = []
        for array, buffers in zip(self._arrays, self._buffers, strict=True):
            if not isinstance(array.origin, int):
                for buffer in buffers:
                    buffer[...] = array.origin
            elif _is_read_whole(array, buffers):
                assert isinstance(buffers, np.ndarray)
                whole = buffers.reshape(array.shape)
                requests.append(array.request((0,) * whole.ndim, whole))
            else:
                pairs = zip(array.boxes.values(), buffers, strict=True)
                requests += [array.request(box.start, memory) for box, memory in pairs]
        return requests

    def send(self) -> list[Any]:
        all_buffers, self._buffers = self._buffers, []
        for array, buffers in zip(self._arrays, all_buffers, strict=True):
            if isinstance(array.origin, int) and _is_read_whole(array, buffers):
                buffers = _cut_into_shards(array, buffers)
            array.assemble(buffers)
        # If `nbytes` is 0, the results stay on the host, so there is no transfer to wait for.
        return [array.result for array in self._arrays] if self.nbytes else []


class _Regions(Wave):
    """A region of each of some shards of one array, by shard number."""

    def __init__(self, array: Wanted, boxes: dict[int, Box], budget: Budget) -> None:
        self._array = array
        self._boxes = boxes
        self.nbytes = sum(box.size for box in boxes.values()) * array.dtype.itemsize
        self.needs_new_memory = array.needs_new_memory
        self._staging = None if array.is_offloaded else budget.staging
        self.staged_bytes = sum(
            uploads.staged_bytes(boxes[number].size * array.dtype.itemsize, self._staging)
            for number in array.local_shards.values()
            if number in boxes
        )
        self._buffers: dict[int, NDArray[Any]] = {}
        # Whether the array is whole after this wave.
        self.is_last = False

    def begin(self, allocate: Allocate) -> list[ReadRequest]:
        dtype = self._array.dtype
        memory = allocate([box.size * dtype.itemsize for box in self._boxes.values()])
        for (number, box), raw in zip(self._boxes.items(), memory, strict=True):
            self._buffers[number] = np.ndarray(box.shape, dtype, raw)
        return [self._array.request(box.start, self._buffers[n]) for n, box in self._boxes.items()]

    def _put(self, dtype: dtypes.DType) -> dict[Any, transfer.Shard]:
        """Sends each region to all devices that have its shard."""
        array = self._array
        buffers, self._buffers = self._buffers, {}
        numbers = {device: n for device, n in array.local_shards.items() if n in buffers}
        pieces = uploads.put(
            [buffers[number].view(dtype) for number in numbers.values()],
            [device and transfer.on_one_device(array.sharding, device) for device in numbers],
            self._staging,
        )
        return dict(zip(numbers, pieces, strict=True))


class _WholeShards(_Regions):
    def send(self) -> list[Any]:
        array = self._array
        shards = {d: array.laid_out(shard) for d, shard in self._put(array.dtype).items()}
        array.shards |= shards
        if self.is_last:
            array.join()
        return list(shards.values())


class _Window(_Regions):
    def send(self) -> list[Any]:
        array = self._array
        link = transfer.link
        carrier = dtypes.carrier(self._array.dtype)
        pieces = self._put(carrier)
        shards = array.shards
        for device, piece in pieces.items():
            number = array.local_shards[device]
            whole = array.boxes[number]
            if device not in shards:
                shards[device] = link.zeros(whole.shape, carrier, device)
            # The paste before this one has then let go of its piece.
            link.wait([shards[device]])
            shards[device] = link.paste(shards[device], piece, self._boxes[number].offset_in(whole))
        if self.is_last:
            for device in shards:
                shards[device] = array.laid_out(link.view(shards[device], array.dtype))
                link.wait([shards[device]])
            array.join()
        return list(pieces.values())


def waves_of(array: Wanted, edges: Edges, budget: Budget) -> list[Wave]:
    """Cuts up an array that is too large for one wave. `edges` are where its tiles start."""
    waves: list[_Regions]
    if array.shard_bytes > budget.largest_shard and not array.is_offloaded:
        size = budget.wave_bytes // array.dtype.itemsize
        waves = []
        for window in windows(Box.around(list(array.boxes.values())), edges, size):
            cuts = {number: box.intersect(window) for number, box in array.boxes.items()}
            if boxes := {number: box for number, box in cuts.items() if box.size}:
                waves.append(_Window(array, boxes, budget))
    else:
        runs = _runs_of_shards(array, edges, budget)
        waves = [_WholeShards(array, boxes, budget) for boxes in runs]
    waves[-1].is_last = True
    return list(waves)


def _runs_of_shards(array: Wanted, edges: Edges, budget: Budget) -> Iterator[dict[int, Box]]:
    """Shards that share stored tiles stay together if they fit, so that those are read once."""
    starts = [{0, *axis} for axis in edges]
    run: dict[int, Box] = {}
    for number, box in sorted(array.boxes.items()):
        shares_tiles = any(
            start not in axis for start, axis in zip(box.start, starts, strict=False)
        )
        most = budget.room if shares_tiles else budget.wave_bytes
        if run and (len(run) + 1) * array.shard_bytes > most:
            yield run
            run = {}
        run[number] = box
    yield run


def _is_read_whole(array: Wanted, buffers: Buffers) -> bool:
    """Small shards that make up their array are faster to read as one region, and then to cut."""
    placement = array.placement
    return isinstance(buffers, np.ndarray) and placement is not None and placement.has_all_shards


def _cut_into_shards(array: Wanted, buffers: Any) -> Buffers:
    """Reorders `buffers`, which hold the array row by row, so that each holds one of its boxes."""
    assert array.placement is not None
    grid = array.placement.grid
    numbers = list(array.boxes)
    if len(grid) > 1 and buffers.size:
        shape, axes = _tiled_form(array.shape, grid)
        # With each run of bytes as one element, NumPy copies whole runs.
        runs = buffers.reshape(-1).view(f"V{buffers.nbytes // math.prod(shape)}")
        runs[...] = runs.reshape(shape).transpose(axes).flatten()
    return buffers if numbers == sorted(numbers) else [buffers[number] for number in numbers]


@functools.lru_cache(maxsize=4096)
def _tiled_form(shape: tuple[int, ...], grid: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """Splits each cut axis into the shard and the index within it, and puts the shards' axes first.

    The index on the last cut axis is left out: with all later axes, it is one run of bytes.
    """
    split = [n for length, cuts in zip(shape, grid, strict=False) for n in (cuts, length // cuts)]
    split.pop()
    return split, [*range(0, len(split), 2), *range(1, len(split), 2)]


def allocate_shards(arrays: Sequence[Wanted], allocate: Allocate) -> list[Buffers]:
    """For each array, a buffer for each of its boxes."""
    sizes: list[int] = []
    counts = []
    for array in arrays:
        shards = len(array.boxes)
        size = array.shard_bytes
        is_shared = shards > 1 and size < _SMALL_SHARD and size % _ALIGNMENT == 0
        counts.append(1 if is_shared else shards)
        sizes += [shards * size] if is_shared else [size] * shards
    memory = iter(allocate(sizes))
    buffers = list[Buffers]()
    for array, count in zip(arrays, counts, strict=True):
        boxes = list(array.boxes.values())
        if count < len(boxes):
            buffers.append(np.ndarray((len(boxes), *boxes[0].shape), array.dtype, next(memory)))
        else:
            buffers.append([np.ndarray(box.shape, array.dtype, next(memory)) for box in boxes])
    return buffers
