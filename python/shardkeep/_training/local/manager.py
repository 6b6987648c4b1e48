"""A step manager that also keeps the newest step on the hosts' own storage."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardkeep import _arguments, _engine, _threads, _unseen
from shardkeep._arguments import Location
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
from shardkeep._save.driver import SaveJob, SaveReport
from shardkeep._save.native import Options
from shardkeep._save.queue import QueuedSave, SaveQueue, start_together
from shardkeep._save.snapshot import Snapshot
from shardkeep._training import resume
from shardkeep._training.callbacks import OnSave
from shardkeep._training.local import save as local_save
from shardkeep._training.local.hosts import ATTEMPTS, Hosts
from shardkeep._training.local.repair import RepairJob
from shardkeep._training.local.resume import AllCopies
from shardkeep._training.local.survey import SpreadStep
from shardkeep._training.manager import StepManager
from shardkeep._training.policies import Policy
from shardkeep._training.steps.folder import FolderPlace
from shardkeep._training.steps.place import Deletion

_TOO_FAST = "another job replaces the local step faster than it can be loaded"


class LocalStepManager(StepManager):
    """Beside the pending save to `directory`, it may have one local save or one repair under way.

    Neither waits for the other. `settle_local` waits for the local one.
    """

    place: FolderPlace

    def __init__(
        self,
        place: FolderPlace,
        options: Options,
        *,
        folder: Location,
        every: int,
        replicas: int,
        keep: Sequence[Policy] | None,
        incremental: bool,
        on_save: OnSave | None,
    ) -> None:
        super().__init__(place, options, keep=keep, incremental=incremental, on_save=on_save)
        self._hosts, self._every = Hosts(folder, place, replicas), every
        self._health.local = self._hosts
        self._pending_local = SaveQueue()
        self._pending_title = ""
        # As `current`, for local steps.
        self._current_local: int | None = None
        # The step and the error of the last local save, if that has failed.
        self._local_failure: tuple[int, BaseException] | None = None
        # The step of the pending local job, unless that is a repair.
        self._saving_locally: int | None = None
        self._is_closed = False

    def is_due_locally(self, step: int) -> bool:
        return step % self._every == 0 and step != self._current_local

    def needs_local_copy(self, step: int) -> bool:
        """Whether a save of this step to `directory` goes to the hosts too."""
        return step % self._every == 0 or step == self._current_local

    def save_locally(
        self,
        step: int,
        tree: Any,
        metrics: Mapping[str, Any] | None,
        metadata: Mapping[Any, Any] | None,
    ) -> _threads.Future[SaveReport]:
        """Starts to save a step that goes only to the hosts."""
        save = self.local_save(step, Snapshot(tree), metrics, metadata)
        future = self._callbacks.after(step, save.job.future)
        start_together([save._replace(future=future)])
        if _threads.is_exiting():
            future.wait()
        return future

    def local_save(
        self,
        step: int,
        snapshot: Snapshot,
        metrics: Mapping[str, Any] | None,
        metadata: Mapping[Any, Any] | None,
    ) -> QueuedSave:
        """A save to the hosts, which the caller must start or give up."""
        began = time.perf_counter()
        self._prepare_local_save(step)
        options = dataclasses.replace(
            self._options,
            metrics=metrics,
            metadata=self._options.metadata if metadata is None else metadata,
            waited=time.perf_counter() - began,
        )
        destination = local_save.HostsDestination(self._hosts, step, options, self._health)
        job = SaveJob(destination, snapshot)
        note_start = functools.partial(self._note_local_start, job.title, step)
        return QueuedSave(self._pending_local, job, on_start=note_start)

    def settle_save(self) -> None:
        super().settle_save()
        failure = self._local_failure
        durable = None if self._pending else self.current
        if failure is not None and durable is not None and durable >= failure[0]:
            self._forgive_local_failure()

    def settle_local(self) -> None:
        """Waits for the local save. A failure of the storage or the network is only a warning."""
        if not self._may_wait:
            return
        error = self._pending_local.outcome()
        step = self._saving_locally if self._pending_local else None
        if step is not None:
            self._forgive_local_failure()
        if error is None or not _is_outage(error):
            self._pending_local.settle()
            return
        self._pending_local.dismiss()
        if step is not None:
            self._local_failure = step, error
            _unseen.note_swallowed(error)
        warn(f"{self._pending_title} failed, and training goes on without it. {error}")

    def wait(self) -> None:
        try:
            self.settle_local()
        finally:
            super().wait()

    def abandon(self, error: BaseException) -> None:
        super().abandon(error)
        if not self.is_inherited:
            self._pending_local.abandon(error)

    def close(self) -> None:
        try:
            self.wait()
        finally:
            if self._may_wait and not self._pending_local:
                self._is_closed = True
                self._hosts.leave()
                self._hosts.record.flush()
        if self._may_wait and (failure := self._local_failure) is not None:
            self._forgive_local_failure()
            step, error = failure
            error.add_note(f"Step {step}, the last of this job, has not been saved anywhere.")
            raise error

    def restore(self, like: Any, options: load_api.Options) -> resume.Restored | None:
        if not self._may_wait:
            return super().restore(like, options)
        self.wait()
        options = dataclasses.replace(options, processes=self._processes)
        place, hosts = self._place_for(options), self._hosts
        assert isinstance(place, FolderPlace)
        hosts.record.forget_resume()
        self._current_local = None
        attempts = iter(range(ATTEMPTS))

        def look_again(operation: Operation) -> None:
            if next(attempts, None) is None:
                raise NotFoundError(_TOO_FAST)
            hosts.survey(operation)

        with self._serving():
            with self._surveying(options.timeout) as operation:
                copies = AllCopies(hosts, place, is_primary=operation.is_primary)
                hosts.survey(operation)
            restored = self._resume(copies, like, options, look_again)
            self._go_on_from(restored, copies)
        return restored

    def load(self, step: int | None, like: Any, options: load_api.Options) -> Any:
        self.settle_local()
        self.settle()
        options = dataclasses.replace(options, processes=self._processes)
        hosts = self._hosts
        with self._serving():
            if self._may_wait and load_api.callers(like, options).size == self.group.size:
                with self._surveying(options.timeout) as operation:
                    if (loaded := self._load_together(operation, step, like, options)) is not None:
                        return loaded[0]
            elif (local := self._only_on_hosts(step, options)) is not None:
                with hosts.reading(local, self.place.location) as path:
                    return load_api.run(path, like, options)
        return super().load(step, like, options)

    def _load_together(
        self, operation: Operation, step: int | None, like: Any, options: load_api.Options
    ) -> tuple[Any] | None:
        """The tree, if it is only on the hosts. It starts again if another job replaces it."""
        hosts = self._hosts
        lost = None
        for _ in range(ATTEMPTS):
            # A job that only reads does not hear of another job's saves.
            if hosts.newest is None or not hosts.is_serving or hosts.is_gone(hosts.newest):
                hosts.is_known = False
            hosts.catch_up(operation)
            if (local := self._only_on_hosts(step, options)) is None:
                return None
            try:
                reading = hosts.reading(local, self.place.location)
                return (resume.load_copy(operation.group, reading, like, options),)
            except (CorruptError, NotFoundError, PeerError) as error:
                _, is_gone = resume.agree_on_cause(operation, error)
                if not is_gone or local.name == lost:
                    raise
                lost = local.name
                hosts.is_known = False
        raise NotFoundError(_TOO_FAST)

    def steps(self) -> list[int]:
        return sorted({*super().steps(), *self._hosts.numbers()})

    def latest_step(self) -> int | None:
        self.settle_local()
        numbers = super().latest_step(), *self._hosts.numbers()
        return max((number for number in numbers if number is not None), default=None)

    def latest_finite_step(self) -> int | None:
        self.settle_local()
        return super().latest_finite_step()

    def metrics(self, step: int) -> dict[str, Any]:
        self.settle_local()
        self.settle()
        if step in self._hosts.numbers() and not self._is_in_directory(step):
            return self._hosts.metrics(step)
        return super().metrics(step)

    def delete(self, step: int) -> None:
        with self._removing():
            super().delete(step)

    def rollback(self, step: int) -> None:
        with self._removing():
            super().rollback(step)
        self._current_local = step
        self._forgive_local_failure()
        if not self._is_in_directory(step):
            self.current = None

    def _begin_deletion(self, step: int) -> Sequence[Deletion]:
        local = self._hosts.numbers()
        is_only_local = step in local and not self._is_in_directory(step)
        deletions = [] if is_only_local else [self.place.plan_deletion(step)]
        # A later step may be on hosts that are away, and its loss must not be forgotten.
        is_last = local == [step] and (self._hosts.found.noted or 0) <= step
        self.place.disown_local_steps(step, step, leaves_none=is_last)
        return deletions

    def _begin_rollback(self, step: int) -> Sequence[Deletion]:
        found = self._hosts.found
        local = self._hosts.numbers()
        durable = [saved.number for saved in self._listed(self.place)]
        # Without a run file, the user's word is what makes a local step count again.
        claimed = None
        if not found.has_run_file and step not in durable:
            claimed = next((s.name for s in found.strays if s.number == step and s.is_whole), None)
            local = [] if claimed is None else [step]
        deletions: Sequence[Deletion]
        if step in local and step not in durable:
            deletions = [self.place.plan_deletion(later) for later in durable if later > step]
        else:
            deletions = self.place.plan_rollback(step, self._passed_over)
        if not found.has_run_file:
            _engine.RunFile.renew(self.place.location, claimed)
        leaves_none = all(number > step for number in local)
        self.place.disown_local_steps(step + 1, None, leaves_none=leaves_none)
        return deletions

    @contextlib.contextmanager
    def _removing(self) -> Iterator[None]:
        """Around a deletion, which disowns local steps. Their files go afterwards."""
        if not self._may_wait:
            raise MismatchError(
                "with `local`, only the training loop's own thread can delete steps"
            )
        hosts = self._hosts
        with self._serving():
            with self._surveying(self._options.timeout) as operation:
                self.settle_local()
                hosts.survey(operation)
            try:
                yield
            finally:
                hosts.is_known = False
                self._current_local = None
            with self._surveying(self._options.timeout) as operation:
                hosts.survey(operation)
                # A step that is not whole here may be whole with hosts outside this job.
                if runs := hosts.roster.runs:
                    hosts.prune(runs[0], sparing=[step.name for step in hosts.found.steps])
                operation.barrier("end")

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        """After `close`, a call that needs the server stops it again."""
        try:
            yield
        finally:
            if self._is_closed:
                self._hosts.leave()

    def _surveying(self, timeout: float | None) -> Operation:
        kind, seconds = "survey of local steps", _arguments.seconds(timeout)
        return Operation(kind, self.group, subject=self.place.name, timeout=seconds)

    def _go_on_from(self, restored: resume.Restored | None, copies: AllCopies) -> None:
        """Makes the restored step the newest that counts, and starts to repair its copies."""
        hosts = self._hosts
        if self.group.is_primary:
            hosts.record.note_resume(None if restored is None else restored.step)
        if restored is None:
            return
        self._current_local = restored.step
        hosts.go_on_below(restored.step + 1)
        if copies.loss(restored.step) is not None:
            # A host that comes back later must not take the run back to where it was.
            hosts.record.abandon(restored.step + 1)
        if (
            restored.copy.local_name is not None
            and (step := copies.step_of(restored.copy)).is_whole
        ):
            hosts.newest = step
            self._repair(hosts.damage_found(step))

    def _repair(self, damaged: list[tuple[int, int]]) -> None:
        if not self._is_closed:
            timeout = _arguments.seconds(self._options.timeout)
            job = RepairJob(self._hosts, damaged, self.group, timeout)
            note_start = functools.partial(self._note_local_start, job.title, None)
            self._pending_local.start(job, on_start=note_start)

    def _note_local_start(self, title: str, step: int | None) -> None:
        self._pending_title = title
        self._saving_locally = step
        if step is not None:
            self._current_local = step

    def _forgive_local_failure(self) -> None:
        """Keeps it from failing `close`, and the program's exit."""
        if self._local_failure is not None:
            _unseen.note_seen(self._local_failure[1])
            self._local_failure = None

    def _prepare_local_save(self, step: int) -> None:
        try:
            self.settle_local()
            self._ensure_not_below(step)
        except BaseException as error:
            Operation(local_save.KIND, self.group).leave(error)
            raise

    def _only_on_hosts(self, step: int | None, options: load_api.Options) -> SpreadStep | None:
        """The local step that is `step`, or for None the latest, if `directory` lacks it."""
        hosts = self._hosts
        if step is None and hosts.is_known and hosts.found.damage and hosts.found.strays:
            raise CorruptError(hosts.found.damage)
        numbers = hosts.numbers()
        number = max(numbers, default=None) if step is None else step
        if number is None or number not in numbers:
            return None
        durable = [saved.number for saved in self._listed(self._place_for(options))]
        if number in durable or (step is None and number < max(durable, default=-1)):
            return None
        local = next((kept for kept in hosts.kept if kept.number == number), None)
        if local is None or not hosts.is_known or not hosts.is_serving:
            raise NotFoundError(
                f"step {number} is only on the hosts, which this load cannot reach. Make it between"
                " `restore_or` and `close`, or load a step that `directory` has."
            )
        return local

    def _step_above(self, step: int) -> int | None:
        # Before a survey, processes would not agree. The save itself then looks at the hosts.
        newest = self._hosts.newest if self._hosts.is_known else None
        if newest is not None and newest.number > step:
            return newest.number
        return super()._step_above(step)

    def _go_back_to(self, step: int) -> None:
        if self._pending_local:
            self._pending_local.outcome()
        if not self._pending:
            self.current = None
        super()._go_back_to(step)
        self._hosts.is_known = False

    def _is_in_directory(self, step: int) -> bool:
        return any(saved.number == step for saved in self._listed(self.place))


def _is_outage(error: BaseException) -> bool:
    """Whether the storage or the network has failed, so that the next local save may work."""
    is_refusal = isinstance(error, AlreadyExistsError) or is_absent(error)
    return isinstance(error, OSError | CorruptError | PeerError) and not is_refusal
