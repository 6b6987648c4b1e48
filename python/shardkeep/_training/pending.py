"""The one save of a run that may be under way."""

from typing import Any, NamedTuple

from shardkeep import _threads
from shardkeep._distributed.operation import Operation


class _Save(NamedTuple):
    operation: Operation
    future: _threads.Future[Any]


class PendingSave:
    """Holds a save from its start until its outcome has been taken."""

    def __init__(self) -> None:
        self._save: _Save | None = None

    def __bool__(self) -> bool:
        return self._save is not None

    def begin(self, operation: Operation, future: _threads.Future[Any]) -> None:
        """`future` is done once the save has ended, along with whatever must follow it."""
        self._save = _Save(operation, future)

    @property
    def is_running(self) -> bool:
        return (save := self._save) is not None and not save.future.done()

    @property
    def failure(self) -> BaseException | None:
        """The error that `take_outcome` would return, if it is known already."""
        save = self._save
        return save.future.exception() if save is not None and save.future.done() else None

    def abandon(self, error: BaseException) -> None:
        """Stops the save, unless it is too late for that, and does not wait for it."""
        if (save := self._save) is not None:
            save.operation.fail(error)

    def take_outcome(self) -> BaseException | None:
        """Waits for the save, and returns its error. If the wait is interrupted, the save stays."""
        if (save := self._save) is None:
            return None
        error = save.future.exception()
        # Another thread may have waited too, and begun the next save since.
        if self._save is save:
            self._save = None
        return error
