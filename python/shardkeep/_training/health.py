"""Tells a job whether its run has diverged: when it saves, when it resumes, and when it asks."""

import functools
import secrets
import threading
from collections.abc import Collection, Container, Sequence

from shardkeep import _engine
from shardkeep._errors import CheckpointError, log
from shardkeep._training.divergence import CountedStep, Divergence, Judge, counted_steps
from shardkeep._training.local.hosts import Hosts
from shardkeep._training.steps.place import Place, SavedStep, StepCopy
from shardkeep._training.steps.summaries import Summaries


class Health:
    """Judges a run by all its steps: those in `place` that are not `ignored`, and the local ones.

    The threads of a save to `place` and of a local save may call `note_commit` at once.
    """

    def __init__(self, place: Place, ignored: Container[int], hosts: Hosts | None) -> None:
        self._place = place
        self._ignored = ignored
        self._hosts = hosts
        self._judge = Judge()
        # This lock guards the fields below it.
        self._lock = threading.Lock()
        # The nonfinite leaves of this job's last save, by whether that went to `place`.
        self._previous: dict[bool, frozenset[str]] = {}
        # The divergence that the last warning was about.
        self._divergence: Divergence | None = None
        # The last step in `place` that this job has saved or resumed from, and found finite.
        self._durable: CountedStep | None = None

    def forget_saves(self) -> None:
        """Starts afresh, since after a resume or a deletion the job may be at an earlier step."""
        with self._lock:
            self._previous = {}
            self._divergence = None
            self._durable = None

    def latest_finite_step(self) -> int | None:
        steps = self._steps(self._place)
        diverged = self._judge.diverged(steps)
        return max((step.number for step in steps if step.number not in diverged), default=None)

    def note_commit(
        self, step: int, nonfinite: Collection[str], *, is_durable: bool = False
    ) -> None:
        """Warns when the job's saves diverge, and again only if they have recovered in between.

        It looks at the run only if the step has a nonfinite leaf that the one before did not.
        """
        saved = _counted(self._place, step, frozenset(nonfinite))
        with self._lock:
            has_new_leaves = not saved.nonfinite <= self._previous.get(is_durable, frozenset())
            self._previous[is_durable] = saved.nonfinite
        if has_new_leaves:
            self._check_save(saved, is_durable=is_durable)
        with self._lock:
            leaves = () if self._divergence is None else self._divergence.leaves
            if is_durable and saved.nonfinite.isdisjoint(leaves):
                self._durable = saved

    def _check_save(self, saved: CountedStep, *, is_durable: bool) -> None:
        try:
            steps = self._steps(self._place) if is_durable else self._steps_at_hand()
            divergence = self._compare(saved, steps)
        except CheckpointError as error:
            log.warning("%s", _describe_doubt(saved.number, error))
            return
        if divergence is None:
            return
        with self._lock:
            known = self._divergence
            if known is not None and known.finite_step >= divergence.finite_step:
                return
            self._divergence = divergence
        log.warning("%s It was saved all the same. %s", *divergence.sentences(saved.number))

    def check_resume(self, place: Place, copy: StepCopy) -> list[str]:
        """The warning for a resume from this copy, if it has diverged."""
        try:
            resumed = _counted(place, copy.number, self._nonfinite_in(place, copy))
        except CheckpointError:
            # The load meets the same error, and knows what to make of it.
            return []
        try:
            divergence = self._compare(resumed, self._steps(place)) if resumed.nonfinite else None
        except CheckpointError as error:
            return [_describe_doubt(copy.number, error)]
        with self._lock:
            self._durable = resumed if divergence is None and copy.is_in_directory else None
        if divergence is None:
            return []
        cause, advice = divergence.sentences(copy.number)
        return [f"{cause} Training resumes from it, since it is the newest. {advice}"]

    def _nonfinite_in(self, place: Place, copy: StepCopy) -> frozenset[str]:
        if self._hosts is not None and copy.local_name is not None:
            return self._hosts.nonfinite_in(copy.local_name)
        with place.reading(copy) as path:
            (summary,) = _engine.summarize_steps([path])
        return frozenset(() if summary is None else summary.nonfinite)

    def _compare(self, step: CountedStep, run: Sequence[CountedStep]) -> Divergence | None:
        earlier = [other for other in run if other.number < step.number]
        return self._judge.diverged([*earlier, step]).get(step.number)

    def _steps(self, place: Place) -> list[CountedStep]:
        """Where the hosts and `place` both have a step, a resume takes the latter's."""

        def list_steps() -> list[SavedStep]:
            return [step for step in place.steps() if step.number not in self._ignored]

        local = self._local_steps()
        listed, records = Summaries(place).list_and_read(list_steps, side_files=False)
        return _merge(local, counted_steps(place, listed, records))

    def _steps_at_hand(self) -> list[CountedStep]:
        """The steps known without a listing. A local save must not wait for `place`."""
        durable = self._durable
        return _merge([] if durable is None else [durable], self._local_steps())

    def _local_steps(self) -> list[CountedStep]:
        return [] if self._hosts is None else self._hosts.counted_steps()


def _counted(place: Place, step: int, nonfinite: frozenset[str]) -> CountedStep:
    """A step whose root has not been read. Its id only has to differ from all others."""
    reading = functools.partial(place.reading, StepCopy(step))
    return CountedStep(step, secrets.token_hex(), nonfinite, reading)


def _merge(steps: list[CountedStep], preferred: list[CountedStep]) -> list[CountedStep]:
    """One step for each number, ascending."""
    by_number = {step.number: step for step in steps + preferred}
    return [by_number[number] for number in sorted(by_number)]


def _describe_doubt(step: int, error: CheckpointError) -> str:
    return f"Step {step} has NaNs or infinities, and earlier steps cannot be compared: {error}"
