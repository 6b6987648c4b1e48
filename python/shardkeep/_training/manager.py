"""Saves, lists, loads and resumes the steps of one run. It does not decide when to save."""

import dataclasses
import functools
import logging
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from shardkeep import _engine, _threads
from shardkeep._arguments import Location
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep._errors import MismatchError, NotFoundError
from shardkeep._load import api as load_api
from shardkeep._save import api as save_api
from shardkeep._save.api import SaveJob, SaveReport
from shardkeep._training import policies, resume
from shardkeep._training.policies import Policy
from shardkeep._training.retention import Retention
from shardkeep._training.steps.place import Place, SavedStep, StepCopy

_log = logging.getLogger("shardkeep")


class StepManager:
    """The steps in one `Place`, with at most one save under way.

    One thread uses it, and in a job all of its `group` make the same calls to `save` and `restore`.
    It is idle, or has a pending save, which runs in a thread of its own. `settle` waits for that
    save and makes the manager idle again. If the save failed, that one call raises its error. The
    other methods settle first, so they raise it too. `Retention` has a third thread.

    A forked child's copy can list and load, but the pending save and the threads stay the parent's.
    """

    def __init__(
        self,
        place: Place,
        options: save_api.Options,
        *,
        keep: Sequence[Policy] | None = None,
        incremental: bool = False,
    ) -> None:
        self.place, self._options, self._incremental = place, options, incremental
        # The step that is being saved, or else was last saved or restored. A failure clears it.
        self.current: int | None = None
        self._pending: SaveJob | None = None
        self._last_saved: int | None = None
        self._has_failed = False
        # Other libraries' steps that `restore` found damaged. They count as not being there.
        self._passed_over: set[int] = set()
        self._retention = Retention(place, keep, ignored=self._passed_over)
        self._unchecked_metrics = policies.ranking_metrics(keep)
        self._pid = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy."""
        return os.getpid() != self._pid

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
        """The error that `settle` would raise, if the pending save has already failed."""
        job = self._pending
        return job.future.exception() if job is not None and job.future.done() else None

    def save(
        self,
        step: int,
        tree: Any,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[Any, Any] | None = None,
    ) -> _threads.Future[SaveReport]:
        """Starts to save a step, once the previous save has ended."""
        if self.is_inherited:
            raise MismatchError("a forked process must make a Checkpointer of its own to save")
        self.settle()
        with self._retention.sparing(step):
            try:
                path, options = self.place.reserve(step), self._options_for(step, metrics, metadata)
            except BaseException as error:
                self.decline(error)
                raise
            job = SaveJob(path, tree, options)
            job.run(background=True)
            self._pending, self.current, self._has_failed = job, step, False
            self._passed_over.discard(step)
            if self.group.is_primary:
                self._retention.follow(step, job.future)
        for metric in self._unchecked_metrics:
            if metric not in (metrics or ()):
                _log.warning("Step %d has no metric %r, so Best ranks it last.", step, metric)
        self._unchecked_metrics = []
        return job.future

    def decline(self, error: BaseException) -> None:
        """In place of `save`: tells the processes that do call it that the save is off."""
        Operation("save", self.group).leave(error)

    def abandon(self, error: BaseException) -> None:
        """Stops the pending save, unless it is too late for that, and does not wait for it."""
        if self._pending is not None and not self.is_inherited:
            self._pending.operation.fail(error)

    def settle(self) -> None:
        """Waits for the pending save, and raises its error once."""
        if self._pending is None or self.is_inherited:
            return
        error, self._pending = self._pending.future.exception(), None
        if error is not None:
            self.current, self._has_failed = None, True
            raise error
        self._last_saved = self.current
        if self.current is not None and not self.group.is_primary:
            self._retention.note_saved(self.current)

    def wait(self) -> None:
        """As `settle`, but also waits for retention."""
        if not self.is_inherited:
            self._retention.wait()
        self.settle()

    def restore(self, like: Any, options: load_api.Options) -> resume.Restored | None:
        """The newest step that is whole, or None on a fresh run."""
        self.wait()
        options = dataclasses.replace(options, processes=self._processes)
        restored = resume.restore(self._place_for(options), like, options)
        if restored is not None:
            self.current, self._has_failed = restored.step, False
            self._passed_over.update(restored.passed_over)
        return restored

    def load(self, step: int | None, like: Any, options: load_api.Options) -> Any:
        """Loads a step, or for None the latest."""
        self.settle()
        options = dataclasses.replace(options, processes=self._processes)
        place = self._place_for(options)
        if step is None and (step := self._latest(place)) is None:
            raise NotFoundError(f"{_engine.printable(place.name)} has no steps")
        with place.reading(StepCopy(step)) as path:
            return load_api.run(path, like, options)

    def steps(self) -> list[int]:
        """The steps that retention leaves, ascending."""
        self.wait()
        steps, doomed = self._listed(self.place), set[int]()
        if self._last_saved is not None and not self.group.is_primary:
            # The primary may still be deleting, so leave out what it will delete.
            doomed.update(self._retention.expired(steps, self._last_saved))
        return [step.number for step in steps if step.number not in doomed]

    def latest_step(self) -> int | None:
        self.settle()
        return self._latest(self.place)

    def metrics(self, step: int) -> dict[str, Any]:
        self.settle()
        with self.place.reading(StepCopy(step)) as path:
            return _engine.Source(path).metrics()

    def _listed(self, place: Place) -> list[SavedStep]:
        return [step for step in place.steps() if step.number not in self._passed_over]

    def _latest(self, place: Place) -> int | None:
        return max((step.number for step in self._listed(place)), default=None)

    def _place_for(self, options: load_api.Options) -> Place:
        given = options.storage_options
        return self.place if given is None else self.place.with_storage_options(given)

    def _options_for(
        self, step: int, metrics: Mapping[str, Any] | None, metadata: Mapping[Any, Any] | None
    ) -> save_api.Options:
        options = dataclasses.replace(
            self._options,
            metrics=metrics,
            metadata=self._options.metadata if metadata is None else metadata,
            # The save goes beside the other library's files, which stay as they are.
            overwrite=self._options.overwrite or step in self._passed_over,
            on_commit=functools.partial(self.place.finalize, step),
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
