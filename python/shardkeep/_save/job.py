"""Runs a write in the background, and sees it to an end whatever happens to the caller."""

import abc
import contextlib
import threading
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from shardkeep import _engine, _threads, _unseen
from shardkeep._distributed.operation import Operation
from shardkeep._errors import log

T = TypeVar("T")


class Job(abc.ABC, Generic[T]):
    """This process's part in one write, from the call to the result in `future`.

    `run` takes a job through these steps, which a subclass fills in:

        the caller's thread:  prepare -> feed ---------> returns, or waits for `future`
        the job's thread:             -> work -> leaves the operation -> sets `future`

    An error in either thread, Ctrl-C included, fails the operation. That cancels the engine's work
    and tells the other processes. The job then calls `discard`, and `future` gets the first error.
    If the caller has already returned, the error is logged too, and the process cannot exit with
    status 0 until the program has seen it.

    The interpreter waits for the job's thread at exit. A job that starts later than that, in an
    `atexit` hook, blocks its caller, and runs in the caller's thread if no other can start. A
    forked child has only the `future`, and gets an error if it waits for that.
    """

    # What the log calls this job.
    title = "A write"
    # The folder that it saves, if it is just one.
    folder: str | None = None
    # Whether its failure means that something the program asked for was not saved.
    is_save = True

    def __init__(self, operation: Operation, future: _threads.Future[T]) -> None:
        self.operation = operation
        self.future = future
        # Whether the caller has returned, and left the job to end by itself.
        self.is_unattended = False
        # Set once the caller's thread has done its part, or has given up.
        self.fed = _threads.Event()
        # Held by the thread that is taking the job to its end.
        self._finishing = threading.RLock()

    def prepare(self) -> None:
        """Checks the arguments, and does all else that must come before `work`."""

    def feed(self, *, background: bool, is_working: bool) -> None:
        """Hands the arrays to `work`, which is running meanwhile only if `is_working`."""

    @abc.abstractmethod
    def work(self) -> T:
        """Writes and commits."""

    def discard(self) -> None:
        """After a failure at any step, lets go of the arrays and undoes what was written."""

    def explain(self, error: BaseException) -> BaseException:
        """The error that the user gets for `error`."""
        return error

    def run(self, *, background: bool, beside: "Sequence[Job[Any]]" = ()) -> _threads.Future[T]:
        """Returns once the job has ended, or in the `background` once the arrays are fed.

        The jobs `beside` it take each step with it. An error in this thread aborts them all.
        """
        # The caller may have to wait for memory that an earlier save holds.
        with _engine.Urgency():
            return self._run_with([self, *beside], background=background)

    def _run_with(self, jobs: "list[Job[Any]]", *, background: bool) -> _threads.Future[T]:
        try:
            for job in jobs:
                job.prepare()
            have_threads = [_threads.try_start(job._finish, "shardkeep") for job in jobs]
            is_working = all(have_threads)
            for job in jobs:
                job.feed(background=background, is_working=is_working)
            for job in jobs:
                job._note_fed(background=background)
            for job, has_thread in zip(jobs, have_threads, strict=True):
                if not has_thread:
                    job._finish()
                # Unless all jobs were working, the arrays were only lent to them, and not copied.
                if not background or not is_working or _threads.is_exiting():
                    job.future.wait()
        except BaseException as error:
            # If a second Ctrl-C interrupts one abort, the others still run.
            with contextlib.ExitStack() as aborts:
                for job in jobs:
                    aborts.callback(job.abort, error)
            raise
        return self.future

    def run_here(self, *, background: bool) -> None:
        """Does the `work` of a job that already has its arrays, in this thread."""
        self._note_fed(background=background)
        self._finish()

    def _note_fed(self, *, background: bool) -> None:
        if background:
            self.operation.monitor.send_to_background()
        self.is_unattended = background
        self.fed.set()

    def abort(self, error: BaseException) -> None:
        """Fails the job, unless it is too late for that, and returns once it has ended."""
        try:
            self.operation.fail(error)
        finally:
            self.run_here(background=False)

    def _finish(self) -> None:
        with self._finishing:
            if self.future.done():
                return
            try:
                result = self._work_and_leave()
            except BaseException as error:
                # Whatever went wrong after the first failure is only its consequence.
                first = self.operation.failure
                self._report(self.explain(error if first is None else first))
            else:
                if self.folder is not None:
                    _unseen.note_success(self.folder)
                self.future.set_result(result)

    def _work_and_leave(self) -> T:
        try:
            self.operation.check()
            return self.work()
        except BaseException as error:
            self.operation.fail(error)
            self.discard()
            self.operation.say_stopped()
            raise
        finally:
            self.operation.leave()

    def _report(self, error: BaseException) -> None:
        self.fed.wait()
        if self.is_unattended:
            log.error("%s failed. %s: %s", self.title, type(error).__name__, error)
            if self.is_save:
                _unseen.note_failure(error, self.folder)
        self.future.set_exception(error)
