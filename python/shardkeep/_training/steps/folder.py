"""A run whose steps lie in one folder, on a file system or in a bucket."""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Self

from shardkeep import _arguments, _engine
from shardkeep._arguments import Location
from shardkeep._records import StepEntry, StepState
from shardkeep._training.steps import run_file
from shardkeep._training.steps.place import Deletion, SavedStep, StepCopy, refuse_foreign

_log = logging.getLogger("shardkeep")
_WITHOUT_OUR_FILES = (StepState.OTHER, StepState.EMPTY)


class FolderPlace:
    """A `Place` with each step at `location/<step>`. The engine knows the layout."""

    def __init__(self, location: Location) -> None:
        self._location = location
        # Steps that hold a checkpoint and no unfinished save, and so have no debris to reclaim.
        self._clean: set[int] = set()
        # In a bucket, folders that hold nothing of ours. Some stores list a deleted step's folder
        # for ever, and a look at each after every save would cost ever more requests.
        self._not_ours: set[int] = set()

    @property
    def name(self) -> str:
        return self._location

    @property
    def location(self) -> Location:
        return self._location

    def with_storage_options(self, options: Mapping[str, Any]) -> Self:
        return type(self)(_arguments.location(str(self._location), options))

    def steps(self) -> list[SavedStep]:
        return self._saved(_engine.list_steps(self._location))

    def reserve(self, step: int) -> Location:
        return self._path(step)

    def finalize(self, step: int) -> None:
        pass

    def base(self, step: int) -> Location | None:
        return self._path(step)

    def copies(self) -> list[StepCopy]:
        if not (steps := self.steps()):
            for warning in _engine.ensure_fresh(self._location):
                _log.warning("%s", warning)
        return [StepCopy(step.number) for step in reversed(steps)]

    @contextlib.contextmanager
    def reading(self, copy: StepCopy) -> Iterator[Location]:
        yield self._find(copy.number)

    def set_aside(self, step: int) -> str | None:
        path = self._find(step)
        return None if _engine.step_state(path) == StepState.FOREIGN else _engine.set_aside(path)

    def tidy(self, written: Collection[int]) -> list[SavedStep]:
        self._not_ours.difference_update(written)
        found = _engine.list_plain_steps(self._location, self._not_ours)
        if not self._location.is_local:
            states = (StepState.FOREIGN, *_WITHOUT_OUR_FILES)
            self._not_ours.update(step.number for step in found if step.state in states)
        ours = {s.number for s in found if s.state not in _WITHOUT_OUR_FILES and not s.is_link}
        self._clean = (self._clean & ours).difference(written)
        reclaimed = _engine.reclaim_steps(self._location, sorted(ours - self._clean))
        self._clean.update(reclaimed.clean)
        for failure in reclaimed.failures:
            _log.warning("The files of an unfinished save could not be removed: %s", failure)
        return self._saved(found)

    def delete(
        self, step: int, save_id: str, *, successor: int, revision: str | None
    ) -> int | None:
        self._clean.discard(step)
        return _engine.delete_step(self._path(step), save_id, revision)

    def plan_deletion(self, step: int) -> Deletion:
        return _engine.Deletion(self._find(step))

    def plan_rollback(self, step: int, ignored: Collection[int]) -> Sequence[Deletion]:
        return _engine.plan_rollback(self._location, step, set(ignored))

    def has_local_steps(self) -> bool:
        run = run_file.read(self._location)
        return run is not None and run.has_local_steps

    def disown_local_steps(self, first: int, last: int | None, *, leaves_none: bool) -> None:
        _engine.RunFile.disown(self._location, first, last, leaves_none)

    def hold(self, step: SavedStep) -> Callable[[], None] | None:
        if step.root_in is None or not step.is_deletable:
            return None
        return _engine.Hold(step.root_in).release

    def add_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        path = self._find(step)
        refuse_foreign(path, "add metrics to it")
        _engine.add_metrics(path, metrics)

    def _path(self, step: int) -> Location:
        return self._location.child(_engine.step_name(step))

    def _find(self, step: int) -> Location:
        """Another library's step may have another name than ours would."""
        return Location(_engine.find_step(self._location, step), self._location.options)

    def _saved(self, found: list[StepEntry]) -> list[SavedStep]:
        return [
            SavedStep(
                step.number,
                root_in=self._path(step.number) if step.state == StepState.COMMITTED else None,
                is_deletable=not step.is_link,
            )
            for step in found
            if step.was_saved
        ]
