"""Resumes, loads, lists and deletes the steps of one run, in `directory` and on the hosts."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from shardkeep import _engine
from shardkeep._distributed.operation import Operation
from shardkeep._errors import NotFoundError
from shardkeep._load import api as load_api
from shardkeep._training import policies, removal, resume
from shardkeep._training.divergence import Judge, counted_steps
from shardkeep._training.follower import Follower
from shardkeep._training.latest import load_latest
from shardkeep._training.open_run import OpenRun
from shardkeep._training.saver import Saver
from shardkeep._training.steps.place import Deletion, Place, Resumable, SavedStep, StepCopy
from shardkeep._training.steps.summaries import UNREADABLE, Summaries
from shardkeep._tree.leaves import metric_values


class StepManager:
    """All that a `Checkpointer` does but save. `Checkpointer` documents the calls.

    One thread uses it, and all processes of a job make the same calls to `restore`, `delete`,
    `rollback` and `follow`. Each call first settles the saves that could change its answer.
    """

    def __init__(self, run: OpenRun, saver: Saver) -> None:
        self._run = run
        self._saver = saver
        self._local = saver.local

    def restore(self, like: Any, options: load_api.Options) -> resume.Restored | None:
        """The newest step that is whole, or None on a fresh run."""
        run = self._run
        self._saver.wait()
        options = dataclasses.replace(options, processes=run.processes)
        place = self._place_for(options)
        if self._local is not None and run.may_wait:
            with self._local.resuming(place, options.timeout) as copies:
                restored = self._resume(copies, like, options, self._local.hosts.survey)
                self._local.go_on_from(None if restored is None else restored.copy, copies)
            return restored
        restored = self._resume(place, like, options)
        if run.group.is_primary and run.may_wait:
            run.place.note_resume(None if restored is None else restored.copy.number)
        return restored

    def _resume(
        self,
        copies: Resumable,
        like: Any,
        options: load_api.Options,
        look_again: Callable[[Operation], None] | None = None,
    ) -> resume.Restored | None:
        saver = self._saver
        saver.highest = None
        saver.health.forget_saves()
        check_values = functools.partial(saver.health.check_resume, self._place_for(options))
        restored = resume.restore(copies, like, options, check_values, look_again)
        saver.note_resume(None if restored is None else restored.copy)
        if restored is not None:
            self._run.passed_over.update(restored.passed_over)
        return restored

    def load(self, step: int | None, like: Any, options: load_api.Options) -> Any:
        """Loads a step, or for None the latest."""
        self._settle_both()
        options = dataclasses.replace(options, processes=self._run.processes)
        place = self._place_for(options)
        if self._local is not None and (found := self._local.load(step, place, like, options)):
            return found.tree
        if step is None:
            return load_latest(place, functools.partial(self._run.steps, place), like, options)
        with place.reading(StepCopy(step)) as path:
            return load_api.run(path, like, options)

    def steps(self) -> list[int]:
        """The steps that retention leaves, ascending."""
        self._saver.wait()
        durable = self._saver.retention.steps_left(self._run.steps)
        return sorted({*durable, *self._local_numbers()})

    def latest_step(self) -> int | None:
        self._settle_both()
        return max([*self._run.numbers(), *self._local_numbers()], default=None)

    def latest_finite_step(self) -> int | None:
        self._settle_both()
        return self._saver.health.latest_finite_step()

    def metrics(self, step: int) -> dict[str, Any]:
        self._settle_both()
        local = self._local
        if local is not None and local.has_only_copy(step):
            return local.hosts.metrics(step)
        try:
            with self._run.place.reading(StepCopy(step)) as path:
                return _engine.Source(path).metrics()
        except NotFoundError:
            # Retention may have deleted it from `directory` just now.
            if local is None or not local.has_only_copy(step):
                raise
            return local.hosts.metrics(step)

    def best_step(self, metric: str, mode: str) -> int | None:
        def list_steps() -> list[SavedStep]:
            left = set(self.steps())
            # Another job may have saved later ones since, and deleted those that were left.
            highest = max(left, default=-1)
            return [s for s in self._run.steps() if s.number in left or s.number > highest]

        steps, records = Summaries(self._run.place).list_and_read(list_steps, side_files=True)
        diverged = Judge().diverged(counted_steps(self._run.place, steps, records))
        known = policies.mark_diverged((record.step for record in records), diverged)
        for step in steps:
            # Another library's step has no root of ours, but may have metrics.
            if step.root_in is None:
                with contextlib.suppress(*UNREADABLE):
                    known.append(policies.Step(step.number, 0.0, self.metrics(step.number)))
        return next((step.number for step in policies.rank(known, metric, mode)), None)

    def add_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        values = metric_values(metrics)
        # An earlier step can be scored without holding up the loop for the pending save.
        if step == self._saver.current:
            self._saver.settle()
        self._run.place.add_metrics(step, values)

    def follow(self, after: int, timeout: float) -> Iterator[int]:
        run = self._run
        self._saver.settle()
        return Follower(run.place, run.steps, run.group, run.options.timeout).steps(after, timeout)

    def delete(self, step: int) -> None:
        with self._removing():
            self._remove(f"delete({step})", functools.partial(self._begin_deletion, step))
            if self._saver.current == step:
                self._saver.current = None

    def rollback(self, step: int) -> None:
        with self._removing():
            self._remove(f"rollback({step})", functools.partial(self._begin_rollback, step))
            self._saver.highest = step
            self._saver.current = step
        if self._local is not None:
            self._local.note_rollback(step)
            if step not in self._run.numbers():
                self._saver.current = None

    def _begin_deletion(self, step: int) -> Sequence[Deletion]:
        """In the primary: raises, or disowns local steps and returns what else is to be done."""
        if self._local is not None:
            return self._local.begin_deletion(step)
        deletion = self._run.place.plan_deletion(step)
        self._run.place.disown_local_steps(step, step, leaves_none=False)
        return [deletion]

    def _begin_rollback(self, step: int) -> Sequence[Deletion]:
        if self._local is not None:
            return self._local.begin_rollback(step)
        deletions = self._run.place.plan_rollback(step, self._run.passed_over)
        self._run.place.disown_local_steps(step + 1, None, leaves_none=True)
        return deletions

    def _remove(self, request: str, plan: Callable[[], Sequence[Deletion]]) -> None:
        saver = self._saver
        if self._run.may_wait:
            saver.retention.wait()
        with self._run.operation("deletion", self._run.options.timeout) as operation:
            # Within the operation, so that the others hear of an error that one process has.
            saver.settle()
            saver.retention.forget_steps()
            saver.health.forget_saves()
            refusal = removal.remove(operation, request, plan)
        if refusal is not None:
            raise refusal

    def _removing(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._local is None else self._local.removing()

    def _settle_both(self) -> None:
        self._saver.settle_local()
        self._saver.settle()

    def _local_numbers(self) -> list[int]:
        return [] if self._local is None else self._local.hosts.numbers()

    def _place_for(self, options: load_api.Options) -> Place:
        given = options.storage_options
        return self._run.place if given is None else self._run.place.with_storage_options(given)
