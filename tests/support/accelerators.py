"""Makes CPU devices take the code path of devices with memory of their own."""

import numpy as np

from shardkeep._devices import placement, transfer


def forget_placements():
    placement.place.cache_clear()
    placement._place_grid.cache_clear()


def record_copies(monkeypatch):
    """Each start of a copy to the host, with its size, and each use of one."""
    events, start_copy = [], transfer.start_copy

    class Copy:
        def __init__(self, *arguments):
            self.array = start_copy(*arguments)
            self.nbytes = self.array.nbytes
            events.append(self.nbytes)

        def __array__(self, dtype=None, copy=None):
            events.append(-self.nbytes)
            return np.asarray(self.array)

    monkeypatch.setattr(transfer, "start_copy", Copy)
    return events
