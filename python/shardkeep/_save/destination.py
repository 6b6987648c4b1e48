"""What a place must supply so that `SaveJob` can save there."""

import abc
import dataclasses
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Self

from shardkeep import _arguments, _threads
from shardkeep._arguments import Location, Path
from shardkeep._distributed.group import ProcessGroup, checked_ranks
from shardkeep._distributed.operation import Operation
from shardkeep._errors import is_absent
from shardkeep._records import ProcessReport, Sizes
from shardkeep._save.snapshot import Snapshot

# How long the primary of a failed save waits for the others to stop writing.
_SECONDS_TO_LEAVE = 5.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class CommonOptions(_arguments.Keywords):
    """The options of a save to any destination. Those without a comment are as for `save`."""

    memory_limit: int | None = None
    timeout: float | None = 600
    processes: Collection[int] | None = None
    storage_options: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)
    progress: bool = False
    # As for `save_async`.
    snapshot: str = "host"
    # Seconds for which the caller was held up before this save could begin.
    waited: float = 0.0

    def checked(self) -> Self:
        _arguments.seconds(self.timeout)
        _arguments.choice("snapshot", self.snapshot, "host", "device")
        limit = _arguments.byte_limit(self.memory_limit)
        processes = checked_ranks(self.processes)
        return dataclasses.replace(self, memory_limit=limit, processes=processes)

    @property
    def half_limit(self) -> int | None:
        """Copies of arrays and the engine's own buffers each get half of `memory_limit`."""
        return self.memory_limit and (self.memory_limit + 1) // 2


class Phases:
    """Times the phases of a save, which follow one another."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._current: str | None = None
        self._since = 0.0

    def enter(self, phase: str | None) -> None:
        """Ends the current phase. Entering one again adds to its time."""
        now = time.perf_counter()
        if self._current is not None:
            self.seconds[self._current] = self.seconds.get(self._current, 0) + now - self._since
        self._current = phase
        self._since = now


class Destination(abc.ABC):
    """Where one save goes, and this process's part in writing it there.

    `SaveJob` calls the methods in the order in which they stand here. Once `plan` has returned, a
    failure at any step leads to `abort`.
    """

    # Whether `begin` runs in the caller's thread before the snapshot, and not in the job's thread.
    begins_early: ClassVar[bool] = False
    # Whether the save stays on the hosts' own storage.
    is_local: ClassVar[bool] = False
    # Whether another save will commit this one, and report it.
    is_part = False
    # What messages call the destination, if not its location.
    name: str | None = None

    # `SaveJob` sets these before it calls `plan`.
    operation: Operation
    location: Location
    # Is set once the caller's thread has done its part, or has given up.
    fed: _threads.Event

    def __init__(self, path: Path, options: CommonOptions) -> None:
        self.path = path
        self.options = options
        self.phases = Phases()

    def join(self, group: ProcessGroup) -> Operation:
        """The operation in which the processes make this save together."""
        return Operation("save", group, subject=f"{self.path} {self.options.timeout}")

    @abc.abstractmethod
    def plan(self, snapshot: Snapshot) -> None:
        """Checks the tree, and attaches the engine's save to `snapshot`. It touches no storage."""

    def folders_needed(self) -> Sequence[str | None]:
        """This process's earlier saves to these folders must end before this one begins."""
        return [self.location]

    def folders_written(self) -> Sequence[str]:
        """This process's later calls on these folders wait for this save."""
        return [self.location]

    @abc.abstractmethod
    def begin(self) -> None:
        """Agrees with the other processes on what to save, and claims the place."""

    def after_snapshot(self) -> None:  # noqa: B027
        """Runs in the caller's thread, while `write` may be running."""

    @abc.abstractmethod
    def write(self) -> ProcessReport:
        """Makes this process's share durable, as the snapshot brings it."""

    @abc.abstractmethod
    def commit(self, reports: list[bytes]) -> Sizes:
        """Runs only in the primary, which gets the message of each process's report."""

    def after_commit(self) -> None:  # noqa: B027
        """Runs in every process, once it has heard that the save has committed."""

    @abc.abstractmethod
    def abort(self) -> None:
        """Lets go of the arrays, and undoes what was written."""

    def explain(self, error: BaseException) -> BaseException:
        """The error that the user gets for `error`."""
        return error

    def _others_have_stopped(self) -> bool:
        """For `abort`: whether no other process can still write.

        The primary waits a little. If it stops waiting, the last process to stop cleans up.
        """
        operation = self.operation
        is_stuck = operation.failure is not None and is_absent(operation.failure)
        seconds = _SECONDS_TO_LEAVE if operation.is_primary and not is_stuck else 0
        return operation.wait_until_alone(seconds)
