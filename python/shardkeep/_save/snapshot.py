"""Hands a tree's elements to a running save, in a form that the caller can no longer change."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkeep import _engine
from shardkeep._devices import transfer
from shardkeep._devices.boxes import Box, windows
from shardkeep._records import Piece
from shardkeep._save.contents import Contents, DeviceArray

UNLIMITED = 1 << 60


def feed(save: _engine.Save, contents: Contents, *, staging: int | None, background: bool) -> None:
    """Returns once the save has, or is done with, all that it needs of `contents`.

    Copies take at most `staging` bytes. For a `background` save without that limit, accelerators'
    arrays are copied whole: waiting for the storage is what the caller wants to avoid.
    """
    room = transfer.DEFAULT_STAGING if staging is None else staging
    copied = _feed_numpy(save, contents.host_arrays, room if background else None)
    remote = [array for array in contents.device_arrays if not array.placement.on_host]
    if remote:
        _feed_remote(save, remote, UNLIMITED if background and staging is None else room - copied)
    # A view of a CPU buffer is a snapshot: JAX neither changes nor frees a buffer that has one.
    views = [
        Piece(array.number, box.start, np.asarray(data))
        for array in contents.device_arrays
        if array.placement.on_host
        for box, data in _shards(save, array)
    ]
    save.push(views, charged=False)


def _feed_numpy(
    save: _engine.Save, arrays: list[tuple[int, NDArray[Any]]], room: int | None
) -> int:
    """Copies what fits `room`, waits until the rest is saved, and returns the bytes copied.

    Without `room`, the caller waits for the whole save, and nothing needs a copy.
    """
    lent, to_copy, copied = [], [], 0
    for number, array in sorted(arrays, key=lambda pair: pair[1].nbytes):
        if room is not None and copied + array.nbytes <= room:
            to_copy.append((number, array))
            copied += array.nbytes
        else:
            lent.append(Piece(number, (0,) * array.ndim, array))
    save.push(lent, charged=room is not None)
    save.push(
        [Piece(number, (0,) * array.ndim, array.copy()) for number, array in to_copy], charged=False
    )
    save.wait_below(0)
    return copied


def _shards(save: _engine.Save, array: DeviceArray) -> list[tuple[Box, Any]]:
    """One copy of each shard that the save needs from this process."""
    local = array.placement.local
    copies = {local[shard.device]: shard.data for shard in array.array.addressable_shards}
    needed = save.shards(array.number, list(copies)) if array.is_shared else copies
    return [(array.boxes[number], copies[number]) for number in needed]


def _feed_remote(save: _engine.Save, arrays: list[DeviceArray], room: int) -> None:
    """Starts as many copies to the host as fit half of `room`, while the other half is written."""
    started: collections.deque[tuple[int, Box, Any]] = collections.deque()
    in_flight = 0

    def land() -> bool:
        nonlocal in_flight
        number, box, copy = started.popleft()
        in_flight -= copy.nbytes
        return save.push([Piece(number, box.start, np.asarray(copy))], charged=True)

    for number, shard, window, data in _pieces(save, arrays, room // 4):
        size = window.size * data.dtype.itemsize
        while started and in_flight + size > room // 2:
            if not land():
                return
        save.wait_below(max(0, room - in_flight - size))
        started.append((number, window, transfer.start_copy(data, shard, window)))
        in_flight += size
    while started and land():
        pass


def _pieces(
    save: _engine.Save, arrays: list[DeviceArray], size: int
) -> Iterator[tuple[int, Box, Box, Any]]:
    for array in arrays:
        for box, data in _shards(save, array):
            edges = save.edges(array.number) if data.nbytes > size else []
            for window in windows(box, edges, size // data.dtype.itemsize):
                yield array.number, box, window, data
