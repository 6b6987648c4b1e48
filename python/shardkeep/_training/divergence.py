"""Finds the steps at which a run has diverged, from the NaNs and infinities that saves count.

A step has diverged if a leaf has some, and had none in the last step that had not diverged. No
verdict is stored. It stays the same because that earlier step is kept as long as the later one.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from shardkeep import _engine
from shardkeep._arguments import Location
from shardkeep._errors import abridge
from shardkeep._training.steps.place import Resumable, SavedStep, StepCopy
from shardkeep._training.steps.summaries import UNREADABLE, StepRecord


class CountedStep(NamedTuple):
    """A step, and what its save counted."""

    number: int
    # Empty for another library's step.
    save_id: str
    # The names of the leaves that have NaNs or infinities. Empty if the save did not count.
    nonfinite: frozenset[str]
    reading: Callable[[], AbstractContextManager[Location | _engine.Source]]


class Divergence(NamedTuple):
    """Why a step has diverged."""

    leaves: list[str]
    # The last step before it that had not diverged.
    finite_step: int

    def sentences(self, step: int) -> tuple[str, str]:
        """What has happened, and what to do about it."""
        names = abridge([_engine.printable(name) or "the tree" for name in self.leaves])
        return (
            f"Step {step} has diverged, with new NaNs or infinities in {', '.join(names)}.",
            f"The last finite step is {self.finite_step}. To go on from there, call"
            f" `rollback({self.finite_step})`.",
        )


def counted_steps(
    place: Resumable, steps: Sequence[SavedStep], records: Sequence[StepRecord]
) -> list[CountedStep]:
    """Those of `steps` whose roots were read, and those that have no root of ours."""
    by_number = {record.step.number: record for record in records}
    counted = []
    for step in steps:
        read = functools.partial(place.reading, StepCopy(step.number))
        if (found := by_number.get(step.number)) is not None:
            counted.append(CountedStep(step.number, found.save_id, found.nonfinite, read))
        elif step.root_in is None:
            counted.append(CountedStep(step.number, "", frozenset(), read))
    return counted


class Judge:
    """Compares the steps of one run. It opens a step only if a later one has new nonfinite leaves.

    That tells a leaf that was finite from one that the tree did not have yet. If the save did not
    count, it takes a read of those leaves. So the answers are remembered.
    """

    def __init__(self) -> None:
        # By step and save id: whether each leaf that was asked about is there, and finite.
        self._is_finite: dict[tuple[int, str], dict[str, bool]] = {}

    def diverged(self, steps: Sequence[CountedStep]) -> dict[int, Divergence]:
        """Those of `steps`, which are ascending, that have diverged."""
        present = {(step.number, step.save_id) for step in steps}
        remembered = list(self._is_finite.items())
        self._is_finite = {key: answers for key, answers in remembered if key in present}
        healthy: list[CountedStep] = []
        diverged = {}
        for step in steps:
            if (divergence := self._compare(step, healthy)) is None:
                healthy.append(step)
            else:
                diverged[step.number] = divergence
        return diverged

    def _compare(self, step: CountedStep, healthy: list[CountedStep]) -> Divergence | None:
        """Compares with the last of `healthy`, from which it drops those that do not open."""
        while healthy:
            last = healthy[-1]
            try:
                leaves = self._finite_in(last, step.nonfinite - last.nonfinite)
            except UNREADABLE:
                healthy.pop()
            else:
                return Divergence(leaves, last.number) if leaves else None
        return None

    def _finite_in(self, step: CountedStep, names: frozenset[str]) -> list[str]:
        if not names:
            return []
        known = self._is_finite.setdefault((step.number, step.save_id), {})
        if unknown := set(names.difference(known)):
            with step.reading() as path:
                source = path if isinstance(path, _engine.Source) else _engine.Source(path)
                finite = set(_engine.find_finite(source, unknown, _engine.Monitor()))
            known.update({name: name in finite for name in unknown})
        return sorted(name for name in names if known[name])
