"""Decides which regions of its shards a process copies to the host, and through which devices."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from shardkeep import _engine
from shardkeep._devices import platforms, transfer
from shardkeep._devices.boxes import Box, windows
from shardkeep._devices.downloads import LARGEST_CUT, Download
from shardkeep._save.contents import DeviceArray

# A cut needs a compilation, which is not worth it to save or to balance a tenth of the bytes.
_TOLERANCE = 1.1


@dataclasses.dataclass(slots=True, eq=False)
class _Part:
    """A region of a shard, made of whole tiles."""

    array: DeviceArray
    shard: int
    box: Box
    nbytes: int
    device: Any = None

    @property
    def holders(self) -> list[Any]:
        return self.array.placement.local_holders[self.shard]


def plan_downloads(
    save: _engine.Feed, arrays: list[DeviceArray], largest: int
) -> collections.deque[Download]:
    """The copies, in the tree's order. Few exceed `largest` bytes."""
    needed = [part for array in arrays for part in _needed_parts(save, array)]
    devices = {device for placement in {a.placement for a in arrays} for device in placement.local}
    fair_share = sum(part.nbytes for part in needed) // max(1, len(devices))
    parts = [piece for part in needed for piece in _divide(save, part, largest, fair_share)]
    _deal(parts)
    downloads: collections.deque[Download] = collections.deque()
    array = None
    for part in _taking_turns(parts):
        if part.array is not array:
            array = part.array
            shards = transfer.link.shards(array.array, array.placement)
            by_device = dict(zip(array.placement.local, shards, strict=True))
            is_offloaded = platforms.is_in_host_memory(array.array.sharding)
        source = by_device[part.device]
        held = array.boxes[part.shard]
        downloads.append(
            Download(source, part.device, held, part.box, part.nbytes, is_offloaded, array.number)
        )
    return downloads


def _needed_parts(save: _engine.Feed, array: DeviceArray) -> Iterator[_Part]:
    item_size = array.array.dtype.itemsize
    for shard, whole in array.boxes.items():
        boxes = [whole] if whole.size else []
        if array.is_shared and len(array.placement.holders[shard]) > 1:
            regions = save.own_regions(array.number, shard)
            own = [Box(tuple(start), tuple(shape)) for start, shape in regions]
            if sum(box.size for box in own) * _TOLERANCE < whole.size:
                boxes = own
        for box in boxes:
            yield _Part(array, shard, box, box.size * item_size)


def _divide(save: _engine.Feed, part: _Part, largest: int, fair_share: int) -> list[_Part]:
    """Cuts a part that is too large for the host, or for one of several devices that hold it."""
    array = part.array
    size = largest
    holders = len(part.holders)
    if holders > 1 and part.nbytes > fair_share * _TOLERANCE:
        size = min(size, max(-(-part.nbytes // holders), fair_share // 2))
    if part.nbytes > size or part.box != array.boxes[part.shard]:
        size = min(size, LARGEST_CUT)
    if part.nbytes <= size:
        return [part]
    item_size = array.array.dtype.itemsize
    boxes = windows(part.box, save.edges(array.number), size // item_size)
    return [_Part(array, part.shard, box, box.size * item_size) for box in boxes]


def _deal(parts: list[_Part]) -> None:
    """Gives each part to its holder with the least to copy. Parts with few holders go first."""
    loads: collections.Counter[Any] = collections.Counter()
    for part in sorted(parts, key=lambda part: (len(part.holders), -part.nbytes)):
        part.device = min(part.holders, key=loads.__getitem__)
        loads[part.device] += part.nbytes


def _taking_turns(parts: list[_Part]) -> Iterator[_Part]:
    """Within each array the devices take turns, or else one would copy while the others wait."""
    for _, group in itertools.groupby(parts, lambda part: part.array.number):
        by_device: dict[Any, list[_Part]] = {}
        for part in group:
            by_device.setdefault(part.device, []).append(part)
        for turn in itertools.zip_longest(*by_device.values()):
            yield from filter(None, turn)
