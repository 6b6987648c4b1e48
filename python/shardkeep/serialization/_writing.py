"""Takes captured arrays to storage: with the other processes, or in this one's own queue."""

import asyncio
import contextlib
import logging
import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from shardkeep import _engine
from shardkeep._distributed.operation import Operation, place_in_job
from shardkeep._errors import PeerError, is_absent
from shardkeep._save import pending
from shardkeep.serialization._capture import Write

_log = logging.getLogger("shardkeep")
_thread = threading.local()


class BarrierTimeoutError(PeerError):
    """Another process did not finish its part of a write in time."""

    __module__ = "shardkeep.serialization"


class Commit(pending.Future[None]):
    """A write that cannot be called off. Like TensorStore's futures, it can be awaited."""

    def __await__(self) -> Generator[Any, None, None]:
        return asyncio.wrap_future(self).__await__()

    def follow(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            _log.error("A write failed. %s: %s", type(error).__name__, error)
            self.set_exception(error)
        else:
            self.set_result(None)


class Job:
    """Writes that are published together. With a `timeout`, those of all processes are."""

    def __init__(self, timeout: float | None) -> None:
        self.writes: list[Write] = []
        # Of writes that the caller has started itself.
        self.futures: Sequence[Any] = ()
        # Process 0 calls them once all is stored.
        self.callbacks: list[Callable[[], object]] = []
        self._monitor = _engine.Monitor()
        ranks = [place_in_job()[0]] if timeout is None else None
        self._operation = Operation(
            "serialization", ranks=ranks, timeout=timeout or 0, monitor=self._monitor
        )

    @property
    def is_collective(self) -> bool:
        return len(self._operation.ranks) > 1

    def abandon(self, error: BaseException) -> None:
        self.writes.clear()
        self._operation.leave(error)

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """A failure here reaches the other processes, which would otherwise wait for this one."""
        try:
            yield
        except BaseException as error:
            self.abandon(error)
            raise

    def run(self) -> None:
        try:
            with self._operation:
                self._run()
        except PeerError as error:
            if is_absent(error):
                raise BarrierTimeoutError(
                    f"{error}. If it is only slow, raise the manager's `timeout_secs`.", error.rank
                ) from None
            raise

    def _run(self) -> None:
        operation, export = self._operation, self._export()
        operation.phase = "write"
        for future in self.futures:
            future.result()
        share = export.write()
        # Process 0 publishes for all that write where it does. The others publish for themselves.
        served = operation.decide("publish", share, export.publish)
        if not operation.is_primary:
            export.publish_rest(served, operation.rank)
        operation.decide("commit", b"", self._call_back)

    def _export(self) -> _engine.Export:
        """Leaves the engine the only references to the pieces, so that each goes once written."""
        writes, self.writes = self.writes, []
        arrays = [
            ((w.place.location, w.place.prefix), w.place.config, w.version, w.document)
            for w in writes
        ]
        elements = [(w.dtype, w.checked, w.with_metadata, w.pieces) for w in writes]
        return _engine.Export(arrays, elements, self._monitor)

    def _call_back(self, _: list[bytes]) -> bytes:
        _thread.is_calling_back = True
        try:
            for callback in self.callbacks:
                callback()
        finally:
            _thread.is_calling_back = False
        return b""


def is_calling_back() -> bool:
    """Whether this thread is in an `on_commit_callback`, which must not wait for its own write."""
    return getattr(_thread, "is_calling_back", False)


def start(work: Callable[[], None]) -> None:
    """Runs `work` in a thread for which the interpreter waits, or here if that is exiting."""
    thread = threading.Thread(target=work, name="shardkeep", daemon=False)
    if threading.main_thread().is_alive():
        thread.start()
    else:
        work()


class _Queue:
    """Calls that need no other process. Those that wait together are written as one job."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[tuple[list[Write], Commit]] = []
        self._is_served = False

    def submit(self, writes: list[Write]) -> Commit:
        commit = Commit()
        with self._lock:
            self._waiting.append((writes, commit))
            is_served, self._is_served = self._is_served, True
        if not is_served:
            try:
                start(self._serve)
            except RuntimeError:
                self._serve()
        return commit

    def _serve(self) -> None:
        while calls := self._take():
            if len(calls) > 1:
                # After a failure each is tried alone, so that the error reaches only its own call.
                with contextlib.suppress(Exception):
                    _alone([write for writes, _ in calls for write in writes]).run()
                    while calls:
                        calls.pop()[1].set_result(None)
            for writes, commit in calls:
                commit.follow(_alone(writes).run)

    def _take(self) -> list[tuple[list[Write], Commit]]:
        with self._lock:
            calls, self._waiting = self._waiting, []
            self._is_served = bool(calls)
        return calls


def _alone(writes: list[Write]) -> Job:
    job = Job(None)
    job.writes = writes
    return job


_queues: dict[int, _Queue] = {}


def submit(writes: list[Write]) -> Commit:
    # A forked process has no thread serving its parent's queue.
    return _queues.setdefault(os.getpid(), _Queue()).submit(writes)
