"""Chooses the steps that retention deletes. Every rule that spares a step from it is here."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardkeep._errors import log
from shardkeep._training import policies
from shardkeep._training.divergence import Divergence, Judge, counted_steps
from shardkeep._training.failures import Failures
from shardkeep._training.policies import Policy
from shardkeep._training.steps.place import Place, SavedStep
from shardkeep._training.steps.summaries import StepRecord, Summaries, unread_steps


class Plan(NamedTuple):
    """What one pass of retention is to do."""

    # In the order in which to delete them.
    expired: list[StepRecord]
    diverged: dict[int, Divergence]


class Expiry:
    """Applies the policies to a run's steps. It reads those, and changes none."""

    def __init__(self, place: Place, keep: Sequence[Policy], failures: Failures) -> None:
        self._place = place
        self._keep = keep
        self._failures = failures
        # During an outage, the steps that can be reached must still make room for new ones.
        self.summaries = Summaries(place, skips_unreachable=True)
        self._judge = Judge()
        # The steps that this job has saved, until the earlier ones have been told from them.
        self._own_steps: set[int] = set()
        # By save id: the earlier steps that `Best` cannot rank, each with the metric that it lacks.
        self._unranked: dict[str, str] | None = None
        self._has_warned_of_metric = False

    def note_saved(self, step: int) -> None:
        self.summaries.forget(step)
        if self._unranked is None:
            self._own_steps.add(step)

    def plan(self, steps: Sequence[SavedStep], saved: int) -> Plan:
        """In the primary, now that step `saved` is durable."""
        # Each deletion looks for holds by itself, so only metrics call for the side files.
        side_files = policies.may_use_metrics(self._keep)
        return self._plan(steps, self.summaries.read(steps, side_files=side_files), saved)

    def predict(self, steps: Sequence[SavedStep], saved: int) -> tuple[set[int], bool]:
        """In another process: those of `steps` that the primary deletes.

        Also returns whether that is certain. In a run with an evaluator it is not, since the
        primary may have judged before a score was added, or while a step was still held.
        """
        records = self.summaries.read(steps, side_files=True)
        sides = [record.side_files for record in records if record.side_files is not None]
        has_evaluator = any(files.added_metrics or files.is_held for files in sides)
        doomed = {record.step.number for record in self._plan(steps, records, saved).expired}
        # The primary may have deleted a step since it was listed, so that it could not be judged.
        if unread := unread_steps(steps, records):
            doomed |= unread - {step.number for step in self._place.steps()}
        return doomed, not has_evaluator

    def _plan(self, steps: Sequence[SavedStep], readable: Sequence[StepRecord], saved: int) -> Plan:
        """A step that is not `readable` is neither counted nor deleted."""
        diverged = self._judge.diverged(counted_steps(self._place, steps, readable))
        records = {record.step.number: record for record in readable}
        known = policies.mark_diverged((record.step for record in readable), diverged)
        if (unranked := self._unranked) is None:
            earlier = [step for step in known if step.number not in self._own_steps]
            unranked = {
                records[number].save_id: metric
                for metric in policies.ranking_metrics(self._keep)
                for number in policies.unranked(earlier, metric)
            }
            # An earlier step that is out of reach now must be spared too, once it is back.
            self._unranked = None if self.summaries.has_skipped else unranked
        try:
            unwanted = policies.expired(self._keep, known, time.time())
        except Exception as error:
            self._failures.keep_callback_error(error, "A retention policy")
            return Plan([], diverged)
        deletable = {step.number for step in steps if step.is_deletable and not step.is_held}
        expired = []
        for number in unwanted:
            record = records[number]
            metric = unranked.get(record.save_id)
            is_held = record.side_files is not None and record.side_files.is_held
            if metric is not None and metric not in record.step.metrics:
                self._warn_of_metric(number, metric)
            elif number in deletable and number != saved and not is_held:
                expired.append(record)
        return Plan(_spare_finite_steps(expired, diverged), diverged)

    def _warn_of_metric(self, step: int, metric: str) -> None:
        if not self._has_warned_of_metric:
            self._has_warned_of_metric = True
            log.warning(
                "Step %d was saved before the run had the metric %r, so Best cannot rank it. Such"
                " steps stay until they get that metric, or you delete them.",
                step,
                metric,
            )


def _spare_finite_steps(
    expired: Sequence[StepRecord], diverged: Mapping[int, Divergence]
) -> list[StepRecord]:
    """The last step before a divergence stays while any step that diverged from it does.

    Those go first, since without it they would look like the steps of a run that has a mask.
    """
    numbers = {record.step.number for record in expired}
    spared = {cause.finite_step for step, cause in diverged.items() if step not in numbers}
    doomed = [record for record in expired if record.step.number not in spared]
    return sorted(doomed, key=lambda record: record.step.number not in diverged)
