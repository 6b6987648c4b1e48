"""Copies from devices to the host that stay valid when their source is donated or deleted.

A GPU copies fastest to pinned memory, which NumPy can then view. Copies that all fit in the GPU's
window (see `pools`) stay there. Otherwise each moves on to pageable memory, and leaves its place to
the next. Other accelerators copy straight to pageable memory, and so does a GPU with no window.
"""

import collections
import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkeep import _engine
from shardkeep._devices import platforms, pools, transfer
from shardkeep._devices.boxes import Box
from shardkeep._devices.claims import Claim
from shardkeep._devices.placement import place
from shardkeep._devices.pools import Windows
from shardkeep._errors import log

# A cut is a region that is sliced out of a shard on its device. It takes device memory until it
# has reached the host, so none is larger than this.
LARGEST_CUT = 128 << 20
# Below this size, it takes JAX longer to start a copy to pinned memory than to make a pageable one.
_SMALLEST_PINNED = 16 << 10
# Copies land in groups of about this many bytes, or this many copies. With longer lists, the
# objects of small shards would live long enough to wake the garbage collector.
_GROUP_BYTES = 1 << 20
_GROUP_COUNT = 128
# A group that has to move on to pageable memory is larger, so that all cores have work.
_MOVING_GROUP_BYTES = 128 << 20


@dataclasses.dataclass(slots=True, eq=False)
class Download:
    """A region of one shard on its way to the host."""

    # From `Link.shards`, or a cut or a clone of that. It is None once the copy has landed.
    source: transfer.Shard
    device: Any
    # The elements in `source`, and those of them that are wanted.
    held: Box
    wanted: Box
    nbytes: int
    is_offloaded: bool
    # The caller's number for the array.
    array: int = 0
    pinned: transfer.Shard | None = None
    # Until it lands, what it takes of the device's memory and of the two windows.
    cut_bytes: int = 0
    pinned_bytes: int = 0
    staged_bytes: int = 0

    @property
    def needs_cut(self) -> bool:
        """Whether the device has to make a copy of the region. Host memory is cut by NumPy."""
        return self.wanted != self.held and not self.is_offloaded

    def cut(self) -> transfer.Shard:
        return transfer.link.cut(self.source, self.wanted.offset_in(self.held), self.wanted.shape)


@dataclasses.dataclass(slots=True)
class _Window:
    """One call's part of a GPU's window."""

    claim: Claim
    # Whether it has room for all copies that the caller will hold at once.
    keeps_copies: bool
    travelling: int = 0


Landed = tuple[Download, NDArray[Any]]


