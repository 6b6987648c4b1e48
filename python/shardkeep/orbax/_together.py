"""A restore that all processes make together, and that reads one save."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

from shardkeep import _arguments
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep._errors import CancelledError
from shardkeep._load import opening
from shardkeep.orbax import _paths
from shardkeep.orbax._paths import PathLike

T = TypeVar("T")


class Restore:
    """Joins the other processes on creation. None leaves before all have read.

    A process that fails raises its own error, even if another failed first. Programs catch it by
    its type, and must then take the same branch in every process.
    """

    def __init__(
        self, path: PathLike, processes: Collection[int] | None, timeout: float | None
    ) -> None:
        self._path = path
        group = ProcessGroup.of(processes)
        seconds = _arguments.seconds(timeout)
        self._operation = Operation("restore", group, subject=str(path), timeout=seconds)

    def check(self, reader: Callable[[], object]) -> None:
        """Calls `reader` in this process alone. If it fails, the restore has ended."""
        with self._leaving_on_failure():
            opening.from_one_save(_paths.location(self._path), reader)

    def run(self, reader: Callable[[], T]) -> T:
        """What `reader` returns. All processes call it again if the checkpoint was replaced."""
        with self._leaving_on_failure():
            result = opening.from_one_save(_paths.location(self._path), reader, self._operation)
        with self._operation:
            return result

    @contextlib.contextmanager
    def _leaving_on_failure(self) -> Iterator[None]:
        try:
            yield
        except CancelledError:
            # Another process has failed, and the operation raises that in its place.
            with self._operation:
                raise
        except BaseException as error:
            self._operation.leave(error)
            raise
