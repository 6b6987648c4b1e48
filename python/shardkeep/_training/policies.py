"""The policies that say which steps of a run are kept. They do no I/O."""

import abc
import dataclasses
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from shardkeep import _arguments
from shardkeep._errors import MismatchError


class Step(NamedTuple):
    """What a policy knows of a step."""

    number: int
    # Seconds from 1970 to its commit.
    created: float
    metrics: Mapping[str, Any]
    has_diverged: bool = False


class Policy(abc.ABC):
    """A rule for the steps that stay. A step is deleted once no policy of its run keeps it.

    To write one, define `keeps`. It runs in a background thread after each save, and may run in
    any process of the job, so its answer should depend on its arguments alone.

    Example:
        ```python
        class PowersOfTwo(sk.Policy):
            def keeps(self, steps, now):
                return [step for step in steps if step.number.bit_count() == 1]

        sk.Checkpointer("run", keep=[sk.Last(2), PowersOfTwo()])
        ```
    """

    @abc.abstractmethod
    def keeps(self, steps: Sequence[Step], now: float) -> Iterable[Step | int]:
        """Chooses the steps that must stay. If it raises, no step is deleted.

        Args:
            steps: The run's steps, ascending. Each has a `number`, its `metrics` by name, the
                time of its commit as `created`, in seconds from 1970, and `has_diverged`.
            now: The time, in seconds from 1970.

        Returns:
            Some of `steps`, or their numbers.
        """


@dataclasses.dataclass(frozen=True)
class Last(Policy):
    """Keeps the steps with the highest numbers.

    Args:
        n: How many to keep.

    Raises:
        MismatchError: `n` is not a whole number from 1 up.

    Example:
        ```python
        sk.Checkpointer("run", every=100, keep=sk.Last(3))
        ```
    """

    n: int

    def __post_init__(self) -> None:
        _arguments.whole("Last's n", self.n, 1)

    def keeps(self, steps: Sequence[Step], now: float) -> Iterable[Step]:
        return steps[-self.n :]


@dataclasses.dataclass(frozen=True)
class Best(Policy):
    """Keeps the steps that are best by a metric that was saved with them, or added later.

    A step that has diverged ranks last, and just before it one whose value is NaN or missing. A tie
    goes to the later step. All steps stay while none has the metric. If a run restarts with another
    metric, its earlier steps cannot be ranked: they stay, with a warning.

    Args:
        n: How many to keep.
        metric: The name of the metric.
        mode: "min" if lower values are better, or else "max".

    Raises:
        MismatchError: `n` is not a whole number from 1 up, or `mode` is neither of the two.

    Example:
        ```python
        with sk.Checkpointer("run", keep=sk.Best(2, "accuracy", mode="max")) as ckpt:
            ckpt.save(step, state, metrics={"accuracy": 0.93})
        ```
    """

    n: int
    metric: str
    mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        _arguments.whole("Best's n", self.n, 1)
        _arguments.choice("Best's mode", self.mode, "min", "max")

    def keeps(self, steps: Sequence[Step], now: float) -> Iterable[Step]:
        if not any(isinstance(step.metrics.get(self.metric), int | float) for step in steps):
            # The name may be misspelt, and then any of the steps may be the best.
            return steps
        ranked = rank(steps, self.metric, self.mode)
        scored = {step.number for step in ranked}
        ranked.extend(step for step in reversed(steps) if step.number not in scored)
        return sorted(ranked, key=lambda step: step.has_diverged)[: self.n]


@dataclasses.dataclass(frozen=True)
class Every(Policy):
    """Keeps the steps whose numbers are multiples of `steps`.

    Args:
        steps: The distance between the steps that stay.

    Raises:
        MismatchError: `steps` is not a whole number from 1 up.

    Example:
        ```python
        sk.Checkpointer("run", every=100, keep=[sk.Last(2), sk.Every(10_000)])
        ```
    """

    steps: int

    def __post_init__(self) -> None:
        _arguments.whole("Every's steps", self.steps, 1)

    def keeps(self, steps: Sequence[Step], now: float) -> Iterable[Step]:
        return (step for step in steps if step.number % self.steps == 0)


@dataclasses.dataclass(frozen=True)
class Within(Policy):
    """Keeps the steps that were committed recently.

    Args:
        seconds: How long a step stays. It goes with the first save after that.

    Raises:
        MismatchError: `seconds` is not a positive number.

    Example:
        ```python
        sk.Checkpointer("run", every_seconds=600, keep=sk.Within(6 * 3600))
        ```
    """

    seconds: float

    def __post_init__(self) -> None:
        _arguments.positive("Within's seconds", self.seconds)

    def keeps(self, steps: Sequence[Step], now: float) -> Iterable[Step]:
        return (step for step in steps if now - step.created <= self.seconds)


def as_list(keep: Policy | Iterable[Policy] | None) -> list[Policy] | None:
    """The `keep` argument, checked."""
    if keep is None:
        return None
    found = list(keep) if isinstance(keep, Iterable) else [keep]
    if not all(isinstance(policy, Policy) for policy in found):
        raise MismatchError(f"keep takes a Policy such as Last(3), or a list of them, not {keep!r}")
    return found


def ranking_metrics(keep: Sequence[Policy] | None) -> list[str]:
    """The metrics by which the policies rank steps."""
    return sorted({policy.metric for policy in keep or () if isinstance(policy, Best)})


def rank(steps: Sequence[Step], metric: str, mode: str) -> list[Step]:
    """The steps that have a number for `metric`, best first, and those that have diverged last.

    A tie goes to the later step.
    """

    def is_scored(step: Step) -> bool:
        value = step.metrics.get(metric)
        return isinstance(value, int) or (isinstance(value, float) and not math.isnan(value))

    def order(step: Step) -> tuple[bool, float, int]:
        value = step.metrics[metric]
        return step.has_diverged, value if mode == "min" else -value, -step.number

    return sorted(filter(is_scored, steps), key=order)


def mark_diverged(steps: Iterable[Step], diverged: Container[int]) -> list[Step]:
    return [step._replace(has_diverged=True) if step.number in diverged else step for step in steps]


def may_use_metrics(keep: Sequence[Policy]) -> bool:
    return any(type(policy) not in (Last, Every, Within) for policy in keep)


def expired(keep: Sequence[Policy], steps: Sequence[Step], now: float) -> list[int]:
    """The numbers of the steps that no policy keeps. The latest is never among them."""
    kept = {_number(policy, step) for policy in keep for step in policy.keeps(list(steps), now)}
    return [step.number for step in steps[:-1] if step.number not in kept]


def _number(policy: Policy, kept: Step | int) -> int:
    """A wrong answer, such as a list of booleans, must not pass for one that keeps nothing."""
    if isinstance(kept, Step):
        return kept.number
    return _arguments.whole(f"a step that {type(policy).__name__} keeps", kept, 0)


def unranked(earlier: Sequence[Step], metric: str) -> list[int]:
    """Of the steps from before a restart, those that were saved before `metric` came into use.

    That is all of them if none has it. Otherwise it is those before the first that has it, if they
    have other metrics, so that they also outlast the restart after the one that changed the metric.
    """
    first = next((step.number for step in earlier if metric in step.metrics), None)
    if first is None:
        return [step.number for step in earlier]
    return [step.number for step in earlier if step.number < first and step.metrics]
