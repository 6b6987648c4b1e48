"""Saves, lists, loads and resumes the steps of one run. It does not decide when to save."""

import contextlib
import dataclasses
import functools
import logging
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from shardkeep import _arguments, _engine, _threads
from shardkeep._arguments import Location
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep._errors import (
    AlreadyExistsError,
    CorruptError,
    MismatchError,
    NotFoundError,
    StorageError,
    UnsupportedError,
)
from shardkeep._load import api as load_api
from shardkeep._save.driver import SaveJob, SaveReport
from shardkeep._save.native import Options
from shardkeep._save.queue import QueuedSave, SaveQueue, start_together
from shardkeep._save.snapshot import Snapshot
from shardkeep._training import policies, removal, resume
from shardkeep._training.callbacks import Callbacks, OnSave
from shardkeep._training.destination import StepDestination
from shardkeep._training.divergence import Judge, counted_steps
from shardkeep._training.follower import Follower
from shardkeep._training.health import Health
from shardkeep._training.latest import load_latest
from shardkeep._training.policies import Policy
from shardkeep._training.retention import Retention
from shardkeep._training.steps import advice
from shardkeep._training.steps.place import Deletion, Place, Resumable, SavedStep, StepCopy
from shardkeep._training.summaries import Summaries
from shardkeep._tree.leaves import metric_values

_log = logging.getLogger("shardkeep")
# How long another process waits for the primary to delete a step that it may have kept.
_SECONDS_TO_DELETE = 5.0


