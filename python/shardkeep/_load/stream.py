"""One continuous read that is cut into waves, so that the host holds only a window of it at a time.

Each wave is read by a thread of its own, and the engine runs their requests one after another with
no pause. The caller's thread sends each wave on as soon as it is whole. Its memory is free again
once the devices have it, and then the next wave begins.
"""

import abc
import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from shardkeep import _threads
from shardkeep._devices import host_memory, transfer
from shardkeep._errors import CancelledError, NotFoundError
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

    @staticmethod
    def of(limit: int | None) -> "Budget":
        if limit is not None:
            # The engine's buffers have the other half, unless one shard needs more.
            return Budget(limit, min(limit // 2, _LARGEST_WINDOW), limit // 2, limit)
        room = max(_WAVE_BYTES, host_memory.free_bytes() // 2 // host_memory.sharers())
        return Budget(None, min(room, _LARGEST_WINDOW), room, room)

    @property
    def wave_bytes(self) -> int:
        """What a wave should take."""
        return max(1, min(_WAVE_BYTES, self.window // 4))


class Wave(abc.ABC):
    """Some regions that are read together, and then sent on."""

    # The host memory that it takes from `begin` until its transfers have ended.
    nbytes = 0

    @abc.abstractmethod
    def begin(self) -> list[ReadRequest]:
        """Allocates its buffers, and says what to read into them."""

    @abc.abstractmethod
    def send(self) -> list[Any]:
        """Lets go of the filled buffers, and returns the arrays that are on their way."""


Read = Callable[[Sequence[ReadRequest], int], None]


def run(waves: Iterable[Wave], budget: Budget, read: Read, cancel: Callable[[], None]) -> None:
    """Sends the waves in order. `read` gets the requests of one, and its size."""
    waiting = collections.deque(waves)
    reading: collections.deque[tuple[Wave, _threads.Future[None]]] = collections.deque()
    travelling: collections.deque[tuple[int, list[Any]]] = collections.deque()
    taken = 0

    def has_room() -> bool:
        most = budget.window if len(reading) > 1 else budget.room
        fits = taken + waiting[0].nbytes <= most and len(reading) < _MOST_WAVES
        return fits or not (reading or travelling)

    try:
        while waiting or reading or travelling:
            if waiting and has_room():
                wave = waiting.popleft()
                taken += wave.nbytes
                reading.append((wave, _start(wave, read, is_alone=not (waiting or reading))))
            elif travelling and not (reading and reading[0][1].done()):
                transfer.link.wait(travelling[0][1])
                taken -= travelling.popleft()[0]
            else:
                wave, future = reading[0]
                future.result()
                reading.popleft()
                travelling.append((wave.nbytes, wave.send()))
    except BaseException as error:
        # A checkpoint that has been replaced is loaded again, under the same monitor.
        if not isinstance(error, NotFoundError):
            cancel()
        failures = [future.exception() for _, future in reading]
        causes = [cause for cause in failures if cause and not isinstance(cause, CancelledError)]
        if isinstance(error, CancelledError) and causes:
            raise causes[0] from None
        raise
    finally:
        for queue in (waiting, reading, travelling):
            queue.clear()


def _start(wave: Wave, read: Read, *, is_alone: bool) -> _threads.Future[None]:
    work = functools.partial(_read, read, wave.begin(), wave.nbytes)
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
