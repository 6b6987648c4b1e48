"""Hands a tree's elements to a running save, in a form that the caller can no longer change."""

import collections
import secrets
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from shardkeep import _engine
from shardkeep._devices import host_memory, platforms, transfer
from shardkeep._devices.downloads import Download, Downloader
from shardkeep._records import Piece
from shardkeep._save import stall
from shardkeep._save.contents import Contents, DeviceArray
from shardkeep._save.feeds import Feeds
from shardkeep._save.parts import LARGEST_CUT, plan_downloads
from shardkeep._save.staging import Staging

# The `staging` of a save that has no thread, and so writes nothing until it has been fed.
UNLIMITED = 1 << 60
# Without a `memory_limit`: for copies of NumPy arrays, and the least that a blocking save stages.
_DEFAULT_STAGING = 128 << 20
# Pieces go to the engine in lists of about this many bytes, or this many pieces. With longer
# lists, the objects of small shards would live long enough to wake the garbage collector.
_PUSH_BYTES = 1 << 20
_PUSH_COUNT = 128


class Snapshot:
    """One tree's values at the time of a call, for all the saves that are attached to it.

    Its `id` becomes the id of those saves, and all processes use the primary's. Another snapshot of
    the same values may be given the same id.
    """

    def __init__(self, tree: Any, id: str | None = None) -> None:
        self.id = id or secrets.token_hex(16)
        # The tree until the first save is attached, and then its contents until they are taken.
        self.tree = tree
        self.contents: Contents | None = None
        self._feeds = Feeds()

    def attach(self, save: _engine.Feed, contents: Contents) -> None:
        """Adds a save that was planned from `contents`, as all the others were."""
        self.tree = None
        self.contents = contents
        self._feeds.saves.append(save)

    def take(self, *, staging: int | None, background: bool) -> None:
        """Feeds all the saves, as `feed` describes. Calling it again does nothing."""
        contents = self.contents
        self.release()
        if contents is not None:
            feed(self._feeds, contents, staging=staging, background=background)
            self._feeds.end()

    def release(self) -> None:
        """Lets go of the arrays, which the caller may now want to delete."""
        self.tree = None
        self.contents = None


def feed(save: Feeds, contents: Contents, *, staging: int | None, background: bool) -> None:
    """Returns once the save has, or is done with, all that it needs of `contents`.

    Copies take at most `staging` bytes. For a `background` save without that limit, accelerators'
    arrays are copied as far as the host has memory: the caller wants to avoid waiting for storage.
    """
    to_copy, to_lend = _divide_numpy(contents.host_arrays, staging, background)
    if not contents.device_arrays:
        _feed_numpy(save, to_copy, to_lend, background)
        return
    limit = staging
    if limit is not None and limit != UNLIMITED:
        limit -= sum(array.nbytes for _, array in to_copy)
    remote = [array for array in contents.device_arrays if not array.placement.on_host]
    with transfer.explicit():
        if remote:
            copies = _DeviceCopies(save, remote, limit, background)
            try:
                # They travel while the NumPy arrays are dealt with.
                copies.start_more()
                _feed_numpy(save, to_copy, to_lend, background)
                if _wait_until_computed(save, remote):
                    copies.finish()
            finally:
                copies.close()
        else:
            _feed_numpy(save, to_copy, to_lend, background)
        on_host = [array for array in contents.device_arrays if array.placement.on_host]
        if _wait_until_computed(save, on_host):
            _feed_views(save, on_host)


def _wait_until_computed(save: Feeds, arrays: list[DeviceArray]) -> bool:
    """Returns False if the save fails first, as when the step's collective has lost a process."""
    return stall.wait_until_computed(
        (array.array for array in arrays), should_wait=lambda: save.push([], charged=False)
    )


_HostArrays = list[tuple[int, NDArray[Any]]]


