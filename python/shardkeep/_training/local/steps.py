"""The hosts' part in each call of a `Checkpointer` that has `local`."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from shardkeep import _arguments, _engine
from shardkeep._arguments import Location, Path
from shardkeep._distributed.operation import Operation
from shardkeep._errors import (
    AlreadyExistsError,
    CorruptError,
    MismatchError,
    NotFoundError,
    PeerError,
    is_absent,
    warn,
)
from shardkeep._load import api as load_api
from shardkeep._save.job import Job
from shardkeep._save.queue import QueuedSave, SaveQueue, start_together
from shardkeep._training.local.hosts import Hosts
from shardkeep._training.local.repair import RepairJob
from shardkeep._training.local.resume import AllCopies
from shardkeep._training.open_run import OpenRun
from shardkeep._training.resume import Loaded, load_chosen
from shardkeep._training.steps.folder import FolderPlace
from shardkeep._training.steps.place import Deletion, Place, StepCopy

_SURVEY = "survey of local steps"


class LocalSteps:
    """Keeps the newest step on the hosts, with one local save or one repair under way at most."""

    def __init__(self, run: OpenRun, local: Path, every: int | None, replicas: int) -> None:
        if not isinstance(run.place, FolderPlace):
            raise MismatchError("`local` cannot be combined with `tiers`")
        folder = _arguments.location(local)
        if not folder.is_local:
            shown = _engine.printable(folder)
            raise MismatchError(f"local must be a folder of this host, not {shown}")
        if folder == run.place.location:
            raise MismatchError(
                "local must be another folder than `directory`, and each host's own"
            )
        self._run = run
        self._place = run.place
        self._every = 1 if every is None else _arguments.whole("local_every", every, 1)
        self.hosts = Hosts(folder, run.place, replicas)
        self.pending = SaveQueue()
        # The title of the pending job, and the step that it saves. A repair saves none.
        self._pending_title = ""
        self._pending_step: int | None = None
        # The local step that is being saved, or else was last saved or restored.
        self._current: int | None = None
        self._is_closed = False

    def is_due(self, step: int) -> bool:
        return step % self._every == 0 and step != self._current

    def needs_copy(self, step: int) -> bool:
        """Whether a save of this step to `directory` goes to the hosts too."""
        return step % self._every == 0 or step == self._current

    def has_only_copy(self, step: int) -> bool:
        """Whether the hosts have this step, and `directory` does not."""
        return step in self.hosts.numbers() and step not in self._run.numbers()

    def step_above(self, step: int) -> int | None:
        # Before a survey, processes would not agree. The save itself then looks at the hosts.
        newest = self.hosts.newest if self.hosts.is_known else None
        return newest.number if newest is not None and newest.number > step else None

    def queued(self, job: Job[Any], step: int | None) -> QueuedSave:
        """Makes a job ready to start: the save of `step`, or for None a repair."""

        def note_start() -> None:
            self._pending_title = job.title
            self._pending_step = step
            if step is not None:
                self._current = step

        return QueuedSave(self.pending, job, on_start=note_start)

    def settle(self) -> None:
        """Waits for the pending job. A failure of the storage or the network is only a warning."""
        if not self.pending or not self._run.may_wait:
            return
        error = self.pending.outcome()
        if (step := self._pending_step) is not None:
            self._run.failures.forgive_lost_step()
        if error is None or not _is_outage(error):
            self.pending.settle()
            return
        self.pending.dismiss()
        if step is not None:
            self._run.failures.keep_lost_step(step, error)
        warn(f"{self._pending_title} failed, and training goes on without it. {error}")

    def forget_survey(self) -> None:
        """Has the next local save look at the hosts again."""
        self.pending.outcome()
        self.hosts.is_known = False

    def close(self) -> None:
        """Stops this process's server, unless a job still needs it."""
        if self._run.may_wait and not self.pending:
            self._is_closed = True
            self.hosts.leave()
            self.hosts.record.flush()

    @contextlib.contextmanager
    def resuming(self, place: Place, timeout: float | None) -> Iterator[AllCopies]:
        """Around a resume, to which it offers the steps on the hosts beside those in `place`."""
        assert isinstance(place, FolderPlace)
        self.hosts.record.forget_resume()
        self._current = None
        with self._serving():
            with self._run.operation(_SURVEY, timeout) as operation:
                copies = AllCopies(self.hosts, place, is_primary=operation.is_primary)
                self.hosts.survey(operation)
            yield copies

    def go_on_from(self, restored: StepCopy | None, copies: AllCopies) -> None:
        """Makes the restored step the newest that counts, and starts to repair its copies."""
        hosts = self.hosts
        group = self._run.group
        if group.is_primary:
            hosts.record.note_resume(None if restored is None else restored.number)
        if restored is None:
            return
        self._current = restored.number
        hosts.go_on_below(restored.number + 1)
        if copies.loss(restored.number) is not None:
            # A host that comes back later must not take the run back to where it was.
            hosts.record.abandon(restored.number + 1)
        if restored.local_name is None or not (step := copies.step_of(restored)).is_whole:
            return
        hosts.newest = step
        if not self._is_closed:
            timeout = _arguments.seconds(self._run.options.timeout)
            repair = RepairJob(hosts, hosts.damage_found(step), group, timeout)
            start_together([self.queued(repair, None)])

    def load(
        self, step: int | None, place: Place, like: Any, options: load_api.Options
    ) -> Loaded | None:
        """Loads a step, or for None the latest. Returns None if the hosts have no part in that."""
        hosts = self.hosts
        callers = load_api.callers(like, options)
        may_survey = self._run.may_wait and callers.size == self._run.group.size

        def choose(lost: StepCopy | None) -> StepCopy | None:
            if may_survey:
                newest = hosts.newest
                # A job that only reads does not hear of another job's saves.
                if lost or newest is None or not hosts.is_serving or hosts.is_gone(newest):
                    hosts.is_known = False
                hosts.catch_up(operation)
            return operation.from_primary("choose", lambda: self._copy_to_load(step, place))

        # Another thread's load must not take the turn of one of the loop's surveys.
        kind = _SURVEY if may_survey else "load of a local step"
        timeout = _arguments.seconds(options.timeout)
        with (
            self._serving(),
            Operation(kind, callers, subject=self._place.name, timeout=timeout) as operation,
        ):
            reading = functools.partial(self._reading, place)
            loaded = load_chosen(operation, choose, reading, like, options)
        # This is raised outside the operation, so that no process gets a `PeerError` in its place.
        if step is None and hosts.is_known and hosts.found.damage and hosts.found.strays:
            raise CorruptError(hosts.found.damage)
        return loaded

    def _copy_to_load(self, step: int | None, place: Place) -> StepCopy | None:
        """Where to read a step that the hosts keep, or for None the latest. `place` comes first."""
        names = self.hosts.names()
        number = max(names, default=None) if step is None else step
        if number is None or number not in names:
            return None
        durable = self._run.numbers(place)
        if step is None and number <= max(durable, default=-1):
            return None
        if number in durable:
            # If retention deletes it during the load, the next choice is the hosts' copy.
            return StepCopy(number)
        return StepCopy(number, local_name=names[number], is_in_directory=False)

    @contextlib.contextmanager
    def _reading(self, place: Place, copy: StepCopy) -> Iterator[Location | _engine.Source]:
        hosts = self.hosts
        local = next((kept for kept in hosts.kept if kept.name == copy.local_name), None)
        if copy.local_name is not None and not (local and hosts.is_known and hosts.is_serving):
            raise NotFoundError(
                f"step {copy.number} is only on the hosts, which this load cannot reach. Make it"
                " between `restore_or` and `close`, or load a step that `directory` has."
            )
        with place.reading(copy) if local is None else hosts.reading(local) as path:
            yield path

    @contextlib.contextmanager
    def removing(self) -> Iterator[None]:
        """Around a deletion, which disowns local steps. Their files go afterwards."""
        run = self._run
        hosts = self.hosts
        if not run.may_wait:
            raise MismatchError(
                "with `local`, only the training loop's own thread can delete steps"
            )
        with self._serving():
            with run.operation(_SURVEY, run.options.timeout) as operation:
                self.settle()
                hosts.survey(operation)
            try:
                yield
            finally:
                hosts.is_known = False
                self._current = None
            with run.operation(_SURVEY, run.options.timeout) as operation:
                hosts.survey(operation)
                # A step that is not whole here may be whole with hosts outside this job.
                if runs := hosts.roster.runs:
                    hosts.prune(runs[0], sparing=[step.name for step in hosts.found.steps])
                operation.barrier("end")

    def begin_deletion(self, step: int) -> Sequence[Deletion]:
        """In the primary: raises, or disowns the step and returns what `directory` must lose."""
        deletions = [] if self.has_only_copy(step) else [self._place.plan_deletion(step)]
        # A later step may be on hosts that are away, and its loss must not be forgotten.
        is_last = self.hosts.numbers() == [step] and (self.hosts.found.noted or 0) <= step
        self._place.disown_local_steps(step, step, leaves_none=is_last)
        return deletions

    def begin_rollback(self, step: int) -> Sequence[Deletion]:
        """As `begin_deletion`, for all steps above this one."""
        found = self.hosts.found
        local = self.hosts.numbers()
        durable = self._run.numbers()
        # Without a run file, the user's word is what makes a local step count again.
        claimed = None
        if not found.has_run_file and step not in durable:
            claimed = next((s.name for s in found.strays if s.number == step and s.is_whole), None)
            local = [] if claimed is None else [step]
        deletions: Sequence[Deletion]
        if step in local and step not in durable:
            deletions = [self._place.plan_deletion(later) for later in durable if later > step]
        else:
            deletions = self._place.plan_rollback(step, self._run.passed_over)
        if not found.has_run_file:
            _engine.RunFile.renew(self._place.location, claimed)
        leaves_none = all(number > step for number in local)
        self._place.disown_local_steps(step + 1, None, leaves_none=leaves_none)
        return deletions

    def note_rollback(self, step: int) -> None:
        self._current = step
        self._run.failures.forgive_lost_step()

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        """After `close`, a call that needs the server stops it again."""
        try:
            yield
        finally:
            if self._is_closed:
                self.hosts.leave()


def _is_outage(error: BaseException) -> bool:
    """Whether the storage or the network has failed, so that the next local save may work."""
    is_refusal = isinstance(error, AlreadyExistsError) or is_absent(error)
    return isinstance(error, OSError | CorruptError | PeerError) and not is_refusal
