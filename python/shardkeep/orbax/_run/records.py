"""What managers and policies know of a step, and the errors about steps."""

import dataclasses
import datetime
import operator
from typing import Any, Protocol

from shardkeep._errors import NotFoundError


class PolicyCheckpointInfo(Protocol):
    """What a policy knows of a step."""

    step: int
    metrics: Any
    time: datetime.datetime


@dataclasses.dataclass(unsafe_hash=True)
class CheckpointInfo:
    """A step, the time of its save, and its metrics or None."""

    step: int
    time: datetime.datetime
    metrics: Any = dataclasses.field(compare=False)

    def __post_init__(self) -> None:
        self.step = operator.index(self.step)


class MissingStepError(NotFoundError, ValueError):
    """There is no such step. Orbax raises either of these types, depending on its options."""


def utc(seconds: float) -> datetime.datetime:
    """The time that lies so many seconds after the start of 1970."""
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC)
