"""A step manager that also keeps the newest step on the hosts' own storage."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from shardkeep import _arguments, _threads
from shardkeep._arguments import Location
from shardkeep._distributed.operation import Operation
from shardkeep._errors import CorruptError, MismatchError, NotFoundError, PeerError, is_absent, warn
from shardkeep._load import api as load_api
from shardkeep._load.opening import Opened
from shardkeep._save import api as save_api
from shardkeep._save.api import SaveJob, SaveReport
from shardkeep._save.job import Job
from shardkeep._save.queue import SaveQueue
from shardkeep._training import resume
from shardkeep._training.callbacks import OnSave
from shardkeep._training.local import save as local_save
from shardkeep._training.local.hosts import Hosts
from shardkeep._training.local.repair import RepairJob
from shardkeep._training.local.resume import AllCopies
from shardkeep._training.local.survey import SpreadStep
from shardkeep._training.manager import StepManager
from shardkeep._training.policies import Policy
from shardkeep._training.steps.folder import FolderPlace
from shardkeep._training.steps.place import Deletion


class LocalStepManager(StepManager):
    """Beside the pending save to `directory`, it may have one local save or one repair under way.

    Neither waits for the other. `settle_local` waits for the local one.
    """

    place: FolderPlace

    def __init__(
        self,
        place: FolderPlace,
        options: save_api.Options,
        *,
        folder: Location,
        every: int,
        replicas: int,
        keep: Sequence[Policy] | None,
        incremental: bool,
        on_save: OnSave | None,
    ) -> None:
        super().__init__(place, options, keep=keep, incremental=incremental, on_save=on_save)
        self._hosts, self._every = Hosts(folder, place.location, replicas), every
        self._pending_local = SaveQueue()
        self._pending_title = ""
        # As `current`, for local steps.
        self._current_local: int | None = None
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
        *,
        save_durably: Callable[[SaveJob], None] | None = None,
        is_urgent: bool = False,
    ) -> _threads.Future[SaveReport]:
        """Starts a local save, and then calls `save_durably` with it, to be that save's twin.

        One snapshot feeds both, unless this one `is_urgent` or `directory` is still busy. Then the
        local save takes a snapshot of its own, which nothing about `directory` can hold up.
        """
        began, has_called = time.perf_counter(), False

        def call(job: SaveJob) -> None:
            nonlocal has_called
            if save_durably is not None and not has_called:
                has_called = True
                save_durably(job)

        try:
            self._settle_before_local_save()
            options = dataclasses.replace(
                self._options,
                metrics=metrics,
                metadata=self._options.metadata if metadata is None else metadata,
                waited=time.perf_counter() - began,
            )
            is_fed = save_durably is not None and self.is_ready_to_save and not is_urgent
            job = local_save.LocalSaveJob(
                self._hosts, step, tree, options, call if is_fed else None
            )
            future = job.future if save_durably else self._callbacks.after(step, job.future)
            self._start(job, future)
            self._current_local = step
        except BaseException as error:
            if save_durably is not None and not has_called:
                self.decline(error)
            raise
        call(job)
        if _threads.is_exiting():
            future.wait()
        return future

    def settle_local(self) -> None:
        """Waits for the local save. A failure of the storage or the network is only a warning."""
        if not self._may_wait:
            return
        error = self._pending_local.outcome()
        if not isinstance(error, OSError | CorruptError | PeerError) or is_absent(error):
            self._pending_local.settle()
            return
        self._pending_local.dismiss()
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
                self._hosts.run_file.wait()

    def restore(self, like: Any, options: load_api.Options) -> resume.Restored | None:
        if not self._may_wait:
            return super().restore(like, options)
        self.wait()
        options = dataclasses.replace(options, processes=self._processes)
        place, hosts = self._place_for(options), self._hosts
        assert isinstance(place, FolderPlace)
        hosts.run_file.abandoned_from = self._current_local = None
        with self._serving():
            with self._surveying(options.timeout) as operation:
                copies = AllCopies(hosts, place, is_primary=operation.is_primary)
                copies.survey = hosts.survey(operation, create=not self._is_closed)
            restored = self._resume(copies, like, options)
            self._go_on_from(restored, copies)
        return restored

    def load(self, step: int | None, like: Any, options: load_api.Options) -> Any:
        self.settle_local()
        self.settle()
        options = dataclasses.replace(options, processes=self._processes)
        with self._serving():
            if self._may_wait and load_api.callers(like, options).size == self.group.size:
                with self._surveying(options.timeout) as operation:
                    self._hosts.catch_up(operation, create=False)
            if (local := self._only_on_hosts(step, options)) is not None:
                opened = self._hosts.open(local, self.place.location)
                return load_api.run(Opened(opened.source()), like, options)
        return super().load(step, like, options)

    def steps(self) -> list[int]:
        durable, local = super().steps(), self._hosts.newest_number()
        return durable if local is None else sorted({*durable, local})

    def latest_step(self) -> int | None:
        self.settle_local()
        numbers = super().latest_step(), self._hosts.newest_number()
        return max((number for number in numbers if number is not None), default=None)

    def metrics(self, step: int) -> dict[str, Any]:
        self.settle_local()
        self.settle()
        if step == self._hosts.newest_number() and not self._is_in_directory(step):
            return self._hosts.newest_metrics()
        return super().metrics(step)

    def delete(self, step: int) -> None:
        with self._removing():
            super().delete(step)

    def rollback(self, step: int) -> None:
        with self._removing():
            super().rollback(step)
        self._current_local = step
        if not self._is_in_directory(step):
            self.current = None

    def _begin_deletion(self, step: int) -> Sequence[Deletion]:
        is_local = self._hosts.newest_number() == step
        is_only_local = is_local and not self._is_in_directory(step)
        deletions = [] if is_only_local else [self.place.plan_deletion(step)]
        self.place.disown_local_steps(step, step, leaves_none=is_local)
        return deletions

    def _begin_rollback(self, step: int) -> Sequence[Deletion]:
        local, durable = self._hosts.newest_number(), [s.number for s in self._listed(self.place)]
        deletions: Sequence[Deletion]
        if local == step and step not in durable:
            deletions = [self.place.plan_deletion(later) for later in durable if later > step]
        else:
            deletions = self.place.plan_rollback(step, self._passed_over)
        self.place.disown_local_steps(step + 1, None, leaves_none=local is None or local > step)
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
                hosts.catch_up(operation, create=False)
            hosts.run_file.forget()
            try:
                yield
            finally:
                hosts.is_known, self._current_local = False, None
            with self._surveying(self._options.timeout) as operation:
                survey = hosts.survey(operation, create=False)
                # A step that is not whole here may be whole with hosts outside this job.
                hosts.prune(sparing=[step.name for step in survey.steps])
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
        hosts, first_later = self._hosts, 0 if restored is None else restored.step + 1
        usable = (s for s in copies.survey.steps if s.is_whole and s.number < first_later)
        hosts.newest = next(usable, None)
        if restored is not None:
            self._current_local = restored.step
        if (loss := copies.loss(restored)) is not None:
            # A host that comes back later must not take the run back to where it was.
            hosts.run_file.abandoned_from = first_later
        if restored is not None and restored.copy.local_name is not None:
            step = copies.step_of(restored.copy)
            if step.is_whole:
                hosts.newest = step
                self._repair(step, copies.damage_found(step))
        if loss is not None:
            warn(loss)

    def _repair(self, step: SpreadStep, damaged: list[tuple[int, int]]) -> None:
        if not self._is_closed:
            timeout = _arguments.seconds(self._options.timeout)
            job = RepairJob(self._hosts, step, damaged, self.group, timeout)
            self._start(job, job.future)

    def _start(self, job: Job[Any], future: _threads.Future[Any]) -> None:
        def note_title() -> None:
            self._pending_title = job.title

        self._pending_local.start(job, future=future, on_start=note_title)

    def _settle_before_local_save(self) -> None:
        try:
            self.settle_local()
        except BaseException as error:
            Operation(local_save.KIND, self.group).leave(error)
            raise

    def _only_on_hosts(self, step: int | None, options: load_api.Options) -> SpreadStep | None:
        """The local step, if it is `step` or for None the latest, and `directory` lacks it."""
        hosts = self._hosts
        local = hosts.newest if hosts.is_known and hosts.is_serving else None
        number = hosts.newest_number() if local is None else local.number
        if number is None or step not in (None, number):
            return None
        durable = [saved.number for saved in self._listed(self._place_for(options))]
        if number in durable or (step is None and number < max(durable, default=-1)):
            return None
        if local is None:
            raise NotFoundError(
                f"step {number} is only on the hosts, which this load cannot reach. Make it between"
                " `restore_or` and `close`, or load a step that `directory` has."
            )
        return local

    def _is_in_directory(self, step: int) -> bool:
        return any(saved.number == step for saved in self._listed(self.place))
