"""Bounds the host memory that saves take for their copies of accelerators' arrays.

All saves of a process share one bound, which follows the memory that is really free. A save can
have a tighter one of its own.
"""

import os
import time
import weakref

from shardkeep._devices import host_memory
from shardkeep._errors import log, warn
from shardkeep._save.feeds import Feeds

# The limit of a save that has no thread, and so writes nothing until it has been fed.
UNLIMITED = 1 << 60
# Without a `memory_limit`: for copies of NumPy arrays, and the least that a blocking save stages.
DEFAULT_LIMIT = 128 << 20
# This fraction of the free memory is left to the engine's buffers, and to the rest of the program.
_RESERVE = 1 / 4
# However little is free, smaller pieces would only add compilations.
_SMALLEST_PIECE = 4 << 20

# For each save that is alive, the bytes of the copies that it has started and not yet pushed. It
# has no lock, which a signal handler that saves could find held. Each use is one atomic call.
_travelling: dict[weakref.ref[Feeds], int] = {}
os.register_at_fork(after_in_child=_travelling.clear)


class Staging:
    """One save's share of the bound."""

    def __init__(self, save: Feeds, *, warns: bool) -> None:
        self._save = save
        # Whether to tell the caller if it has to wait for lack of memory.
        self.warns = warns
        self._key = weakref.ref(save, lambda key: _travelling.pop(key, None))
        _travelling[self._key] = 0
        held = _held_by_all()
        without_copies = host_memory.free_bytes() + held
        self._reserve = int(without_copies * _RESERVE)
        self._bound = without_copies - self._reserve
        self._is_short = False
        self.largest_piece = max(_SMALLEST_PIECE, self._bound // 4)
        # What XLA's pools of pinned memory may take of the bound.
        self.pool_budget = max(4 * _SMALLEST_PIECE, self._bound // 4 // host_memory.sharers())

    def set_aside(self, nbytes: int) -> None:
        """Leaves a part of the bound to XLA's pools, which have yet to grow by that much."""
        self._bound -= nbytes

    def room(self, travelling: int, next_size: int) -> int:
        """The bytes of copies that may start now, beside those of this save that are travelling."""
        _travelling[self._key] = travelling
        held = _held_by_all()
        all_travelling = sum(_travelling.copy().values())
        # Other processes on this host see the same free memory, so it is taken a share at a time.
        spare = host_memory.free_bytes() - self._reserve
        share = max(spare // host_memory.sharers(), min(spare, next_size))
        room = min(self._bound - held, share) - all_travelling
        if held == travelling == 0:
            # Waiting would free nothing.
            room = max(room, next_size)
        self._is_short = room < next_size
        return room

    def note(self, travelling: int) -> None:
        """Tells other saves what is travelling now."""
        _travelling[self._key] = travelling

    def wait(self, size: int) -> None:
        """Waits for storage to take some bytes, after `size` more did not fit."""
        if self._is_short and self.warns:
            self.warns = False
            mebibytes = max(0, self._bound) >> 20
            log.info("Copies of arrays may take %d MiB of the host's memory.", mebibytes)
            warn(
                "the host has too little free memory for a copy of all arrays, so this save blocks"
                " until enough of them are written"
            )
        if own := self._save.held_bytes():
            self._save.wait_below(max(0, own - max(size, own // 4)))
        else:
            time.sleep(0.01)


def _held_by_all() -> int:
    saves = (key() for key in _travelling.copy())
    return sum(save.held_bytes() for save in saves if save is not None)
