"""Starts the saves of one run, to `directory` and to the hosts, and waits for them."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardkeep import _engine, _threads
from shardkeep._arguments import Location
from shardkeep._distributed.operation import decline, declining
from shardkeep._errors import AlreadyExistsError, StorageError, UnsupportedError, is_absent, log
from shardkeep._save.driver import SaveJob, SaveReport
from shardkeep._save.native import Options
from shardkeep._save.queue import QueuedSave, start_together
from shardkeep._save.snapshot import Snapshot
from shardkeep._save.stall import Stopwatch
from shardkeep._training import policies
from shardkeep._training.destination import StepDestination
from shardkeep._training.failures import FailureState
from shardkeep._training.health import Health
from shardkeep._training.local import save as local_save
from shardkeep._training.local.steps import LocalSteps
from shardkeep._training.open_run import OpenRun
from shardkeep._training.policies import Policy
from shardkeep._training.retention import Retention
from shardkeep._training.steps import advice
from shardkeep._training.steps.place import StepCopy


class NewStep(NamedTuple):
    """The arguments of `Checkpointer.save`."""

    number: int
    tree: Any
    metrics: Mapping[str, Any] | None
    metadata: Mapping[Any, Any] | None


class StartedSave(NamedTuple):
    future: _threads.Future[SaveReport]
    # An error from the background, which the caller must raise. It could not be raised first,
    # since this save is urgent, or other processes may have had the error earlier and be saving.
    earlier_error: Exception | None


class Saver:
    """Has at most one save to `directory` under way, and `local` has at most one to the hosts.

    One thread uses it, and all processes of a job make the same saves. Each save has a thread of
    its own, and neither waits for the other. To settle a save is to wait for it, and to raise its
    error once. `Retention` has a further thread.
    """

    def __init__(
        self,
        run: OpenRun,
        local: LocalSteps | None,
        keep: Sequence[Policy] | None,
        *,
        incremental: bool,
    ) -> None:
        self._run = run
        self.local = local
        self.retention = Retention(run.place, keep, run.passed_over, run.failures)
        self.health = Health(run.place, run.passed_over, None if local is None else local.hosts)
        self._incremental = incremental
        self._unchecked_metrics = policies.ranking_metrics(keep)
        # The step in `directory` that is being saved, or else was last saved or restored. A
        # failure clears it.
        self.current: int | None = None
        # After a failure the next save is a full one, since its base may have been the cause.
        self._needs_full_save = False
        # No step of the run is above this one, as far as this job knows. None if it has not looked.
        self.highest: int | None = None

    def save(self, step: NewStep, *, is_urgent: bool) -> StartedSave:
        """Starts to save a step to `directory`, and to the hosts if it is due there or urgent.

        One snapshot feeds both saves, unless the step is urgent or `directory` is still busy. Then
        the local save goes first with a snapshot of its own, so that nothing can hold it up.
        """
        stopwatch = Stopwatch()
        snapshot = Snapshot(step.tree)
        saves: list[QueuedSave] = []
        earlier_error = None
        try:
            if self.local is not None and (is_urgent or self.local.needs_copy(step.number)):
                with declining("save", self._run.group):
                    saves.append(self._local_save(step, snapshot))
                    if is_urgent or self._is_busy():
                        start_together(saves)
                        saves.clear()
                        snapshot = Snapshot(step.tree, snapshot.id)
            earlier_error = self._settle_before_save(is_urgent=is_urgent)
            with self.retention.sparing(step.number):
                job = SaveJob(self._destination(step, stopwatch), snapshot)
                future = self._run.callbacks.after(step.number, job.future)
                note_start = functools.partial(self._note_start, step.number, future)
                start_together([*saves, QueuedSave(self._run.pending, job, future, note_start)])
        except BaseException as error:
            self._run.failures.put_back(earlier_error)
            for save in saves:
                save.give_up(error)
            raise
        if _threads.is_exiting():
            future.wait()
        self._warn_of_missing_metrics(step)
        return StartedSave(future, earlier_error)

    def save_locally(self, step: NewStep) -> _threads.Future[SaveReport]:
        """Starts to save a step that goes only to the hosts."""
        save = self._local_save(step, Snapshot(step.tree))
        future = self._run.callbacks.after(step.number, save.job.future)
        start_together([save._replace(future=future)])
        if _threads.is_exiting():
            future.wait()
        return future

    def settle_save(self) -> None:
        """Settles the save to `directory`."""
        run = self._run
        if run.pending and run.may_wait:
            if run.pending.outcome() is not None:
                self.current = None
                self._needs_full_save = True
            elif self.current is not None and not run.group.is_primary:
                self.retention.note_primarys_pass(self.current)
            run.failures.raise_save_error()
        if self.current is not None and not run.pending:
            run.failures.forgive_lost_step(up_to=self.current)

    def settle(self) -> None:
        """As `settle_save`, and then raises the oldest error that `Failures` keeps, once."""
        self.settle_save()
        if self._run.may_wait:
            self._run.failures.raise_kept_error()

    def settle_local(self) -> None:
        if self.local is not None:
            self.local.settle()

    def wait(self) -> None:
        """Settles both saves, and waits for retention."""
        try:
            self.settle_local()
        finally:
            if self._run.may_wait:
                self.retention.wait()
            self.settle()

    def close(self) -> None:
        """As `wait`, once the loop has ended."""
        try:
            self.wait()
        finally:
            if self.local is not None:
                self.local.close()
        if self._run.may_wait:
            self._run.failures.raise_lost_step()

    def abandon(self, error: BaseException) -> None:
        """Stops the pending saves, unless it is too late for that, and does not wait for them."""
        if not self._run.is_inherited:
            self._run.pending.abandon(error)
            if self.local is not None:
                self.local.pending.abandon(error)

    def note_resume(self, copy: StepCopy | None) -> None:
        """After a resume from this copy, or for None a start from scratch."""
        self.highest = -1 if copy is None else copy.number
        if copy is not None:
            self.current = copy.number if copy.is_in_directory else None
            self._needs_full_save = False

    def _is_busy(self) -> bool:
        """Whether a save to `directory` would have to wait for an earlier one, or raise."""
        return self._run.pending.is_running or self._run.failures.state is not FailureState.NONE

    def _settle_before_save(self, *, is_urgent: bool) -> Exception | None:
        """Raises the previous save's error, or returns it if the next save must start first."""
        try:
            self.settle()
        except Exception as error:
            if is_absent(error):
                # No save can succeed without the process that is dead or stuck.
                decline("save", self._run.group, error)
                raise
            if self._run.group.size == 1 and not is_urgent:
                raise
            return error
        return None

    def _local_save(self, step: NewStep, snapshot: Snapshot) -> QueuedSave:
        """A save to the hosts, which the caller must start or give up."""
        assert self.local is not None
        stopwatch = Stopwatch()
        with declining(local_save.KIND, self._run.group):
            self.local.settle()
            self._ensure_not_below(step.number)
        options = self._options_for(step, stopwatch)
        destination = local_save.HostsDestination(
            self.local.hosts, step.number, options, self.health.note_commit
        )
        return self.local.queued(SaveJob(destination, snapshot), step.number)

    def _destination(self, step: NewStep, stopwatch: Stopwatch) -> StepDestination:
        """Reserves a step in `directory`. Every rule that can refuse it is checked here."""
        run = self._run
        replaces_foreign = step.number in run.passed_over
        with declining("save", run.group):
            path = run.place.reserve(step.number)
            base = self._base()
            if not run.options.overwrite and not replaces_foreign:
                _ensure_new(step.number, path)
            self._ensure_not_below(step.number)
        options = self._options_for(step, stopwatch)
        if base is not None:
            options = dataclasses.replace(options, base=base, base_is_optional=True)
        return StepDestination(
            run.place, step.number, path, options, self.health, replaces_foreign=replaces_foreign
        )

    def _options_for(self, step: NewStep, stopwatch: Stopwatch) -> Options:
        options = self._run.options
        return dataclasses.replace(
            options,
            metrics=step.metrics,
            metadata=options.metadata if step.metadata is None else step.metadata,
            waited=stopwatch.stall(),
        )

    def _base(self) -> Location | None:
        """The earlier step whose unchanged data the next one shares."""
        if not self._incremental or self._needs_full_save:
            return None
        step = max(self._run.numbers(), default=None) if self.current is None else self.current
        return None if step is None else self._run.place.base(step)

    def _note_start(self, step: int, future: _threads.Future[SaveReport]) -> None:
        """Records that a save has started. It must be safe to run again after Ctrl-C."""
        self.current = step
        self._needs_full_save = False
        self._run.passed_over.discard(step)
        if self._run.group.is_primary:
            self.retention.follow(step, future)

    def _warn_of_missing_metrics(self, step: NewStep) -> None:
        """Warns only at the job's first save, where a missing metric may be a misspelt name."""
        for metric in self._unchecked_metrics:
            if metric not in (step.metrics or ()):
                log.warning(
                    "Step %d has no metric %r, so Best ranks it last until one is added.",
                    step.number,
                    metric,
                )
        self._unchecked_metrics = []

    def _ensure_not_below(self, step: int) -> None:
        """A restart would resume from a later step, so a save below one needs `overwrite`."""
        is_going_back = self.highest is not None and step < self.highest
        if self._run.options.overwrite:
            if is_going_back:
                self._go_back_to(step)
        elif self.highest is None or is_going_back:
            try:
                later = self._step_above(step)
            except (StorageError, UnsupportedError):
                # The save will report that, and the next one looks again.
                return
            if later is not None:
                raise AlreadyExistsError(advice.for_step_below(step, f"step {later}"))
        self.highest = step

    def _step_above(self, step: int) -> int | None:
        if self.local is not None and (later := self.local.step_above(step)) is not None:
            return later
        if self._run.pending and self.current is not None and self.current > step:
            return self.current
        later = self._run.place.step_above(step)
        return None if later in self._run.passed_over else later

    def _go_back_to(self, step: int) -> None:
        if self.local is not None:
            self.local.forget_survey()
            if not self._run.pending:
                self.current = None
        self._run.place.abandon_local_steps(step)
        self.health.forget_saves()


def _ensure_new(step: int, path: Location) -> None:
    """Every process looks before it joins the save, which therefore cannot have committed yet."""
    try:
        is_taken = _engine.is_taken(path)
    except (StorageError, UnsupportedError):
        # The save retries for longer than the loop can wait, and then reports what it finds.
        return
    if is_taken:
        raise AlreadyExistsError(
            f"step {step} exists: {_engine.printable(path)} is already a checkpoint. To go on from"
            " an earlier step, call rollback with that step. To replace only this one, call"
            f" delete({step}), or pass overwrite=True to the Checkpointer."
        )
