"""Bounds the host memory that saves take for their copies of accelerators' arrays.

All saves of a process share one bound, which follows the memory that is really free. A save can
have a tighter one of its own.
"""

import os
import time
import weakref

from shardkeep._devices import host_memory, platforms
from shardkeep._errors import log, warn
from shardkeep._save.feeds import Feeds

# This fraction of the free memory is left to the engine's buffers, and to the rest of the program.
_RESERVE = 1 / 4
# However little is free, smaller pieces would only add compilations.
_SMALLEST_PIECE = 4 << 20

# For each save that is alive, the bytes of the copies that it has started and not yet pushed. It
# has no lock, which a signal handler that saves could find held. Each use is one atomic call.
_travelling: dict[weakref.ref[Feeds], int] = {}
os.register_at_fork(after_in_child=_travelling.clear)
# The most pinned memory that saves have held. XLA keeps it, so it looks taken but can be reused.
_pinned_pool = 0


class Staging:
    """One save's share of the bound."""

    def __init__(self, save: Feeds, *, warns: bool) -> None:
        self._save = save
        self._warns = warns
        self._key = weakref.ref(save, lambda key: _travelling.pop(key, None))
        _travelling[self._key] = 0
        self._pinned = 0
        held = _held_by_all()
        without_copies = _free_bytes(held) + held
        self._reserve = int(without_copies * _RESERVE)
        self._bound = without_copies - self._reserve
        self._is_short = False
        self.largest_piece = max(_SMALLEST_PIECE, self._bound // 4)

    def room(self, travelling: int, next_size: int) -> int:
        """The bytes of copies that may start now, beside those of this save that are travelling."""
        _travelling[self._key] = travelling
        held = _held_by_all()
        all_travelling = sum(_travelling.copy().values())
        # Other processes on this host see the same free memory, so it is taken a share at a time.
        spare = _free_bytes(held) - self._reserve
        share = max(spare // host_memory.sharers(), min(spare, next_size))
        room = min(self._bound - held, share) - all_travelling
        if held == travelling == 0:
            # Waiting would free nothing.
            room = max(room, next_size)
        self._is_short = room < next_size
        return room

    def note(self, travelling: int, *, pinned: int = 0) -> None:
        """Tells other saves what is travelling now, and how much this one has just pinned."""
        global _pinned_pool
        _travelling[self._key] = travelling
        # Devices that only pose as GPUs give their memory back.
        if pinned and platforms.POSE is None:
            self._pinned = min(self._pinned + pinned, travelling + self._save.held_bytes())
            _pinned_pool = max(_pinned_pool, self._pinned)

    def wait(self, size: int) -> None:
        """Waits for storage to take some bytes, after `size` more did not fit."""
        if self._is_short and self._warns:
            self._warns = False
            log.info("Copies of arrays may take %d MiB of the host's memory.", self._bound >> 20)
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


def _free_bytes(held: int) -> int:
    return host_memory.free_bytes() + max(0, _pinned_pool - held)
