"""Which steps of a run are kept."""

import abc
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from shardkeep import _arguments
from shardkeep._errors import MismatchError


class Step(NamedTuple):
    number: int
    # Seconds from 1970 to its commit.
    created: float
    metrics: Mapping[str, Any]


class Policy(abc.ABC):
    @abc.abstractmethod
    def _keeps(self, steps: Sequence[Step], now: float) -> Iterable[Step]:
        """`steps` are in ascending order."""


@dataclasses.dataclass(frozen=True)
class Last(Policy):
    """Keeps the `n` steps with the highest numbers."""

    n: int

    def __post_init__(self) -> None:
        _arguments.whole("Last's n", self.n, 1)

    def _keeps(self, steps: Sequence[Step], now: float) -> Iterable[Step]:
        return steps[-self.n :]


@dataclasses.dataclass(frozen=True)
class Best(Policy):
    """Keeps the `n` best steps by a metric. NaN, or no value, is worst. A tie goes to the later."""

    n: int
    metric: str
    mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        _arguments.whole("Best's n", self.n, 1)
        _arguments.choice("Best's mode", self.mode, "min", "max")

    def _keeps(self, steps: Sequence[Step], now: float) -> Iterable[Step]:
        def badness(step: Step) -> tuple[bool, float, int]:
            value = step.metrics.get(self.metric)
            if not isinstance(value, int | float) or (
                isinstance(value, float) and math.isnan(value)
            ):
                return True, 0, -step.number
            return False, value if self.mode == "min" else -value, -step.number

        return sorted(steps, key=badness)[: self.n]


@dataclasses.dataclass(frozen=True)
class Every(Policy):
    """Keeps the steps whose numbers are multiples of `steps`."""

    steps: int

    def __post_init__(self) -> None:
        _arguments.whole("Every's steps", self.steps, 1)

    def _keeps(self, steps: Sequence[Step], now: float) -> Iterable[Step]:
        return (step for step in steps if step.number % self.steps == 0)


@dataclasses.dataclass(frozen=True)
class Within(Policy):
    """Keeps the steps that were committed in the last `seconds`."""

    seconds: float

    def __post_init__(self) -> None:
        _arguments.positive("Within's seconds", self.seconds)

    def _keeps(self, steps: Sequence[Step], now: float) -> Iterable[Step]:
        return (step for step in steps if now - step.created <= self.seconds)


def policies(keep: Policy | Iterable[Policy] | None) -> list[Policy] | None:
    if keep is None:
        return None
    found = list(keep) if isinstance(keep, Iterable) else [keep]
    if not all(isinstance(policy, Policy) for policy in found):
        raise MismatchError(f"keep takes Last, Best, Every and Within, or a list of them: {keep!r}")
    return found


def expired(keep: Sequence[Policy], steps: Sequence[Step], now: float) -> list[int]:
    """The numbers of the steps that no policy keeps. The latest is never among them."""
    kept = {step.number for policy in keep for step in policy._keeps(steps, now)}
    return [step.number for step in steps[:-1] if step.number not in kept]