def _divide_numpy(
    arrays: _HostArrays, staging: int | None, background: bool
) -> tuple[_HostArrays, _HostArrays]:
    """The arrays to copy, and those to lend. If the caller waits for the save, all are lent."""
    if not (background and arrays):
        return [], arrays
    room = min(_DEFAULT_STAGING, host_memory.free_bytes() // 4) if staging is None else staging
    to_copy: _HostArrays = []
    to_lend: _HostArrays = []
    for number, array in sorted(arrays, key=lambda pair: pair[1].nbytes):
        room -= array.nbytes
        (to_copy if room >= 0 else to_lend).append((number, array))
    return to_copy, to_lend


def _feed_numpy(save: Feeds, to_copy: _HostArrays, to_lend: _HostArrays, background: bool) -> None:
    """In the `background`, waits until the arrays that are only lent have been saved."""
    save.push([Piece(number, (0,) * a.ndim, a) for number, a in to_lend], charged=background)
    save.push([Piece(number, (0,) * a.ndim, a.copy()) for number, a in to_copy], charged=False)
    save.wait_below(0)


def _feed_views(save: Feeds, arrays: list[DeviceArray]) -> None:
    """A view of a CPU buffer is a snapshot: JAX neither changes nor frees a buffer that has one."""
    link = transfer.link
    # Plain tuples take a fifth of the time of `Piece`s.
    pieces: list[tuple[int, Sequence[int], object]] = []
    for array in arrays:
        number = array.number
        shards = link.shards(array.array, array.placement)
        positions = array.placement.positions
        needed = save.plan.shards(number, list(positions)) if array.is_shared else positions
        if len(needed) < len(shards):
            shards = [shards[positions[n]] for n in needed]
        views = zip(needed, link.views(shards, array.array.dtype), strict=True)
        pieces += [(number, array.boxes[n].start, view) for n, view in views]
        if len(pieces) >= _PUSH_COUNT:
            if not save.push(pieces, charged=False):
                return
            pieces.clear()
    save.push(pieces, charged=False)


class _DeviceCopies:
    """Takes the arrays of accelerators to a save, with as many copies under way as fit."""

    def __init__(
        self, save: Feeds, arrays: list[DeviceArray], limit: int | None, background: bool
    ) -> None:
        platforms.warn_if_remote(d for p in {a.placement for a in arrays} for d in p.local)
        self._save = save
        self._downloader = Downloader()
        self._staging = Staging(save, warns=background)
        largest = self._staging.largest_piece
        # Under a limit, one piece travels while another is written.
        self._waiting = plan_downloads(
            save.plan, arrays, largest if limit is None else min(largest, limit // 2)
        )
        if limit is None and not background:
            sizes = (download.nbytes for _, download in self._waiting)
            limit = max(_DEFAULT_STAGING, 3 * max(sizes, default=0))
        self._limit = limit
        self._started: collections.deque[tuple[int, Download]] = collections.deque()
        self._travelling = 0
        # By device, the bytes of the cuts that have not landed.
        self._cut_bytes: collections.Counter[Any] = collections.Counter()
        self._cuts: set[Download] = set()

    def start_more(self) -> None:
        """Starts, in one batch, as many of the next copies as fit."""
        batch = []
        room = self._room() if self._waiting else 0
        while self._waiting and (download := self._waiting[0][1]).nbytes <= room:
            if download.needs_cut:
                if self._cut_bytes[download.device] > LARGEST_CUT:
                    break
                self._cut_bytes[download.device] += download.nbytes
                self._cuts.add(download)
            room -= download.nbytes
            self._travelling += download.nbytes
            self._started.append(self._waiting.popleft())
            batch.append(download)
        self._staging.note(self._travelling)
        self._downloader.start(batch)
        pinned = sum(download.nbytes for download in batch if download.pinned is not None)
        self._staging.note(self._travelling, pinned=pinned)

    def finish(self) -> None:
        """Returns once every copy has landed, or the save has failed."""
        while self._started or self._waiting:
            if not self._started:
                self._staging.wait(self._waiting[0][1].nbytes)
            if not self._land_until(self._travelling // 2 if self._waiting else 0):
                return
            self.start_more()

    def close(self) -> None:
        """Lets go of the device's buffers, even if a traceback keeps this object alive."""
        self._waiting.clear()
        self._started.clear()
        self._cuts.clear()
        self._staging.note(0)

    def _room(self) -> int:
        if self._limit == UNLIMITED:
            return UNLIMITED
        size = self._waiting[0][1].nbytes
        room = self._staging.room(self._travelling, size)
        if self._limit is None:
            return room
        taken = self._travelling + self._save.held_bytes()
        return min(room, self._limit - taken if taken else max(self._limit, size))

    def _land_until(self, travelling: int) -> bool:
        """Pushes copies as they land, and returns whether the save is still running."""
        pieces = []
        nbytes = 0
        while self._travelling > travelling:
            number, download = self._started.popleft()
            pieces.append(Piece(number, download.wanted.start, self._downloader.land(download)))
            nbytes += download.nbytes
            self._travelling -= download.nbytes
            if download in self._cuts:
                self._cuts.remove(download)
                self._cut_bytes[download.device] -= download.nbytes
            if nbytes >= _PUSH_BYTES or len(pieces) >= _PUSH_COUNT:
                if not self._save.push(pieces, charged=True):
                    return False
                pieces = []
                nbytes = 0
        return self._save.push(pieces, charged=True)
