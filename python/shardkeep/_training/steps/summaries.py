"""Reads what policies go by: each step's time, metrics and nonfinite leaves."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from shardkeep import _engine
from shardkeep._arguments import Location
from shardkeep._errors import CorruptError, NotFoundError, StorageError, UnsupportedError
from shardkeep._records import SideFiles, StepSummary
from shardkeep._training import policies
from shardkeep._training.steps.place import Place, SavedStep, StepCopy

# What is raised for a step that is gone, or that cannot be decoded.
UNREADABLE = (CorruptError, NotFoundError, UnsupportedError)
# How often a read starts again because another job has deleted its step.
MOST_ATTEMPTS = 100
OUTPACED = (
    "another job deletes this run's steps faster than they can be read. Have it keep more, or"
    " save less often."
)


class StepRecord(NamedTuple):
    """One step, as it was when it was read."""

    step: policies.Step
    save_id: str
    # The names of the leaves in which the save counted NaNs or infinities.
    nonfinite: frozenset[str]
    # None if its side files were not looked at.
    side_files: SideFiles | None


class Summaries:
    """Reads each root once. Side files change, so they are read whenever they are wanted.

    A step in a tier that is not mounted is an error, unless `skips_unreachable` is set.
    """

    def __init__(self, place: Place, *, skips_unreachable: bool = False) -> None:
        self._place = place
        self._skips_unreachable = skips_unreachable
        # Whether the last read may have left out a step that is whole, but out of reach.
        self.has_skipped = False
        self._roots: dict[int, StepSummary] = {}

    def forget(self, step: int) -> None:
        self._roots.pop(step, None)

    def forget_all(self) -> None:
        self._roots = {}

    def list_and_read(
        self, list_steps: Callable[[], Sequence[SavedStep]], *, side_files: bool
    ) -> tuple[Sequence[SavedStep], list[StepRecord]]:
        """Lists again if a step has gone, since another job has then saved one in its place."""
        steps = list_steps()
        for _ in range(MOST_ATTEMPTS):
            records = self.read(steps, side_files=side_files)
            if not (unread := unread_steps(steps, records)):
                return steps, records
            again = list_steps()
            if unread <= {step.number for step in again}:
                return steps, records
            steps = again
        raise NotFoundError(OUTPACED)

    def read(self, steps: Sequence[SavedStep], *, side_files: bool) -> list[StepRecord]:
        """Leaves out a step that is gone, or whose root or added metrics cannot be decoded."""
        paths = {step.number: step.root_in for step in steps if step.root_in is not None}
        self._roots = {number: root for number in paths if (root := self._roots.get(number))}
        records = self._read_at(paths, side_files=side_files)
        missed = [step.number for step in steps if step.may_move and step.number not in records]
        self.has_skipped = False
        try:
            for number in missed:
                with contextlib.suppress(*UNREADABLE):
                    # A step that is damaged, or another library's, must not be kept from moving.
                    if not _engine.entry_at(paths[number]).was_saved:
                        records[number] = self._read_moved(number, side_files=side_files)
        except StorageError:
            if not self._skips_unreachable:
                raise
            self.has_skipped = True
        return [records[number] for number in paths if number in records]

    def _read_moved(self, step: int, *, side_files: bool) -> StepRecord:
        with self._place.reading(StepCopy(step)) as path:
            if not (records := self._read_at({step: path}, side_files=side_files)):
                # Inside the block, so that the place can tell an outage from a step that is gone.
                raise NotFoundError(f"step {step} cannot be read")
        return records[step]

    def _read_at(self, paths: Mapping[int, Location], *, side_files: bool) -> dict[int, StepRecord]:
        known = dict(self._roots)
        unread = [number for number in paths if number not in known]
        read = _engine.summarize_steps([paths[number] for number in unread])
        known.update((number, root) for number, root in zip(unread, read, strict=True) if root)
        self._roots = known
        roots = {number: known[number] for number in paths if number in known}
        if not side_files:
            return {number: _record(number, root, None) for number, root in roots.items()}
        files = _engine.read_side_files([(paths[n], root.save_id) for n, root in roots.items()])
        return {
            number: _record(number, root, found)
            for (number, root), found in zip(roots.items(), files, strict=True)
            if found is not None
        }


def unread_steps(steps: Sequence[SavedStep], records: Sequence[StepRecord]) -> set[int]:
    """Those of `steps` that were listed with a root, and have no record."""
    listed = {step.number for step in steps if step.root_in is not None}
    return listed - {record.step.number for record in records}


def _record(number: int, root: StepSummary, side_files: SideFiles | None) -> StepRecord:
    metrics = root.metrics | (side_files.added_metrics if side_files else {})
    step = policies.Step(number, root.created, metrics)
    return StepRecord(step, root.save_id, frozenset(root.nonfinite), side_files)