class Downloader:
    """Makes the copies of one call in their order, with as many under way as the windows allow."""

    def __init__(self) -> None:
        self._waiting: collections.deque[Download] = collections.deque()
        self._started: collections.deque[Download] = collections.deque()
        self._sizes = Windows.within()
        self._windows: dict[Any, _Window] = {}
        self._staged_bytes = 0
        self._cut_bytes: collections.Counter[Any] = collections.Counter()
        # The devices that had no room for a cut. Their shards are copied whole, and cut by NumPy.
        self._full: set[Any] = set()

    def reserve(
        self, downloads: Sequence[Download], sizes: Windows, most_held: int | None = None
    ) -> int:
        """Claims windows for copies, of which the caller will hold at most `most_held` bytes.

        Returns the bytes by which that may make XLA's pools grow.
        """
        link = transfer.link
        self._sizes = sizes
        self._windows = {}
        needs: collections.Counter[Any] = collections.Counter()
        total = 0
        for download in downloads:
            if _is_on_gpu(download):
                total += download.nbytes
                if self._is_pinnable(download):
                    needs[download.device] += download.nbytes
        offloaded = link.pinned_bytes() if needs else {}
        growth = 0
        for gpu, need in needs.items():
            at_once = need if most_held is None else min(need, most_held)
            claim = pools.claim(gpu, min(at_once, sizes.pinned), offloaded.get(gpu, 0))
            self._windows[gpu] = _Window(claim, keeps_copies=claim.nbytes == at_once)
            if link.has_pools(gpu):
                growth += pools.note_use(gpu, claim.nbytes)
        if total and any(link.has_pools(download.device) for download in downloads):
            growth += pools.note_use(None, min(total, sizes.staged))
        return growth

    def add(self, downloads: Sequence[Download]) -> None:
        """Queues copies, and starts those that need not wait."""
        self._waiting += downloads
        self._start(may_block=False)

    def land(self) -> list[Landed]:
        """Waits for the next few copies. The dtype of each may be the carrier of its source's."""
        self._start(may_block=True)
        downloads = list[Download]()
        copies = list[NDArray[Any]]()
        to_move = list[int]()
        nbytes = 0
        while self._started and len(downloads) < _GROUP_COUNT:
            download = self._started.popleft()
            copies.append(self._elements(download))
            if self._must_move(download, copies[-1]):
                to_move.append(len(downloads))
            elif download.pinned is not None:
                _keep_alive(self._windows[download.device].claim, copies[-1])
            downloads.append(download)
            nbytes += download.nbytes
            if nbytes >= (_MOVING_GROUP_BYTES if to_move else _GROUP_BYTES):
                break
        _move_to_pageable(copies, to_move)
        for download in downloads:
            download.source = None
            download.pinned = None
            self._cut_bytes[download.device] -= download.cut_bytes
            self._leave_window(download)
        self._start(may_block=True)
        return list(zip(downloads, copies, strict=True))

    def fetch(self, downloads: Sequence[Download], *, pins: bool = True) -> list[NDArray[Any]]:
        """Makes all of the copies."""
        sizes = Windows.within()
        try:
            self.reserve(downloads, sizes if pins else sizes._replace(pinned=0))
            self.add(downloads)
            copies = list[NDArray[Any]]()
            while len(copies) < len(downloads):
                copies += [copy for _, copy in self.land()]
            return copies
        finally:
            self.close()

    def close(self) -> None:
        """Lets go of the devices' buffers and of the windows."""
        self._waiting.clear()
        self._started.clear()
        self._windows.clear()

    def _start(self, *, may_block: bool) -> None:
        batch = list[Download]()
        while self._waiting:
            download = self._waiting[0]
            if not (self._make_cut(download, may_block) and self._enter_window(download)):
                break
            batch.append(self._waiting.popleft())
        if not self._pin([download for download in batch if download.pinned_bytes]):
            for download in reversed(batch):
                self._leave_window(download)
                self._waiting.appendleft(download)
            self._start(may_block=may_block)
            return
        for download in batch:
            is_whole = download.wanted == download.held
            if is_whole and download.pinned is None and not platforms.is_host(download.device):
                transfer.link.copy_to_pageable(download.source)
        self._started += batch

    def _make_cut(self, download: Download, may_block: bool) -> bool:
        """Returns False if the download needs a cut that has to wait."""
        device = download.device
        if not download.needs_cut or device in self._full:
            return True
        if self._cut_bytes[device] > LARGEST_CUT or not (may_block or download.source.is_ready()):
            return False
        try:
            cut = download.cut()
            # A GPU says only now that it had no memory for the result.
            transfer.link.wait([cut])
        except Exception as error:
            if not transfer.is_out_of_memory(error):
                raise
            self._full.add(device)
            return True
        download.source = cut
        download.held = download.wanted
        download.cut_bytes = download.nbytes
        self._cut_bytes[device] += download.nbytes
        return True

    def _is_pinnable(self, download: Download) -> bool:
        return _SMALLEST_PINNED <= download.nbytes <= self._sizes.largest_pinned

    def _enter_window(self, download: Download) -> bool:
        """Chooses the copy's way to the host. Returns False if others must land first."""
        if not _is_on_gpu(download) or download.wanted != download.held:
            return True
        nbytes = download.nbytes
        window = None if download.device in pools.refused else self._windows.get(download.device)
        if window is not None and self._is_pinnable(download) and nbytes <= window.claim.nbytes:
            if window.travelling + nbytes > window.claim.nbytes:
                return False
            window.travelling += nbytes
            download.pinned_bytes = nbytes
            return True
        weight = pools.staging_weight(nbytes, self._sizes.staged)
        if self._staged_bytes + weight > self._sizes.staged:
            return False
        self._staged_bytes += weight
        download.staged_bytes = weight
        return True

    def _leave_window(self, download: Download) -> None:
        if download.pinned_bytes:
            self._windows[download.device].travelling -= download.pinned_bytes
        self._staged_bytes -= download.staged_bytes
        download.pinned_bytes = 0
        download.staged_bytes = 0

    def _pin(self, downloads: Sequence[Download]) -> bool:
        """Starts all of the copies in one batch, or none if pinned memory is short."""
        if not downloads:
            return True
        try:
            copies = transfer.link.copy_to_pinned([download.source for download in downloads])
        except Exception as error:
            if not transfer.is_out_of_memory(error):
                raise
            # The error does not say which pool it was, and to find out would take 10 seconds.
            _stop_pinning({download.device for download in downloads})
            return False
        for download, copy in zip(downloads, copies, strict=True):
            download.pinned = copy
        return True

    def _elements(self, download: Download) -> NDArray[Any]:
        link = transfer.link
        if download.pinned is not None:
            try:
                return link.elements(download.pinned)
            except Exception as error:
                if not transfer.is_out_of_memory(error):
                    raise
            download.pinned = None
            # If this raises too, the step that made the source is at fault, and not the pool.
            elements = link.elements(download.source)
            _stop_pinning({download.device})
            return elements
        if download.wanted == download.held:
            return link.elements(download.source)
        return link.elements(download.source)[download.wanted.slices_in(download.held)].copy()

    def _must_move(self, download: Download, elements: NDArray[Any]) -> bool:
        """Whether `elements` is a view of memory that is needed again."""
        if elements.flags.owndata:
            return False
        if download.pinned is not None:
            return not self._windows[download.device].keeps_copies
        # An accelerator refuses to donate a buffer of which there is a view.
        return download.is_offloaded and not platforms.is_host(download.device)


