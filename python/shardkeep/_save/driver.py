"""Takes a save through its steps, whatever its destination."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any

from shardkeep import _arguments, _engine, _threads
from shardkeep._display import activity, progress_bar
from shardkeep._distributed.group import ProcessGroup
from shardkeep._save import pending, stall
from shardkeep._save.destination import Destination
from shardkeep._save.job import Job
from shardkeep._save.snapshot import Snapshot
from shardkeep._save.staging import UNLIMITED


@dataclasses.dataclass(frozen=True)
class SaveReport:
    """What a save did.

    Attributes:
        nbytes: Bytes in the arrays, of all processes.
        stored_bytes: Bytes in the checkpoint's files.
        written_bytes: Bytes that this process wrote.
        seconds: By phase. "snapshot" is how long `save_async` blocks, without the wait for JAX to
            compute the arrays. It overlaps with "write". "begin", "write" and "commit" follow one
            another, and "total" spans all.
        is_local: Whether the step went only to a `Checkpointer`'s `local` folders. Then "copy"
            comes between "write" and "commit", and no size counts the copies on other hosts.
    """

    nbytes: int
    stored_bytes: int
    written_bytes: int
    seconds: Mapping[str, float]
    is_local: bool = False


class SaveJob(Job[SaveReport]):
    """The save of a snapshot to one destination. It begins once earlier saves to that have ended.

    Jobs that share a snapshot must be run together. Each has an operation and a thread of its own,
    so they succeed or fail apart.
    """

    def __init__(self, destination: Destination, snapshot: Snapshot) -> None:
        self._began = time.perf_counter()
        self._stopwatch = stall.Stopwatch()
        self._destination = destination
        self._snapshot = snapshot
        self._is_planned = False
        self._snapshot_seconds = 0.0
        self.is_save = not destination.is_part
        if destination.name is not None:
            self.title = f"The save of {destination.name}"
        group = ProcessGroup.of(destination.options.processes)
        # The argument may be an iterator, which can be read only once.
        destination.options = dataclasses.replace(destination.options, processes=None)
        super().__init__(destination.join(group), _threads.Future())
        destination.operation = self.operation
        destination.fed = self.fed

    def run(
        self, *, background: bool, beside: Sequence[Job[Any]] = ()
    ) -> _threads.Future[SaveReport]:
        try:
            return super().run(background=background, beside=beside)
        except Exception as error:
            # If the caller's thread takes part in rounds, another process's failure can cancel its
            # wait, or remove a folder under it. The caller then gets that failure instead. But an
            # error from `plan` is about this process's own tree, and is raised as it is.
            first = self.operation.failure
            may_be_consequence = self._destination.begins_early and self._is_planned
            cause = self.explain(first if may_be_consequence and first is not None else error)
            if cause is error:
                raise
            raise cause.with_traceback(error.__traceback__) from None

    def prepare(self) -> None:
        destination = self._destination
        options = destination.options
        self.operation.timeout = _arguments.seconds(options.timeout)
        destination.location = _arguments.location(destination.path, options.storage_options)
        self.folder = str(destination.location)
        if destination.name is None:
            self.title = f"The save to {_engine.printable(self.folder)}"
        destination.options = options.checked()
        destination.plan(self._snapshot)
        self._is_planned = True
        self._snapshot.on_failure(self.operation.fail)
        self._earlier = pending.saves_to(*destination.folders_needed())
        for folder in destination.folders_written():
            pending.register(folder, self.future, self.fed)
        if destination.begins_early:
            self._wait_for_earlier_saves()
            self._begin()

    def feed(self, *, background: bool, is_working: bool) -> None:
        # With no thread to write them, waiting for copies to be written would never end.
        options = self._destination.options
        staging = options.half_limit if is_working else UNLIMITED
        background = background and is_working
        on_device = background and options.snapshot == "device"
        self._snapshot.take(staging=staging, background=background, on_device=on_device)
        self._destination.after_snapshot()
        self._snapshot_seconds = self._stopwatch.stall()

    def work(self) -> SaveReport:
        destination = self._destination
        operation = self.operation
        self._wait_for_earlier_saves()
        with progress_bar.show(destination.options.progress, "Saving", operation.monitor):
            if not destination.begins_early:
                self._begin()
            destination.phases.enter("write")
            operation.phase = "write"
            message, written = destination.write()
            destination.phases.enter("commit")
            sizes = operation.gather("commit", message, destination.commit)
            destination.phases.enter(None)
            total = time.perf_counter() - self._began
        self.fed.wait()
        destination.after_commit()

        if operation.is_primary:
            written += sizes.root_bytes
        seconds = {"snapshot": self._snapshot_seconds, **destination.phases.seconds, "total": total}
        report = SaveReport(
            sizes.nbytes, sizes.stored_bytes, written, seconds, destination.is_local
        )
        if self.is_save:
            blocked = self._snapshot_seconds if self.is_unattended else self._stopwatch.stall()
            self.announce(report, stall=blocked + destination.options.waited)
        return report

    def announce(self, report: SaveReport, stall: float) -> None:
        """Logs a save that has committed."""
        place = _engine.printable(self._destination.location)
        activity.record("save", place, report.nbytes, seconds=report.seconds["total"], stall=stall)

    def abort(self, error: BaseException) -> None:
        super().abort(error)
        self._snapshot.release()

    def discard(self) -> None:
        if self._is_planned:
            self._destination.abort()

    def explain(self, error: BaseException) -> BaseException:
        return self._destination.explain(error)

    def _wait_for_earlier_saves(self) -> None:
        for earlier in self._earlier:
            self.operation.wait_for(earlier)

    def _begin(self) -> None:
        self._destination.phases.enter("begin")
        self._destination.begin()
