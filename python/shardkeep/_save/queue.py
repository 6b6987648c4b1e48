"""Owns the one save that may be under way, and then its error."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shardkeep import _threads, _unseen
from shardkeep._distributed.operation import Operation
from shardkeep._errors import PeerError
from shardkeep._save.job import Job


class _Save(NamedTuple):
    operation: Operation
    future: _threads.Future[Any]


class SaveQueue:
    """Holds a save from `start` until `settle` has raised its error, or has found none.

    Wherever Ctrl-C interrupts a method, the save is either still held, or has ended.
    """

    def __init__(self) -> None:
        self._save: _Save | None = None

    def __bool__(self) -> bool:
        return self._save is not None

    def start(
        self, job: Job[Any], *, background: bool = True, on_start: Callable[[], None] = lambda: None
    ) -> None:
        """Runs `job`. `QueuedSave` describes `on_start`."""
        start_together([QueuedSave(self, job, on_start=on_start)], background=background)

    def holds(self, future: _threads.Future[Any]) -> bool:
        return (save := self._save) is not None and save.future is future

    @property
    def is_running(self) -> bool:
        return (save := self._save) is not None and not save.future.done()

    @property
    def failure(self) -> BaseException | None:
        """The error that `settle` would raise, if it is known already."""
        save = self._save
        return save.future.error() if save is not None and save.future.done() else None

    def outcome(self) -> BaseException | None:
        """Waits for the save, and returns the error that `settle` would raise."""
        return None if (save := self._save) is None else save.future.error()

    def settle(self) -> None:
        """Waits for the save, lets go of it, and raises its error."""
        if (error := self.dismiss()) is not None:
            raise error

    def dismiss(self) -> BaseException | None:
        """As `settle`, but returns the error, for an owner that reports it in another way."""
        if (save := self._save) is None:
            return None
        error = save.future.exception()
        # Another thread may have waited too, and started the next save since.
        if self._save is save:
            self._save = None
        return error

    def abandon(self, cause: BaseException) -> None:
        """Stops the save, unless it is too late for that, and does not wait for it."""
        if (save := self._save) is None:
            return

        def excuse(_: object) -> None:
            # The program knows of `cause`, and of the other process that it is about.
            if (error := save.future.error()) is cause or isinstance(error, PeerError):
                _unseen.note_seen(error)

        save.operation.fail(cause)
        save.future.add_done_callback(excuse)


class QueuedSave(NamedTuple):
    """A job that has not been run, and the queue that is to hold it, which must be empty."""

    queue: SaveQueue
    job: Job[Any]
    # This is done once the job and whatever follows it have ended. By default it is the job's own.
    future: _threads.Future[Any] | None = None
    # The owner's bookkeeping. It runs if and only if the queue holds the save afterwards, and it
    # runs again if it is interrupted.
    on_start: Callable[[], None] = lambda: None

    def give_up(self, error: BaseException) -> None:
        """After an error in the caller's thread: aborts the job, or else has the queue hold it."""
        job = self.job
        if not job.is_unattended:
            job.abort(error)
        # It may have been too late to abort.
        if job.is_unattended or job.future.error() is None:
            self._hold()

    def _hold(self) -> None:
        future = self.job.future if self.future is None else self.future
        self.queue._save = _Save(self.job.operation, future)
        self.on_start()


def start_together(saves: Sequence[QueuedSave], *, background: bool = True) -> None:
    """Runs jobs that may share a snapshot. In the `background`, returns once that is taken."""
    try:
        first, *others = [save.job for save in saves]
        first.run(background=background, beside=others)
        for save in saves:
            if not background:
                save.job.future.result()
            save._hold()
    except BaseException as error:
        for save in saves:
            save.give_up(error)
        raise
