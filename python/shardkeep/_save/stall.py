"""Measures how long a save holds up its caller.

JAX returns from a training step before it has computed it. The loop would have to wait for that
step in any case, so the time until its arrays are ready does not count.
"""

import dataclasses
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from shardkeep._devices import transfer


@dataclasses.dataclass
class _Total:
    seconds: float = 0.0


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.computing = _Total()


_this_thread = _ThisThread()


class Stopwatch:
    """Runs from its creation. Any thread may read it."""

    def __init__(self) -> None:
        self._computing = _this_thread.computing
        self._computing_before = self._computing.seconds
        self._began = time.perf_counter()

    def computing(self) -> float:
        """The seconds that the thread which made this has spent in `wait_until_computed` since."""
        return self._computing.seconds - self._computing_before

    def stall(self) -> float:
        """All other seconds so far."""
        return time.perf_counter() - self._began - self.computing()


def wait_until_computed(arrays: Iterable[Any], should_wait: Callable[[], bool]) -> bool:
    """As `transfer.poll_until_ready`, with this thread's stopwatches paused."""
    if not (unready := [array for array in arrays if not array.is_ready()]):
        return True
    began = time.perf_counter()
    try:
        return transfer.poll_until_ready(unready, should_wait)
    finally:
        _this_thread.computing.seconds += time.perf_counter() - began
