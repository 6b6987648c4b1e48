"""A tree in memory as the source of a conversion, which asks for a batch of regions at a time."""

from collections.abc import Sequence
from typing import Any

from shardkeep._devices import platforms, transfer
from shardkeep._devices.boxes import Box
from shardkeep._devices.downloads import Download, Downloader
from shardkeep._distributed.group import ProcessGroup
from shardkeep._errors import UnsupportedError
from shardkeep._records import Piece, StoredArray, TreeInMemory
from shardkeep._save.contents import Contents, DeviceArray


def in_memory(tree: Any) -> TreeInMemory:
    contents = Contents(tree, ProcessGroup.of())
    for array in contents.device_arrays:
        if sum(box.size for box in array.boxes.values()) < array.array.size:
            raise UnsupportedError(
                "convert takes a tree that this process holds whole, and this one has shards that"
                " only others hold. Save it from all processes, and convert the checkpoint."
            )
    arrays = [StoredArray(tuple(spec.shape), spec.dtype, spec.role) for spec in contents.specs]
    return TreeInMemory(contents.entries, arrays, contents.objects, _Lender(contents).lend)


class _Lender:
    """Host memory is lent as it is. Of an accelerator's, only what is asked for is copied."""

    def __init__(self, contents: Contents) -> None:
        self._on_host = dict(contents.host_arrays)
        self._on_devices = {array.number: array for array in contents.device_arrays}
        self._downloader = Downloader()

    def lend(self, regions: Sequence[tuple[int, Sequence[int], Sequence[int]]]) -> list[Piece]:
        """Pieces that make up each `(array, start, shape)`."""
        pieces = []
        on_devices = []
        for number, start, shape in regions:
            box = Box(tuple(start), tuple(shape))
            if (array := self._on_host.get(number)) is not None:
                pieces.append(_piece(number, array, Box.whole(array.shape), box))
            else:
                on_devices.append((self._on_devices[number], box))
        if on_devices:
            with transfer.explicit():
                pieces += self._from_devices(on_devices)
        return pieces

    def _from_devices(self, regions: list[tuple[DeviceArray, Box]]) -> list[Piece]:
        pieces = []
        downloads = []
        for array, box in regions:
            shards = transfer.link.shards(array.array, array.placement)
            owners = zip(array.placement.local.items(), shards, strict=True)
            one_copy_each = {number: (device, shard) for (device, number), shard in owners}
            is_offloaded = platforms.is_in_host_memory(array.array.sharding)
            for number, (device, shard) in one_copy_each.items():
                held = array.boxes[number]
                if not (wanted := held.intersect(box)).size:
                    continue
                if array.placement.on_host:
                    pieces.append(_piece(array.number, transfer.link.elements(shard), held, wanted))
                else:
                    nbytes = wanted.size * shard.dtype.itemsize
                    downloads.append(
                        Download(shard, device, held, wanted, nbytes, is_offloaded, array.number)
                    )
        copies = zip(downloads, self._downloader.fetch(downloads), strict=True)
        landed = (Piece(download.array, download.wanted.start, copy) for download, copy in copies)
        return [*pieces, *landed]


def _piece(number: int, elements: Any, held: Box, wanted: Box) -> Piece:
    # The ellipsis keeps an array without axes from becoming a scalar.
    return Piece(number, wanted.start, elements[(*wanted.slices_in(held), ...)])
