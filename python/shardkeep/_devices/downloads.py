"""Copies from devices to the host that stay valid when their source is donated or deleted.

A GPU copies fastest to pinned memory, which NumPy can then view. Other accelerators copy to
pageable memory, and so does a GPU once its pinned memory has run out.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from shardkeep._devices import platforms, transfer
from shardkeep._devices.boxes import Box
from shardkeep._devices.placement import place
from shardkeep._errors import log

# Below this size, it takes JAX longer to start a copy to pinned memory than to make a pageable one.
_SMALLEST_PINNED = 16 << 10


@dataclasses.dataclass(slots=True, eq=False)
class Download:
    """A region of one shard on its way to the host."""

    # From `Link.shards`. Once the copy has started, it may be a cut of that.
    source: transfer.Shard
    device: Any
    # The elements in `source`, and those of them that are wanted.
    held: Box
    wanted: Box
    nbytes: int
    is_offloaded: bool
    pinned: transfer.Shard | None = None

    @property
    def needs_cut(self) -> bool:
        """Whether the device has to make a copy of the region. Host memory is cut by NumPy."""
        return self.wanted != self.held and not self.is_offloaded


class Downloader:
    """Makes the copies of one save."""

    def __init__(self) -> None:
        self._can_pin = True

    def start(self, downloads: Sequence[Download]) -> None:
        to_pin = list[Download]()
        pageable = list[Download]()
        for download in downloads:
            if download.needs_cut:
                _cut(download)
            is_worth_pinning = (
                download.nbytes >= _SMALLEST_PINNED
                and download.wanted == download.held
                and platforms.platform_of(download.device) == "gpu"
            )
            (to_pin if is_worth_pinning else pageable).append(download)
        if to_pin and not self._pin(to_pin):
            pageable += self._pin_while_possible(to_pin)
        for download in pageable:
            if download.wanted == download.held:
                transfer.link.copy_to_pageable(download.source)

    def land(self, download: Download) -> NDArray[Any]:
        """Waits for a copy. Its dtype may be the carrier of the source's."""
        if download.pinned is not None:
            try:
                return transfer.link.elements(download.pinned)
            except Exception as error:
                if not transfer.is_out_of_memory(error):
                    raise
                download.pinned = None
                self._stop_pinning()
        elements = transfer.link.elements(download.source)
        if download.wanted != download.held:
            return elements[download.wanted.slices_in(download.held)].copy()
        # A GPU refuses to donate a buffer of which there is a view.
        is_view = download.is_offloaded and platforms.platform_of(download.device) == "gpu"
        return elements.copy() if is_view else elements

    def _pin(self, downloads: Sequence[Download]) -> bool:
        """Starts all of the copies in one batch, or none if pinned memory is short."""
        if not self._can_pin:
            return False
        try:
            copies = transfer.link.copy_to_pinned([download.source for download in downloads])
        except Exception as error:
            if not transfer.is_out_of_memory(error):
                raise
            return False
        for download, copy in zip(downloads, copies, strict=True):
            download.pinned = copy
        return True

    def _pin_while_possible(self, downloads: list[Download]) -> list[Download]:
        """Returns the rest. XLA waits for seconds before it gives up, so one failure must do."""
        for position, download in enumerate(downloads):
            if len(downloads) == 1 or not self._pin([download]):
                self._stop_pinning()
                return downloads[position:]
        return []

    def _stop_pinning(self) -> None:
        if self._can_pin:
            log.warning("Pinned memory has run out, so this save goes on in pageable memory.")
        self._can_pin = False


def _cut(download: Download) -> None:
    """If the device has no room for the cut, the whole shard will be copied and cut on the host."""
    wanted = download.wanted
    try:
        cut = transfer.link.cut(download.source, wanted.offset_in(download.held), wanted.shape)
    except Exception as error:
        if not transfer.is_out_of_memory(error):
            raise
    else:
        download.source = cut
        download.held = wanted


def to_host(arrays: Sequence[Any]) -> list[NDArray[Any]]:
    """A snapshot of each single-device array. All copies start before the first is waited for."""
    downloads = []
    downloader = Downloader()
    platforms.warn_if_remote(device for array in arrays for device in array.devices())
    with transfer.explicit():
        for array in arrays:
            placement = place(array.sharding, array.shape)[0]
            whole = Box.whole(array.shape)
            (shard,) = transfer.link.shards(array, placement)
            (device,) = placement.local
            is_offloaded = platforms.is_in_host_memory(array.sharding)
            downloads.append(Download(shard, device, whole, whole, array.nbytes, is_offloaded))
        downloader.start([d for d in downloads if not platforms.is_host(d.device)])
        return [downloader.land(download) for download in downloads]
