"""Hands a tree's elements to a running save, in a form that the caller can no longer change."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from shardkeep import _engine
from shardkeep._devices import host_memory, transfer
from shardkeep._records import Piece
from shardkeep._save import stall
from shardkeep._save.contents import Contents, DeviceArray
from shardkeep._save.device_copies import DeviceCopies
from shardkeep._save.feeds import Feeds
from shardkeep._save.staging import DEFAULT_LIMIT, UNLIMITED

# Views go to the engine in lists of about this many. With longer lists, the objects of small shards
# would live long enough to wake the garbage collector.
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

    def on_failure(self, fail: Callable[[BaseException], None]) -> None:
        """Has `fail` called if the snapshot fails after `take` has returned."""
        self._feeds.on_failure.append(fail)

    def take(self, *, staging: int | None, background: bool, on_device: bool) -> None:
        """Feeds all the saves, as `feed` describes. Calling it again does nothing."""
        contents = self.contents
        self.release()
        if contents is not None:
            feed(self._feeds, contents, staging=staging, background=background, on_device=on_device)
            self._feeds.end()

    def release(self) -> None:
        """Lets go of the arrays, which the caller may now want to delete."""
        self.tree = None
        self.contents = None


def feed(
    save: Feeds, contents: Contents, *, staging: int | None, background: bool, on_device: bool
) -> None:
    """Returns once the save has, or is done with, all that it needs of `contents`.

    Copies take at most `staging` bytes. For a `background` save without that limit, accelerators'
    arrays are copied as far as the host has memory: the caller wants to avoid waiting for storage.
    With `on_device` they are copied on their devices as far as those have memory, and the save gets
    these copies later.
    """
    to_copy, to_lend = _divide_numpy(contents.host_arrays, staging, background)
    if not contents.device_arrays:
        _feed_numpy(save, to_copy, to_lend, background)
        return
    limit = staging
    if limit is not None and limit != UNLIMITED:
        limit -= sum(array.nbytes for _, array in to_copy)
    remote = [array for array in contents.device_arrays if not array.placement.on_host]
    on_host = [array for array in contents.device_arrays if array.placement.on_host]
    with transfer.explicit():
        if not remote:
            _feed_numpy(save, to_copy, to_lend, background)
            _feed_views(save, on_host)
            return
        copies = DeviceCopies(save, remote, limit, background)
        try:
            if not on_device:
                # They travel while the NumPy arrays are dealt with.
                copies.start_more()
            _feed_numpy(save, to_copy, to_lend, background)
            if not _wait_until_computed(save, remote):
                return
            if on_device:
                copies.clone()
            if copies.finish():
                _feed_views(save, on_host)
                if copies.has_clones:
                    save.rest = copies.finish_cloned
        finally:
            if save.rest is None:
                copies.close()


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
    room = min(DEFAULT_LIMIT, host_memory.free_bytes() // 4) if staging is None else staging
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
    if not _wait_until_computed(save, arrays):
        return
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
