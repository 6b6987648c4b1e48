"""Takes the arrays of accelerators to a save, with as many copies under way as fit."""

import collections

from shardkeep._devices import clones, platforms, transfer
from shardkeep._devices.claims import Claim
from shardkeep._devices.downloads import Download, Downloader
from shardkeep._devices.pools import Windows
from shardkeep._errors import log
from shardkeep._records import Piece
from shardkeep._save.contents import DeviceArray
from shardkeep._save.feeds import Feeds
from shardkeep._save.parts import plan_downloads
from shardkeep._save.staging import DEFAULT_LIMIT, UNLIMITED, Staging


class DeviceCopies:
    """The copies of one snapshot, which take at most `limit` bytes together with XLA's pools."""

    def __init__(
        self, save: Feeds, arrays: list[DeviceArray], limit: int | None, background: bool
    ) -> None:
        devices = {d for placement in {a.placement for a in arrays} for d in placement.local}
        platforms.warn_if_remote(devices)
        self._save = save
        self._staging = Staging(save, warns=background)
        largest = self._staging.largest_piece
        windows = Windows.within()
        if gpus := sum(map(transfer.link.has_pools, devices)):
            budget = self._staging.pool_budget
            if limit is not None and limit != UNLIMITED:
                budget = min(budget, limit // 2)
                limit -= budget
            windows = Windows.within(budget, gpus)
        if any(platforms.platform_of(device) == "gpu" for device in devices):
            largest = min(largest, windows.largest_piece)
        if limit is not None:
            # One piece travels while another is written.
            largest = min(largest, limit // 2)
        self._waiting = plan_downloads(save.plan, arrays, largest)
        if limit is None and not background:
            sizes = (download.nbytes for download in self._waiting)
            limit = max(DEFAULT_LIMIT, 3 * max(sizes, default=0))
        self._limit = limit
        self._downloader = Downloader()
        self._staging.set_aside(self._downloader.reserve(self._waiting, windows, limit))
        # The bytes that the downloader has been given, and that have not landed.
        self._travelling = 0
        # The copies that can wait for `finish_cloned`, and the device memory that they take.
        self._cloned: list[Download] = []
        self._claims: list[Claim] = []

    @property
    def has_clones(self) -> bool:
        return bool(self._cloned)

    def clone(self) -> None:
        """Copies what fits on the devices, which `finish` then leaves out. Nothing has started."""
        cloned, self._claims = clones.clone(self._waiting)
        self._cloned = [download for download in self._waiting if download in cloned]
        self._waiting = collections.deque(d for d in self._waiting if d not in cloned)
        if left := sum(download.nbytes for download in self._waiting if not download.is_offloaded):
            log.info("The devices have no room for %d MiB of the snapshot.", -(-left >> 20))

    def start_more(self) -> None:
        """Starts, in one batch, as many of the next copies as fit."""
        batch = []
        room = self._room() if self._waiting else 0
        while self._waiting and (nbytes := self._waiting[0].nbytes) <= room:
            room -= nbytes
            self._travelling += nbytes
            batch.append(self._waiting.popleft())
        self._staging.note(self._travelling)
        self._downloader.add(batch)

    def finish(self) -> bool:
        """Returns True once every copy has landed, or False once the save has failed."""
        self.start_more()
        while self._travelling or self._waiting:
            if not self._travelling:
                self._staging.wait(self._waiting[0].nbytes)
            if not self._land_until(self._travelling // 2 if self._waiting else 0):
                return False
            self.start_more()
        return True

    def finish_cloned(self) -> None:
        """Takes the clones to the save, and frees each as it lands. Any thread may call it."""
        self._waiting += self._cloned
        self._cloned.clear()
        # The caller is not held up any more.
        self._staging.warns = False
        try:
            with transfer.explicit():
                self.finish()
        finally:
            self.close()

    def close(self) -> None:
        """Lets go of the device's buffers, even if a traceback keeps this object alive."""
        self._waiting.clear()
        self._cloned.clear()
        self._downloader.close()
        self._claims.clear()
        self._staging.note(0)

    def _room(self) -> int:
        if self._limit == UNLIMITED:
            return UNLIMITED
        size = self._waiting[0].nbytes
        room = self._staging.room(self._travelling, size)
        if self._limit is None:
            return room
        taken = self._travelling + self._save.held_bytes()
        return min(room, self._limit - taken if taken else max(self._limit, size))

    def _land_until(self, travelling: int) -> bool:
        """Pushes copies as they land, and returns whether the save is still running."""
        while self._travelling > travelling:
            if not self._save.push(self._land(), charged=True):
                return False
        return self._save.push([], charged=True)

    def _land(self) -> list[Piece]:
        landed = self._downloader.land()
        self._travelling -= sum(download.nbytes for download, _ in landed)
        return [Piece(download.array, download.wanted.start, copy) for download, copy in landed]
