"""The host memory of a load's waves, which later waves use again.

The system zeroes each new page as it is first touched, and that is a quarter of a warm load.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkeep import _engine

# Buffers lie as `_engine.allocate` lays them: large ones on pages, which direct I/O needs.
_LARGE = 64 << 10
_PAGE = 4 << 10
_LINE = 64


class Slab:
    """The memory of one wave at a time."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        # The most that a wave has used. The pages beyond take no memory.
        self.touched = 0
        # Aligning large buffers takes up to a sixteenth more.
        self._memory = _engine.allocate([capacity + capacity // 16])[0] if capacity else None

    def allocate(self, sizes: Sequence[int]) -> list[NDArray[np.uint8]]:
        """Buffers with whatever the previous wave left in them. With no capacity, they are new."""
        if self._memory is None:
            return _engine.allocate(sizes)
        buffers: list[Any] = []
        end = 0
        for size in sizes:
            start = end + -end % (_PAGE if size >= _LARGE else _LINE)
            if start + size > len(self._memory):
                return buffers + _engine.allocate(sizes[len(buffers) :])
            end = start + size
            buffers.append(self._memory[start:end])
        return buffers


class Slabs:
    """Hands out slabs of at least `capacity` bytes, so that most waves fit in any of them."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._free: list[Slab] = []
        # The memory of the slabs that are in use.
        self.taken = 0

    def cost(self, nbytes: int, *, reuses: bool) -> int:
        """What `take` would add to `taken`."""
        slab = self._best_free(nbytes) if reuses else None
        return nbytes if slab is None else max(nbytes, slab.touched)

    def take(self, nbytes: int, most: int, *, reuses: bool) -> Slab:
        """Memory for a wave. Free slabs are given up, as far as all would exceed `most` bytes."""
        slab = self._best_free(nbytes) if reuses else None
        if slab is None:
            slab = Slab(max(nbytes, self._capacity) if reuses else 0)
        else:
            self._free.remove(slab)
        slab.touched = max(slab.touched, nbytes)
        self.taken += slab.touched
        while self._free and self.taken + sum(free.touched for free in self._free) > most:
            self._free.pop(0)
        return slab

    def give_back(self, slab: Slab) -> None:
        """Call it only once JAX has finished with all of the slab's buffers."""
        self.taken -= slab.touched
        if slab.capacity:
            self._free.append(slab)

    def clear(self) -> None:
        self._free.clear()

    def _best_free(self, nbytes: int) -> Slab | None:
        """A large slab is not wasted on a small wave, which would leave little for the others."""
        largest = max(2 * nbytes, self._capacity)
        fitting = [slab for slab in self._free if nbytes <= slab.capacity <= largest]
        return min(fitting, key=lambda slab: slab.capacity, default=None)
