"""What all parts of one `Checkpointer` know of its run, and of who is calling."""

import os
from collections.abc import Collection

from shardkeep import _arguments
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep._save.native import Options
from shardkeep._save.queue import SaveQueue
from shardkeep._training.callbacks import Callbacks, OnSave
from shardkeep._training.failures import Failures
from shardkeep._training.steps.place import Place, SavedStep


class OpenRun:
    """A run as this process has opened it. `options` are those of its saves."""

    def __init__(self, place: Place, options: Options, on_save: OnSave | None) -> None:
        self.place = place
        self.options = options
        # Other libraries' steps that a resume found damaged. They count as not being there.
        self.passed_over: set[int] = set()
        # The save to `place` that may be under way.
        self.pending = SaveQueue()
        self.failures = Failures(self.pending)
        self.callbacks = Callbacks(on_save, self.failures)
        self._pid = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy. That can list and load, but cannot save."""
        return os.getpid() != self._pid

    @property
    def may_wait(self) -> bool:
        """Whether the caller may wait for saves, which a forked child and `on_save` must not."""
        return not self.is_inherited and not self.callbacks.is_running_here

    @property
    def processes(self) -> Collection[int] | None:
        # A forked child is no part of its parent's job.
        return None if self.is_inherited else self.options.processes

    @property
    def group(self) -> ProcessGroup:
        """The processes that share this run. The job may begin after the run is opened."""
        return ProcessGroup.of(self.processes)

    def operation(self, kind: str, timeout: float | None) -> Operation:
        seconds = _arguments.seconds(timeout)
        return Operation(kind, self.group, subject=self.place.name, timeout=seconds)

    def steps(self, place: Place | None = None) -> list[SavedStep]:
        """Lists the steps that count, ascending. `place` may reach them with other options."""
        return [s for s in (place or self.place).steps() if s.number not in self.passed_over]

    def numbers(self, place: Place | None = None) -> list[int]:
        return [step.number for step in self.steps(place)]
