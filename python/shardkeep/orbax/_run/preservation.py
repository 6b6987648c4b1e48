"""The policies that say which steps stay. They do no I/O."""

import dataclasses
import datetime
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

from shardkeep._errors import MismatchError
from shardkeep.orbax._run.records import PolicyCheckpointInfo, utc

Checkpoints: TypeAlias = Sequence[PolicyCheckpointInfo]


@dataclasses.dataclass(kw_only=True)
class PreservationContext:
    """What a policy is told besides the steps. As in Orbax, that is nothing so far."""


@runtime_checkable
class PreservationPolicy(Protocol):
    """Says which steps stay. In a job every process asks it, and the primary's answer counts."""

    def should_preserve(
        self, checkpoints: Checkpoints, *, context: PreservationContext
    ) -> Sequence[bool]:
        """Chooses the steps that stay.

        Args:
            checkpoints: The run's steps, oldest first. The last is the one being saved.
            context: Nothing so far.

        Returns:
            For each of `checkpoints`, whether it stays.
        """


class _ByPosition(PreservationPolicy):
    """A policy that names the positions of the steps that stay."""

    def should_preserve(
        self, checkpoints: Checkpoints, *, context: PreservationContext
    ) -> Sequence[bool]:
        kept = set(self._keeps(checkpoints))
        return [position in kept for position in range(len(checkpoints))]

    def _keeps(self, checkpoints: Checkpoints) -> Iterable[int]:
        raise NotImplementedError


@dataclasses.dataclass
class PreserveAll(_ByPosition):
    """Keeps every step."""

    def _keeps(self, checkpoints: Checkpoints) -> Iterable[int]:
        return range(len(checkpoints))


@dataclasses.dataclass
class LatestN(_ByPosition):
    """Keeps the `n` steps that were saved last, or for None all."""

    n: int | None = None

    def _keeps(self, checkpoints: Checkpoints) -> Iterable[int]:
        return _last(range(len(checkpoints)), self.n)


@dataclasses.dataclass
class EveryNSeconds(_ByPosition):
    """Keeps the first step, and each that comes `interval_secs` after the last that it kept."""

    interval_secs: int

    def _keeps(self, checkpoints: Checkpoints) -> Iterable[int]:
        gap = datetime.timedelta(seconds=self.interval_secs)
        return _spaced([info.time for info in checkpoints], gap)


@dataclasses.dataclass
class EveryNSteps(_ByPosition):
    """Keeps a step for every `interval_steps`.

    Attributes:
        interval_steps: The distance between the steps that stay.
        exact_interval: Whether they must be multiples of it. Otherwise the first step stays, and
            each that is at least that far from the last that stayed.
        max_to_keep: If set, only so many of them stay, the latest.
    """

    interval_steps: int
    exact_interval: bool = True
    max_to_keep: int | None = None

    def __post_init__(self) -> None:
        if self.max_to_keep is not None and self.max_to_keep < 1:
            raise MismatchError(f"max_to_keep must be None or at least 1, not {self.max_to_keep}")

    def _keeps(self, checkpoints: Checkpoints) -> Iterable[int]:
        interval = _nonzero(self.interval_steps)
        steps = [info.step for info in checkpoints]
        if self.exact_interval:
            kept = [position for position, step in enumerate(steps) if step % interval == 0]
        else:
            kept = _spaced(steps, interval)
        return _last(kept, self.max_to_keep)


@dataclasses.dataclass
class EveryNStepsClosest(_ByPosition):
    """Keeps the step nearest to each multiple of `interval_steps`, and the latest step.

    If `max_to_keep` is set, only so many of those stay, the latest.
    """

    interval_steps: int
    max_to_keep: int | None = None

    def _keeps(self, checkpoints: Checkpoints) -> Iterable[int]:
        interval = _nonzero(self.interval_steps)
        positions = range(len(checkpoints))
        multiples = [round(info.step / interval) * interval for info in checkpoints]
        # The nearest comes last, and of two that are equally near, the later one.
        ranked = sorted(positions, key=lambda at: -abs(checkpoints[at].step - multiples[at]))
        nearest = {multiples[position]: position for position in ranked}
        return _last(sorted({*nearest.values(), *positions[-1:]}), self.max_to_keep or None)