def _is_on_gpu(download: Download) -> bool:
    return not download.is_offloaded and platforms.platform_of(download.device) == "gpu"


def _keep_alive(claim: Claim, copy: NDArray[Any]) -> None:
    weakref.finalize(copy, lambda _: None, claim)


def _move_to_pageable(copies: list[NDArray[Any]], positions: list[int]) -> None:
    """Replaces the views at these positions with arrays of their own."""
    plain = [position for position in positions if copies[position].flags.c_contiguous]
    for position in set(positions).difference(plain):
        copies[position] = copies[position].copy(order="K")
    if plain:
        moved = _engine.duplicate([copies[at].reshape(-1).view(np.uint8) for at in plain])
        for position, memory in zip(plain, moved, strict=True):
            copies[position] = np.ndarray(copies[position].shape, copies[position].dtype, memory)


def _stop_pinning(gpus: set[Any]) -> None:
    if not pools.refused:
        log.warning("Pinned memory has run out, so saves now copy to pageable memory.")
    pools.refused |= gpus


def to_host(arrays: Sequence[Any], *, pins: bool = True) -> list[NDArray[Any]]:
    """A snapshot of each single-device array. Copies that may be kept for long should not pin."""
    downloads = []
    platforms.warn_if_remote(device for array in arrays for device in array.devices())
    with transfer.explicit():
        for array in arrays:
            placement = place(array.sharding, array.shape)[0]
            whole = Box.whole(array.shape)
            (shard,) = transfer.link.shards(array, placement)
            (device,) = placement.local
            is_offloaded = platforms.is_in_host_memory(array.sharding)
            downloads.append(Download(shard, device, whole, whole, array.nbytes, is_offloaded))
        return Downloader().fetch(downloads, pins=pins)
