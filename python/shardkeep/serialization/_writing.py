"""Takes captured arrays to storage: with the other processes, or in this one's own queue."""

import asyncio
import collections
import os
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any

from shardkeep import _engine, _threads
from shardkeep._distributed.group import ProcessGroup, place_in_job
from shardkeep._distributed.operation import Operation
from shardkeep._errors import CancelledError, PeerError, is_absent
from shardkeep._records import ZarrWrite
from shardkeep._save.job import Job
from shardkeep.serialization._capture import capture

_thread = threading.local()


class BarrierTimeoutError(PeerError):
    """Another process did not finish its part of a write in time."""

    __module__ = "shardkeep.serialization"


class Commit(_threads.Future[None]):
    """A write that cannot be called off. Like TensorStore's futures, it can be awaited."""

    def __await__(self) -> Generator[Any, None, None]:
        with _engine.Urgency():
            yield from asyncio.wrap_future(self).__await__()


class WriteJob(Job[None]):
    """Writes that are published together. With a `timeout`, those of all processes are."""

    future: Commit

    def __init__(self, timeout: float | None, inputs: tuple[Any, Any] | None = None) -> None:
        """`inputs` are the arrays and their specs. Without them, the owner sets `writes`."""
        self.writes: list[ZarrWrite] = []
        # The futures of writes that the caller has started itself.
        self.futures: Sequence[Any] = ()
        # Process 0 calls them once all is stored.
        self.callbacks: list[Callable[[], object]] = []
        self._inputs = inputs
        # Other processes write their shards of the same arrays, and this job never hears of them.
        self._is_separate = timeout is None and place_in_job()[1] > 1
        group = ProcessGroup.alone() if timeout is None else ProcessGroup.of()
        # The specs tell this write from the next one that the same line of the program starts.
        subject = "" if inputs is None or group.size == 1 else repr(inputs[1])
        operation = Operation("serialization", group, subject=subject, timeout=timeout or 0)
        super().__init__(operation, Commit())

    def prepare(self) -> None:
        # The job must not keep the arrays alive.
        inputs = self._inputs
        self._inputs = None
        if inputs is not None:
            self.writes = capture(*inputs, meet=self._meet)

    def _meet(self) -> None:
        try:
            self.operation.barrier("gather")
        except CancelledError:
            assert self.operation.failure is not None
            raise self.explain(self.operation.failure) from None

    def work(self) -> None:
        operation = self.operation
        # The engine now has the only references to the pieces, so each goes once it is written.
        export = _engine.Export(self.writes, operation.monitor)
        self.writes = []
        operation.phase = "write"
        if self.futures:
            self._wait_for_futures()
        share = export.write(separately=self._is_separate)
        # Process 0 publishes for all that write where it does. The others publish for themselves.
        served = operation.gather("publish", share, export.publish)
        if not operation.is_primary:
            export.publish_rest(served, operation.rank)
        # The chunks that replace others were staged, and now move to their places.
        export.install()
        operation.from_primary("install", export.conclude)
        if not operation.is_primary:
            export.conclude()
        operation.from_primary("commit", self._call_back)

    def _wait_for_futures(self) -> None:
        """Waits without a timeout for the program's own writes, unless another process fails."""
        futures = self.futures
        done = _threads.submit(lambda: [f.result() for f in futures], "shardkeep-wait", daemon=True)
        self.operation.wait_for(done)
        done.result()

    def discard(self) -> None:
        self.writes = []
        for future in self.futures:
            if isinstance(future, Commit):
                # The program gets this job's error, so theirs count as seen.
                future.add_done_callback(lambda ended: ended.exception())

    def explain(self, error: BaseException) -> BaseException:
        if isinstance(error, PeerError) and is_absent(error):
            advice = "If it is only slow, raise the manager's `timeout_secs`."
            return BarrierTimeoutError(f"{error}. {advice}", error.rank)
        return error

    def _call_back(self) -> None:
        _thread.is_calling_back = True
        try:
            for callback in self.callbacks:
                callback()
        finally:
            _thread.is_calling_back = False


def is_calling_back() -> bool:
    """Whether this thread is in an `on_commit_callback`, which must not wait for its own write."""
    return getattr(_thread, "is_calling_back", False)


class _Queue:
    """Jobs that need no other process. Those that wait together are written as one.

    Only the serving thread says that it serves, so an interrupted `submit` cannot leave the queue
    waiting for a thread that never started. At worst a second thread starts, and finds nothing.
    """

    def __init__(self) -> None:
        self._waiting: collections.deque[WriteJob] = collections.deque()
        self._serving = threading.Lock()
        self._is_served = False

    def submit(self, job: WriteJob) -> None:
        try:
            self._waiting.append(job)
            self._ensure_served()
        except BaseException:
            self._ensure_served()
            raise

    def _ensure_served(self) -> None:
        if self._is_served:
            return
        if _threads.is_exiting() or not _threads.try_start(self._serve, "shardkeep"):
            self._serve()

    def _serve(self) -> None:
        with self._serving:
            while self._waiting:
                try:
                    self._is_served = True
                    _write_together([self._waiting.popleft() for _ in range(len(self._waiting))])
                finally:
                    self._is_served = False


def _write_together(jobs: list[WriteJob]) -> None:
    if len(jobs) > 1:
        merged = WriteJob(None)
        merged.writes = [write for job in jobs for write in job.writes]
        merged.operation.monitor.send_to_background()
        merged.run_here(background=False)
        if merged.future.error() is None:
            while jobs:
                jobs.pop().future.set_result(None)
    # After a failure each is tried alone, so that the error reaches only its own call.
    for job in jobs:
        job.run_here(background=True)


_queues: dict[int, _Queue] = {}


def submit(writes: list[ZarrWrite]) -> Commit:
    """Starts writes that wait for no other process."""
    job = WriteJob(None)
    job.writes = writes
    # A forked process has no thread serving its parent's queue.
    _queues.setdefault(os.getpid(), _Queue()).submit(job)
    return job.future
