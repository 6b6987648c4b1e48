"""A pool of pinned memory that behaves as XLA's "best fit with coalescing" allocator does."""

import collections
import threading
from typing import NamedTuple

MIB = 1 << 20


class Chunk(NamedTuple):
    """Chunks sort as the allocator prefers them."""

    size: int
    region: int
    start: int


class Pool:
    """Grows by regions that double in size, never shrinks, and never joins two regions.

    Attributes:
        size: The bytes that it has taken from the host.
        refusals: The allocations that have failed, for each of which XLA would wait 10 seconds.
    """

    def __init__(self, limit):
        self.limit = limit
        self.size = 0
        self.refusals = 0
        self._next_region = 2 * MIB
        self._free = set()
        # Finalizers may run in any thread, and within `allocate`, so they only append here.
        self._returned = collections.deque()
        self._lock = threading.Lock()

    def allocate(self, nbytes):
        """A chunk, or None."""
        nbytes = -(-nbytes // 256) * 256
        with self._lock:
            while self._returned:
                self._join(self._returned.popleft())
            fitting = [chunk for chunk in self._free if chunk.size >= nbytes]
            chunk = min(fitting) if fitting else self._grow(nbytes)
            if chunk is None:
                self.refusals += 1
                return None
            self._free.discard(chunk)
            spare = chunk.size - nbytes
            if spare < min(nbytes, 128 * MIB):
                return chunk
            self._free.add(Chunk(spare, chunk.region, chunk.start + nbytes))
            return chunk._replace(size=nbytes)

    def free(self, chunk):
        self._returned.append(chunk)

    def _grow(self, nbytes):
        if self.size + nbytes > self.limit:
            return None
        was_enough = nbytes <= self._next_region
        while self._next_region < nbytes:
            self._next_region *= 2
        region = Chunk(min(self._next_region, self.limit - self.size), self.size, 0)
        self.size += region.size
        if was_enough:
            self._next_region *= 2
        return region

    def _join(self, chunk):
        for other in [free for free in self._free if free.region == chunk.region]:
            if other.start + other.size == chunk.start or chunk.start + chunk.size == other.start:
                self._free.remove(other)
                chunk = Chunk(chunk.size + other.size, chunk.region, min(chunk.start, other.start))
        self._free.add(chunk)