@dataclasses.dataclass
class CustomSteps(_ByPosition):
    """Keeps the steps whose numbers are in `steps`."""

    steps: Iterable[int]

    def __post_init__(self) -> None:
        self.steps = frozenset(self.steps)

    def _keeps(self, checkpoints: Checkpoints) -> Iterable[int]:
        return (position for position, info in enumerate(checkpoints) if info.step in self.steps)


@dataclasses.dataclass(kw_only=True)
class BestN(_ByPosition):
    """Keeps the `n` best steps, which need not include the latest.

    A tie goes to the later step, and NaN is worst.

    Attributes:
        get_metric_fn: Takes a step's metrics to a number.
        reverse: Whether lower numbers are better.
        n: How many stay, or None for all.
        keep_checkpoints_without_metrics: Whether steps without metrics stay too.
    """

    get_metric_fn: Callable[[Any], float]
    reverse: bool = False
    n: int | None = None
    keep_checkpoints_without_metrics: bool = True

    def _keeps(self, checkpoints: Checkpoints) -> Iterable[int]:
        positions = range(len(checkpoints))
        if self.n is None or len(checkpoints) <= self.n:
            return positions
        if self.n == 0:
            return ()
        best = _last(ranking(checkpoints, self.get_metric_fn, reverse=self.reverse), self.n)
        if not self.keep_checkpoints_without_metrics:
            return best
        return [*best, *(at for at in positions if checkpoints[at].metrics is None)]


@dataclasses.dataclass
class LatestDuration(_ByPosition):
    """Keeps the first step that is no older than `duration`, and all that were saved after it."""

    duration: datetime.timedelta

    def _keeps(self, checkpoints: Checkpoints) -> Iterable[int]:
        oldest = utc(time.time()) - self.duration
        positions = range(len(checkpoints))
        return itertools.dropwhile(lambda at: checkpoints[at].time < oldest, positions)


@dataclasses.dataclass
class AnyPreservationPolicy(PreservationPolicy):
    """Keeps the steps that any of `policies` keeps. With no policies, all steps stay."""

    policies: Sequence[PreservationPolicy]

    def should_preserve(
        self, checkpoints: Checkpoints, *, context: PreservationContext
    ) -> Sequence[bool]:
        answers = [ask(policy, checkpoints, context) for policy in self.policies or [PreserveAll()]]
        return [any(votes) for votes in zip(*answers, strict=True)]


def ask(
    policy: PreservationPolicy, checkpoints: Checkpoints, context: PreservationContext
) -> list[bool]:
    """A policy's answer. One that cannot be matched with the steps must not delete any."""
    answer = list(policy.should_preserve(list(checkpoints), context=context))
    if len(answer) != len(checkpoints):
        raise MismatchError(
            f"{type(policy).__name__}.should_preserve must return a bool for each of the"
            f" {len(checkpoints)} steps, but returned {len(answer)} values"
        )
    return [bool(stays) for stays in answer]


def ranking(checkpoints: Checkpoints, score: Callable[[Any], float], *, reverse: bool) -> list[int]:
    """The positions of the steps that have metrics, best last. NaN is worst."""
    scores = {
        at: score(info.metrics) for at, info in enumerate(checkpoints) if info.metrics is not None
    }
    # One NaN among the keys would leave the others out of order too.
    diverged = [at for at, value in scores.items() if value != value]
    others = [at for at in scores if at not in diverged]
    return [*diverged, *sorted(others, key=scores.__getitem__, reverse=reverse)]


def _last(positions: Sequence[int], count: int | None) -> Sequence[int]:
    if count is not None and count < 0:
        raise MismatchError(f"the number of steps to keep must not be negative, but is {count}")
    return positions if count is None else positions[max(0, len(positions) - count) :]


def _spaced(values: Sequence[Any], gap: Any) -> list[int]:
    """The position of the first value, and of each that is `gap` past the last one taken."""
    taken: list[int] = []
    for position, value in enumerate(values):
        if not taken or value - values[taken[-1]] >= gap:
            taken.append(position)
    return taken


def _nonzero(interval: int) -> int:
    if interval == 0:
        raise MismatchError("the interval between the steps that stay must not be 0")
    return interval