class StepManager:
    """The steps in one `Place`, with at most one save under way.

    One thread uses it, and in a job all of its `group` make the same calls to `save`, `restore`,
    `delete`, `rollback` and `follow`.

    It is idle, or has a pending save, which runs in a thread of its own. `settle` waits for that
    save and makes the manager idle again. If the save failed, that one call raises its error. The
    other methods settle first, so they raise it too. `Retention` has a third thread.

    A forked child's copy can list and load, but the pending save and the threads stay the parent's.
    """

    def __init__(
        self,
        place: Place,
        options: Options,
        *,
        keep: Sequence[Policy] | None = None,
        incremental: bool = False,
        on_save: OnSave | None = None,
    ) -> None:
        self.place, self._options, self._incremental = place, options, incremental
        # The step that is being saved, or else was last saved or restored. A failure clears it.
        self.current: int | None = None
        self._pending = SaveQueue()
        self._last_saved: int | None = None
        self._has_failed = False
        # No step of the run is above this one, as far as this job knows. None if it has not looked.
        self._highest: int | None = None
        # Other libraries' steps that `restore` found damaged. They count as not being there.
        self._passed_over: set[int] = set()
        self._callbacks = Callbacks(on_save)
        self._retention = Retention(place, keep, self._passed_over, self._callbacks)
        self._unchecked_metrics = policies.ranking_metrics(keep)
        self._health = Health(place, self._passed_over)
        self._pid = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy."""
        return os.getpid() != self._pid

    @property
    def is_in_callback(self) -> bool:
        """Whether the caller is `on_save`."""
        return self._callbacks.is_running_here

    @property
    def _may_wait(self) -> bool:
        return not self.is_inherited and not self.is_in_callback

    @property
    def group(self) -> ProcessGroup:
        """The processes that share this run. The job may begin after the manager is made."""
        return ProcessGroup.of(self._processes)

    @property
    def _processes(self) -> Collection[int] | None:
        # A forked child is no part of its parent's job.
        return None if self.is_inherited else self._options.processes

    @property
    def failure(self) -> BaseException | None:
        """An error that `settle` would raise, if it is known already."""
        error = self._pending.failure
        return next(iter(self._callbacks.errors), None) if error is None else error

    @property
    def is_ready_to_save(self) -> bool:
        """Whether `save` would neither wait for an earlier one, nor raise its error."""
        return not self._pending.is_running and self.failure is None

    def save(
        self,
        step: int,
        snapshot: Snapshot,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[Any, Any] | None = None,
        *,
        waited: float = 0.0,
        beside: Sequence[QueuedSave] = (),
    ) -> _threads.Future[SaveReport]:
        """Starts to save a step. The loop has already `waited` so many seconds for that.

        The saves `beside` it start with it, and share its snapshot.
        """
        if self.is_inherited:
            raise MismatchError("a forked process must make a Checkpointer of its own to save")
        began = time.perf_counter() - waited
        self.settle_save()
        with self._retention.sparing(step):
            try:
                path = self.place.reserve(step)
                options = self._options_for(metrics, metadata)
                replaces_foreign = step in self._passed_over
                if not options.overwrite and not replaces_foreign:
                    _ensure_new(step, path)
                self._ensure_not_below(step)
            except BaseException as error:
                self.decline(error)
                raise
            options = dataclasses.replace(options, waited=time.perf_counter() - began)
            destination = StepDestination(
                self.place, step, path, options, self._health, replaces_foreign=replaces_foreign
            )
            job = SaveJob(destination, snapshot)
            future = self._callbacks.after(step, job.future)
            note_start = functools.partial(self._note_start, step, future)
            start_together([*beside, QueuedSave(self._pending, job, future, note_start)])
        if _threads.is_exiting():
            future.wait()
        for metric in self._unchecked_metrics:
            if metric not in (metrics or ()):
                _log.warning(
                    "Step %d has no metric %r, so Best ranks it last until one is added.",
                    step,
                    metric,
                )
        self._unchecked_metrics = []
        return future

    def _note_start(self, step: int, future: _threads.Future[SaveReport]) -> None:
        """It runs again if Ctrl-C interrupts it."""
        self.current = step
        self._has_failed = False
        self._passed_over.discard(step)
        if self.group.is_primary:
            self._retention.follow(step, future)

    def decline(self, error: BaseException) -> None:
        """In place of `save`: tells the processes that do call it that the save is off."""
        Operation("save", self.group).leave(error)

    def abandon(self, error: BaseException) -> None:
        """Stops the pending save, unless it is too late for that, and does not wait for it."""
        if not self.is_inherited:
            self._pending.abandon(error)

    def settle_save(self) -> None:
        """Waits for the pending save, and raises its error once."""
        if not self._pending or not self._may_wait:
            return
        if self._pending.outcome() is not None:
            self.current = None
            self._has_failed = True
        else:
            self._last_saved = self.current
            if self.current is not None and not self.group.is_primary:
                self._retention.note_saved(self.current)
        self._pending.settle()

    def settle(self) -> None:
        """As `settle_save`, and then raises the oldest error of `on_save` or a policy, once."""
        self.settle_save()
        if self._may_wait and self._callbacks.errors:
            raise self._callbacks.errors.popleft()

    def wait(self) -> None:
        """As `settle`, but also waits for retention."""
        if self._may_wait:
            self._retention.wait()
        self.settle()

    def close(self) -> None:
        """As `wait`, once the loop has ended."""
        self.wait()

    def restore(self, like: Any, options: load_api.Options) -> resume.Restored | None:
        """The newest step that is whole, or None on a fresh run."""
        self.wait()
        options = dataclasses.replace(options, processes=self._processes)
        restored = self._resume(self._place_for(options), like, options)
        if self.group.is_primary and self._may_wait:
            self.place.note_resume(None if restored is None else restored.step)
        return restored

    def _resume(
        self,
        place: Resumable,
        like: Any,
        options: load_api.Options,
        look_again: Callable[[Operation], None] | None = None,
    ) -> resume.Restored | None:
        self._highest = None
        self._health.forget_saves()
        check_values = functools.partial(self._health.check_resume, self._place_for(options))
        restored = resume.restore(place, like, options, check_values, look_again)
        self._highest = -1 if restored is None else restored.step
        if restored is not None:
            self.current = restored.step if restored.copy.is_in_directory else None
            self._has_failed = False
            self._passed_over.update(restored.passed_over)
        return restored

    def load(self, step: int | None, like: Any, options: load_api.Options) -> Any:
        """Loads a step, or for None the latest."""
        self.settle()
        options = dataclasses.replace(options, processes=self._processes)
        place = self._place_for(options)
        if step is None:
            return load_latest(place, functools.partial(self._listed, place), like, options)
        with place.reading(StepCopy(step)) as path:
            return load_api.run(path, like, options)

    def steps(self) -> list[int]:
        """The steps that retention leaves, ascending."""
        self.wait()
        steps = self._listed(self.place)
        if self._last_saved is None or self.group.is_primary:
            return [step.number for step in steps]
        # The primary may still be deleting, so leave out what it will delete.
        doomed, is_certain = self._retention.predict(steps, self._last_saved)
        if doomed and not is_certain:
            return self._list_without(doomed)
        return [step.number for step in steps if step.number not in doomed]

    def _list_without(self, doomed: set[int]) -> list[int]:
        """The steps once these have gone, or once it is clear that the primary has kept them."""
        deadline = time.monotonic() + _SECONDS_TO_DELETE
        while True:
            numbers = [step.number for step in self._listed(self.place)]
            if not doomed.issubset(numbers):
                doomed, deadline = (
                    doomed.intersection(numbers),
                    time.monotonic() + _SECONDS_TO_DELETE,
                )
            if not doomed or time.monotonic() > deadline:
                return numbers
            time.sleep(0.1)

    def latest_step(self) -> int | None:
        self.settle()
        return self._latest(self.place)

    def latest_finite_step(self) -> int | None:
        self.settle()
        return self._health.latest_finite_step()

    def metrics(self, step: int) -> dict[str, Any]:
        self.settle()
        with self.place.reading(StepCopy(step)) as path:
            return _engine.Source(path).metrics()

    def best_step(self, metric: str, mode: str) -> int | None:
        listed = set(self.steps())
        steps = [step for step in self._listed(self.place) if step.number in listed]
        readings = Summaries().read(steps, side_files=True)
        diverged = Judge().diverged(counted_steps(self.place, steps, readings))
        known = policies.mark_diverged((reading.step for reading in readings), diverged)
        for step in steps:
            # Another library's step has no root of ours, but may have metrics.
            if step.root_in is None:
                with contextlib.suppress(CorruptError, NotFoundError, UnsupportedError):
                    known.append(policies.Step(step.number, 0.0, self.metrics(step.number)))
        return next((step.number for step in policies.rank(known, metric, mode)), None)

    def add_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        values = metric_values(metrics)
        # An earlier step can be scored without holding up the loop for the pending save.
        if step == self.current:
            self.settle()
        self.place.add_metrics(step, values)

    def follow(self, after: int, timeout: float) -> Iterator[int]:
        self.settle()
        list_steps = functools.partial(self._listed, self.place)
        follower = Follower(self.place, list_steps, self.group, self._options.timeout)
        return follower.steps(after, timeout)

    def delete(self, step: int) -> None:
        self._remove(f"delete({step})", lambda: self._begin_deletion(step))
        if self.current == step:
            self.current = None

    def rollback(self, step: int) -> None:
        self._remove(f"rollback({step})", lambda: self._begin_rollback(step))
        self._highest = step
        self.current = step

    def _begin_deletion(self, step: int) -> Sequence[Deletion]:
        """In the primary: raises, or disowns local steps and returns what else is to be done."""
        deletion = self.place.plan_deletion(step)
        self.place.disown_local_steps(step, step, leaves_none=False)
        return [deletion]

    def _begin_rollback(self, step: int) -> Sequence[Deletion]:
        deletions = self.place.plan_rollback(step, self._passed_over)
        self.place.disown_local_steps(step + 1, None, leaves_none=True)
        return deletions

    def _remove(self, request: str, plan: Callable[[], Sequence[Deletion]]) -> None:
        if self._may_wait:
            self._retention.wait()
        timeout = _arguments.seconds(self._options.timeout)
        with Operation(
            "deletion", self.group, subject=self.place.name, timeout=timeout
        ) as operation:
            # Within the operation, so that the others hear of an error that only one process has.
            self.settle()
            self._retention.forget_roots()
            self._health.forget_saves()
            # The primary has made its last pass by the end of the round, so nothing is predicted.
            self._last_saved = None
            refusal = removal.remove(operation, request, plan)
        if refusal is not None:
            raise refusal

    def _ensure_not_below(self, step: int) -> None:
        """A restart would resume from a later step, so a save below one needs `overwrite`."""
        is_going_back = self._highest is not None and step < self._highest
        if self._options.overwrite:
            if is_going_back:
                self._go_back_to(step)
        elif self._highest is None or is_going_back:
            try:
                later = self._step_above(step)
            except (StorageError, UnsupportedError):
                # The save will report that, and the next one looks again.
                return
            if later is not None:
                raise AlreadyExistsError(advice.for_step_below(step, f"step {later}"))
        self._highest = step

    def _step_above(self, step: int) -> int | None:
        if self._pending and self.current is not None and self.current > step:
            return self.current
        later = self.place.step_above(step)
        return None if later in self._passed_over else later

    def _go_back_to(self, step: int) -> None:
        self.place.abandon_local_steps(step)
        self._health.forget_saves()

    def _listed(self, place: Place) -> list[SavedStep]:
        return [step for step in place.steps() if step.number not in self._passed_over]

    def _latest(self, place: Place) -> int | None:
        return max((step.number for step in self._listed(place)), default=None)

    def _place_for(self, options: load_api.Options) -> Place:
        given = options.storage_options
        return self.place if given is None else self.place.with_storage_options(given)

    def _options_for(
        self, metrics: Mapping[str, Any] | None, metadata: Mapping[Any, Any] | None
    ) -> Options:
        options = dataclasses.replace(
            self._options,
            metrics=metrics,
            metadata=self._options.metadata if metadata is None else metadata,
        )
        if (base := self._base()) is None:
            return options
        return dataclasses.replace(options, base=base, base_is_optional=True)

    def _base(self) -> Location | None:
        """After a failure the next save is a full one, since the base may have been the cause."""
        if not self._incremental or self._has_failed:
            return None
        step = self._latest(self.place) if self.current is None else self.current
        return None if step is None else self.place.base(step)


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
