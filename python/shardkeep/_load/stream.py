"""One continuous read that is cut into waves, so that the host holds only a window of it at a time.

Each wave is read by a thread of its own, and the engine runs their requests one after another with
no pause. The caller's thread sends each wave on as soon as it is whole. Its memory is free again
once the devices have it, and then the next wave begins in it.
"""

import abc
import collections
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkeep import _threads
from shardkeep._devices import host_memory, transfer
from shardkeep._devices.pools import Windows
from shardkeep._errors import CancelledError, NotFoundError
from shardkeep._load.slabs import Slab, Slabs
from shardkeep._records import ReadRequest

# Several times what an object store has in flight, and below the 4 GiB that a TPU's runtime maps
# for transfers.
_LARGEST_WINDOW = 2 << 30
_WAVE_BYTES = 64 << 20
_MOST_WAVES = _LARGEST_WINDOW // _WAVE_BYTES


class Budget(NamedTuple):
    """The host memory of one load, in bytes."""

    # The user's `memory_limit`.
    limit: int | None
    # What all waves together should take.
    window: int
    # What two large waves may take, so that one is read while the other travels.
    room: int
    # A larger shard is not read whole.
    largest_shard: int
    # What GPUs may stage in pinned memory at a time. None if the devices stage nothing.
    staging: int | None
    # Whether the devices are done with a buffer once its array is ready.
    reuses_buffers: bool

    @staticmethod
    def of(limit: int | None, devices: Collection[Any]) -> "Budget":
        if limit is None:
            room = max(_WAVE_BYTES, host_memory.free_bytes() // 2 // host_memory.sharers())
        else:
            # The engine's buffers and XLA's pool have the other half, unless one shard needs more.
            room = limit // 2
        link = transfer.link
        return Budget(
            limit=limit,
            window=min(room, _LARGEST_WINDOW),
            room=room,
            largest_shard=room if limit is None else limit,
            staging=Windows.within(room // 2).staged if any(map(link.has_pools, devices)) else None,
            reuses_buffers=not any(map(link.adopts_buffers, devices)),
        )

    @property
    def wave_bytes(self) -> int:
        """What a wave should take."""
        return max(1, min(_WAVE_BYTES, self.window // 4))


Allocate = Callable[[Sequence[int]], list[NDArray[np.uint8]]]


class Wave(abc.ABC):
    """Some regions that are read together, and then sent on."""

    # The host memory that it takes from `begin` until its transfers have ended.
    nbytes = 0
    # What its transfers take of `Budget.staging`. With more than all, it sends a part at a time.
    staged_bytes = 0
    # Whether its buffers must start as zeros, or may become results.
    needs_new_memory = False

    @abc.abstractmethod
    def begin(self, allocate: Allocate) -> list[ReadRequest]:
        """Allocates its buffers, and says what to read into them."""

    @abc.abstractmethod
    def send(self) -> list[Any]:
        """Lets go of the filled buffers, and returns the arrays that are on their way."""


Read = Callable[[Sequence[ReadRequest], int], None]


class _Reading(NamedTuple):
    wave: Wave
    slab: Slab
    future: _threads.Future[None]


class _Travelling(NamedTuple):
    arrays: list[Any]
    slab: Slab
    staged_bytes: int


def run(waves: Iterable[Wave], budget: Budget, read: Read, cancel: Callable[[], None]) -> None:
    """Sends the waves in order. `read` gets the requests of one, and its size."""
    waiting = collections.deque(waves)
    reading: collections.deque[_Reading] = collections.deque()
    travelling: collections.deque[_Travelling] = collections.deque()
    slabs = Slabs(budget.wave_bytes)

    def most_bytes() -> int:
        return budget.window if len(reading) + len(travelling) > 1 else budget.room

    def reuses(wave: Wave) -> bool:
        return budget.reuses_buffers and not wave.needs_new_memory

    def has_room() -> bool:
        cost = slabs.cost(waiting[0].nbytes, reuses=reuses(waiting[0]))
        fits = slabs.taken + cost <= most_bytes() and len(reading) < _MOST_WAVES
        return fits or not (reading or travelling)

    def can_send() -> bool:
        if not (reading and reading[0].future.done()):
            return False
        staged = sum(sent.staged_bytes for sent in travelling) + reading[0].wave.staged_bytes
        return budget.staging is None or staged <= budget.staging

    def begin(wave: Wave) -> None:
        slab = slabs.take(wave.nbytes, most_bytes(), reuses=reuses(wave))
        work = functools.partial(_read, read, wave.begin(slab.allocate), wave.nbytes)
        reading.append(_Reading(wave, slab, _start(work, is_alone=not (waiting or reading))))

    def send() -> None:
        reading[0].future.result()
        wave, slab, _ = reading.popleft()
        travelling.append(_Travelling(wave.send(), slab, wave.staged_bytes))

    try:
        while waiting or reading or travelling:
            if waiting and has_room():
                begin(waiting.popleft())
            elif travelling and not can_send():
                transfer.link.wait(travelling[0].arrays)
                slabs.give_back(travelling.popleft().slab)
            else:
                send()
    except BaseException as error:
        # A checkpoint that has been replaced is loaded again, under the same monitor.
        if not isinstance(error, NotFoundError):
            cancel()
        failures = [begun.future.exception() for begun in reading]
        causes = [cause for cause in failures if cause and not isinstance(cause, CancelledError)]
        if isinstance(error, CancelledError) and causes:
            raise causes[0] from None
        raise
    finally:
        for queue in (waiting, reading, travelling, slabs):
            queue.clear()


def _start(work: Callable[[], None], *, is_alone: bool) -> _threads.Future[None]:
    if not is_alone:
        return _threads.submit(work, "shardkeep-read")
    work()
    done = _threads.Future[None]()
    done.set_result(None)
    return done


def _read(read: Read, requests: list[ReadRequest], nbytes: int) -> None:
    try:
        read(requests, nbytes)
    finally:
        requests.clear()
