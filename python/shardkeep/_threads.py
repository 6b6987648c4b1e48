"""Threads, events and futures that stay usable when the main thread is interrupted.

A signal handler can raise, as Ctrl-C does, whenever a Python function starts or a call returns. If
that happens inside a `threading.Condition`, its lock can stay held, and the next thread that needs
it waits for ever. `threading.Event`, `Thread.start`, futures and executors all contain one. So code
that may run in the main thread uses this module in their place, and takes plain locks only in a
`with` statement, which no signal can split.

Saves in the background yield to the program's threads. They stop yielding while one of those waits
for anything here, and once the interpreter has begun to exit.
"""

import _thread
import concurrent.futures
import contextlib
import os
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from shardkeep import _engine, _unseen
from shardkeep._errors import MismatchError

T = TypeVar("T")

# `is_ours` is set in the threads that `start` makes.
_this_thread = threading.local()
_lasting_urgencies: list[_engine.Urgency] = []

# `atexit` hooks run too late: only after the interpreter has waited for the saves' threads.
with contextlib.suppress(RuntimeError):
    threading._register_atexit(lambda: _lasting_urgencies.append(_engine.Urgency()))  # type: ignore[attr-defined]


class Event:
    """A flag that is set once, and for which any number of threads can wait."""

    def __init__(self) -> None:
        self.is_set = False
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        self.is_set = True
        self._wakeups.put(None)

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether the flag is set."""
        if self.is_set:
            return True
        is_urgent = timeout != 0 and not hasattr(_this_thread, "is_ours")
        try:
            with _engine.Urgency() if is_urgent else contextlib.nullcontext():
                self._wakeups.get(timeout=None if timeout is None else max(0, timeout))
        except queue.Empty:
            pass
        finally:
            # Each thread that wakes up wakes the next.
            if self.is_set:
                self._wakeups.put(None)
        return self.is_set


class _Condition(_thread.RLock):  # type: ignore[misc]
    """What `concurrent.futures` needs of a future's condition, on a lock that is written in C."""

    def __init__(self) -> None:
        self.notified = Event()

    def notify_all(self) -> None:
        self.notified.set()

    def wait(self, timeout: float) -> None:
        """`Future` has already done its waiting, without the lock."""


class _Waiters(list[Any]):
    """Where `concurrent.futures.wait` and `as_completed` note that they wait for a future."""

    def __init__(self) -> None:
        super().__init__()
        self._urgencies: list[_engine.Urgency] = []

    def append(self, waiter: Any) -> None:
        self._urgencies.append(_engine.Urgency())
        super().append(waiter)

    def remove(self, waiter: Any) -> None:
        super().remove(waiter)
        self._urgencies.pop()


class Future(concurrent.futures.Future[T]):
    """Work that cannot be called off. A forked child that waits for it gets an error."""

    _condition: Any

    def __init__(self) -> None:
        super().__init__()
        self._condition = _Condition()
        self._waiters = _Waiters()
        self._is_inherited = False
        self.set_running_or_notify_cancel()
        _futures.add(self)

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether the work has ended, in whatever way."""
        if self.done():
            return True
        if self._is_inherited:
            raise MismatchError("a forked process cannot wait for a save that its parent started")
        return bool(self._condition.notified.wait(timeout))

    def result(self, timeout: float | None = None) -> T:
        if self.wait(timeout):
            _unseen.note_seen(self.error())
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        _unseen.note_seen(error := self.error(timeout))
        return error

    def error(self, timeout: float | None = None) -> BaseException | None:
        """As `exception`, for the package's own use: the program has not seen the error by this."""
        self.wait(timeout)
        return super().exception(0)


_futures: weakref.WeakSet[Future[Any]] = weakref.WeakSet()


def _inherit_futures() -> None:
    """Gives each a new lock, since a thread of the parent may have held the old one."""
    for future in _futures:
        future._condition = _Condition()
        future._is_inherited = True


os.register_at_fork(after_in_child=_inherit_futures)


def start(work: Callable[[], object], name: str, *, daemon: bool = False) -> None:
    """Runs `work` in a new thread. The interpreter waits for it at exit, unless it is a `daemon`.

    Raises `RuntimeError` if no thread can start, as in some versions of Python during the exit. If
    this call is interrupted, `work` may still run.
    """

    def run() -> None:
        _this_thread.is_ours = True
        work()

    thread = threading.Thread(target=run, name=name, daemon=daemon)
    launched = Event()

    def launch() -> None:
        try:
            with contextlib.suppress(RuntimeError):
                thread.start()
        finally:
            launched.set()

    # Signal handlers run only in the main thread, so a bare thread can call `Thread.start` safely.
    _thread.start_new_thread(launch, ())
    launched.wait()
    if thread.ident is None:
        raise RuntimeError("can't start new thread")


def try_start(work: Callable[[], object], name: str, *, daemon: bool = False) -> bool:
    """As `start`, but returns whether a thread could start."""
    try:
        start(work, name, daemon=daemon)
    except RuntimeError:
        return False
    return True


def submit(work: Callable[[], T], name: str, *, daemon: bool = False) -> Future[T]:
    """Runs `work` in a new thread, or in this one if none can start."""
    future = Future[T]()

    def run() -> None:
        try:
            result = work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    if not try_start(run, name, daemon=daemon):
        run()
    return future


def is_exiting() -> bool:
    """Whether the interpreter has begun to exit, so that it may not wait for a new thread."""
    return not threading.main_thread().is_alive()
