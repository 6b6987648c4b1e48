"""XLA's pools of pinned memory, and how much of them a save or a load may use.

Each GPU has a pool for its `pinned_host` arrays, which training needs for whatever it offloads. One
more pool stages the transfers between any GPU and pageable memory. A pool grows by regions that
double in size, and never shrinks. So we use only a window of each, again and again.
"""

import os
from typing import Any, NamedTuple

from shardkeep._devices.claims import Claim, Claims

# The most that we make one pool grow to.
_LARGEST_POOL = 4 << 30
# A pool starts at 2 MiB, and its second region has 4 MiB.
_SMALLEST_POOL = 8 << 20
# A pool is counted as this many windows. Doubling makes it a little over two, and fragmentation can
# double it again. That needs pieces of more than a quarter of the window.
_GROWTH = 4
_PIECES_IN_A_WINDOW = 4
# XLA does not stage a transfer of this size or more.
_UNSTAGED = 1 << 30
# However small a window is, smaller pieces would only add compilations.
_SMALLEST_PIECE = 4 << 20
# A GPU's window is worth cutting shards for, if it takes pieces of this size.
_WORTHWHILE_PIECE = 64 << 20

_claims = Claims()
# The GPUs whose pools have refused an allocation. XLA waits for 10 seconds each time it does.
refused: set[Any] = set()
# What we count as the size of each GPU's pool, and under None of the staging pool.
_sizes: dict[Any, int] = {}


class Windows(NamedTuple):
    """The bytes that one call may have in each GPU's pool at a time, and in the staging pool."""

    pinned: int
    staged: int

    @staticmethod
    def within(budget: int | None = None, gpus: int = 0) -> "Windows":
        """The windows whose pools take at most `budget` bytes together."""
        limit = _pool_limit()
        own = min(_LARGEST_POOL, limit // 16)
        staging = min(_LARGEST_POOL, limit // 4)
        if budget is not None:
            own = min(own, budget // 2 // gpus) if gpus else 0
        own = _power_of_two_below(own) if own >= _SMALLEST_POOL else 0
        if budget is not None:
            staging = min(staging, budget - own * gpus)
        return Windows(own // _GROWTH, max(1, _power_of_two_below(staging) // _GROWTH))

    @property
    def largest_pinned(self) -> int:
        return self.pinned // _PIECES_IN_A_WINDOW

    @property
    def largest_piece(self) -> int:
        """A save cuts a shard that is larger."""
        if self.largest_pinned >= _WORTHWHILE_PIECE:
            return self.largest_pinned
        return max(self.staged // _PIECES_IN_A_WINDOW, min(self.staged, _SMALLEST_PIECE))


def staging_weight(nbytes: int, window: int) -> int:
    """What a transfer takes of the staging `window`. A large one takes it all, and goes alone."""
    if nbytes >= _UNSTAGED:
        return 0
    return window if nbytes > window // _PIECES_IN_A_WINDOW else nbytes


def claim(gpu: Any, wanted: int, offloaded: int) -> Claim:
    """A part of the GPU's window, which all saves share with the `offloaded` bytes in its pool.

    So a pool that training has filled is left alone. One more byte could make it double.
    """
    total = 0 if gpu in refused else Windows.within().pinned - offloaded
    return _claims.take(gpu, wanted, total)


def note_use(gpu: Any, nbytes: int) -> int:
    """Returns how much a pool may grow if it holds `nbytes`. None stands for the staging pool."""
    size = _GROWTH << (nbytes - 1).bit_length() if nbytes else 0
    before = _sizes.get(gpu, 0)
    _sizes[gpu] = max(before, size)
    return max(0, size - before)


def _pool_limit() -> int:
    """The most that XLA lets a pool grow to. XLA too ignores a value that is no number."""
    try:
        return max(0, int(os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", ""))) << 30
    except ValueError:
        return 64 << 30


def _power_of_two_below(number: int) -> int:
    return 1 << max(0, number.bit_length() - 1)
