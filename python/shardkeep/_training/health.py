"""Tells a job whether its run has diverged: when it saves, when it resumes, and when it asks."""

import functools
import threading
from collections.abc import Collection, Container
from typing import Protocol

from shardkeep import _engine
from shardkeep._errors import CheckpointError, log
from shardkeep._training.divergence import CountedStep, Divergence, Judge, counted_steps
from shardkeep._training.steps.place import Place, StepCopy
from shardkeep._training.summaries import Summaries


class LocalSteps(Protocol):
    """What the hosts keep of a run."""

    def counted_steps(self) -> list[CountedStep]:
        """The steps that they keep, ascending."""

    def nonfinite_in(self, name: str) -> frozenset[str]:
        """The nonfinite leaves of a step that the last survey found."""


class Health:
    """Judges a run by all its steps: those in `place` that are not `ignored`, and the local ones.

    The threads of a save to `place` and of a local save may call `note_commit` at once.
    """

    def __init__(self, place: Place, ignored: Container[int]) -> None:
        self._place = place
        self._ignored = ignored
        self.local: LocalSteps | None = None
        self._judge = Judge()
        # This lock guards the three fields below it.
        self._lock = threading.Lock()
        self._highest = -1
        # The nonfinite leaves of the last step that had not diverged, such as masks.
        self._harmless = frozenset[str]()
        # The leaves that are known to have diverged, until a step has recovered.
        self._reported = frozenset[str]()

    def forget_saves(self) -> None:
        """After a resume or a deletion, from which the job may go on with an earlier step."""
        with self._lock:
            self._highest = -1
            self._harmless = frozenset()
            self._reported = frozenset()

    def latest_finite_step(self) -> int | None:
        steps = self._steps(self._place)
        diverged = self._judge.diverged(steps)
        return max((step.number for step in steps if step.number not in diverged), default=None)

    def note_commit(self, step: int, nonfinite: Collection[str]) -> None:
        """Warns when the job's saves diverge, and again only if they have recovered in between.

        It looks at the run only if the step has other nonfinite leaves than the one before.
        """
        names = frozenset(nonfinite)
        with self._lock:
            if step < self._highest:
                # A later save has overtaken this one.
                self._harmless &= names
                return
            self._highest = step
            if names & self._reported:
                return
            try:
                is_new = not names <= self._harmless
                divergence = self._compare(self._place, step, names) if is_new else None
            except CheckpointError as error:
                log.warning("%s", _describe_doubt(step, error))
                return
            if divergence is None:
                self._harmless = names
                self._reported = frozenset()
                return
            has_warned = bool(self._reported)
            self._reported |= frozenset(divergence.leaves)
        if not has_warned:
            log.warning("%s It was saved all the same. %s", *divergence.sentences(step))

    def check_resume(self, place: Place, copy: StepCopy) -> list[str]:
        """The warning for a resume from this copy, if it has diverged."""
        try:
            names = self._nonfinite_in(place, copy)
        except CheckpointError:
            # The load meets the same error, and knows what to make of it.
            return []
        try:
            divergence = self._compare(place, copy.number, names) if names else None
        except CheckpointError as error:
            return [_describe_doubt(copy.number, error)]
        if divergence is None:
            return []
        cause, advice = divergence.sentences(copy.number)
        return [f"{cause} Training resumes from it, since it is the newest. {advice}"]

    def _nonfinite_in(self, place: Place, copy: StepCopy) -> frozenset[str]:
        if self.local is not None and copy.local_name is not None:
            return self.local.nonfinite_in(copy.local_name)
        with place.reading(copy) as path:
            (summary,) = _engine.summarize_steps([path])
        return frozenset(() if summary is None else summary.nonfinite)

    def _compare(self, place: Place, step: int, nonfinite: frozenset[str]) -> Divergence | None:
        """Whether a step with these nonfinite leaves has diverged from the run's earlier ones."""
        earlier = [counted for counted in self._steps(place) if counted.number < step]
        last = CountedStep(step, "", nonfinite, functools.partial(place.reading, StepCopy(step)))
        return self._judge.diverged([*earlier, last]).get(step)

    def _steps(self, place: Place) -> list[CountedStep]:
        """Ascending. Where the hosts and `place` both have a step, a resume takes the latter's."""
        listed = [step for step in place.steps() if step.number not in self._ignored]
        durable = counted_steps(place, listed, Summaries().read(listed, side_files=False))
        local = [] if self.local is None else self.local.counted_steps()
        by_number = {step.number: step for step in local + durable}
        return [by_number[number] for number in sorted(by_number)]


def _describe_doubt(step: int, error: CheckpointError) -> str:
    return f"Step {step} has NaNs or infinities, and earlier steps cannot be compared: {error}"
