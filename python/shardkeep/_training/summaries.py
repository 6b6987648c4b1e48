"""Reads what policies go by: each step's time, metrics and nonfinite leaves."""

from collections.abc import Sequence
from typing import NamedTuple

from shardkeep import _engine
from shardkeep._records import SideFiles, StepSummary
from shardkeep._training import policies
from shardkeep._training.steps.place import SavedStep


class StepRecord(NamedTuple):
    """One step, as it was when it was read."""

    step: policies.Step
    save_id: str
    # The names of the leaves in which the save counted NaNs or infinities.
    nonfinite: frozenset[str]
    # None if its side files were not looked at.
    side_files: SideFiles | None


class Summaries:
    """Reads each root once. Side files change, so they are read whenever they are wanted."""

    def __init__(self) -> None:
        self._roots: dict[int, StepSummary] = {}

    def forget(self, step: int) -> None:
        self._roots.pop(step, None)

    def read(self, steps: Sequence[SavedStep], *, side_files: bool) -> list[StepRecord]:
        """Leaves out a step that is gone, or whose root or added metrics cannot be decoded."""
        paths = {step.number: step.root_in for step in steps if step.root_in is not None}
        unread = [number for number in paths if number not in self._roots]
        read = _engine.summarize_steps([paths[number] for number in unread])
        known = self._roots | dict(zip(unread, read, strict=True))
        self._roots = roots = {number: root for number in paths if (root := known[number])}
        if not side_files:
            return [_record(number, root, None) for number, root in roots.items()]
        files = _engine.read_side_files([(paths[n], root.save_id) for n, root in roots.items()])
        return [
            _record(number, root, found)
            for (number, root), found in zip(roots.items(), files, strict=True)
            if found is not None
        ]


def _record(number: int, root: StepSummary, side_files: SideFiles | None) -> StepRecord:
    metrics = root.metrics | (side_files.added_metrics if side_files else {})
    step = policies.Step(number, root.created, metrics)
    return StepRecord(step, root.save_id, frozenset(root.nonfinite), side_files)
