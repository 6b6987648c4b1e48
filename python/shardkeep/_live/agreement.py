"""Finds the one version that all of a sampler's processes load."""

import enum
import functools
import time
from collections.abc import Sequence
from typing import NamedTuple

from shardkeep._distributed.operation import Operation
from shardkeep._live.follower import Follower, Pinned, Request
from shardkeep._records import Arrived

# Seconds for which processes wait for one that is behind, before all aim at the newest again.
_FIRST_PATIENCE = 0.5
_LONGEST_PATIENCE = 60.0


class Outcome(enum.Enum):
    # The program's weights stay as they are.
    KEEP = enum.auto()
    LOAD = enum.auto()
    RETRY = enum.auto()
    TIME_OUT = enum.auto()


class _Offer(NamedTuple):
    """What one process has."""

    # The version in its host copy, if that is high enough.
    arrived: Arrived | None
    # The version of the program's weights, if that is high enough.
    kept: Arrived | None
    # Whether another version has arrived since.
    has_news: bool


def agree(
    operation: Operation, follower: Follower, held: Arrived | None, at_least: int, seconds: float
) -> Pinned | Outcome:
    """The version to load, `KEEP` or `TIME_OUT`. `held` is the version of the program's weights."""
    began = time.monotonic()
    deadline = began + seconds
    patience = _FIRST_PATIENCE
    kept = _if_high_enough(held, at_least)
    follower.poke()
    while True:
        failure = follower.failure
        arrived = follower.arrived
        has_news = arrived is not None and arrived != held
        if failure is not None and kept is not None and not has_news:
            raise failure.error.with_traceback(None)
        offered = _if_high_enough(arrived, at_least)
        aim = operation.gather("begin", _Offer(offered, kept, has_news), _choose_aim)
        if isinstance(aim, Outcome):
            return aim
        request = Request(functools.partial(_is_far_enough, aim, at_least), began)
        pinned = follower.wait(request, min(deadline, time.monotonic() + patience), operation.check)
        # Weights whose version a rollback has undone do not count as high enough.
        fallback = kept if offered is not None or not has_news else None
        state = (pinned and pinned.version, time.monotonic() >= deadline, fallback)
        outcome = operation.gather("begin", state, _judge)
        if outcome is Outcome.LOAD and pinned is not None:
            return pinned
        if outcome is not Outcome.RETRY:
            return outcome
        del request, pinned
        patience = min(2 * patience, _LONGEST_PATIENCE)


def _if_high_enough(version: Arrived | None, at_least: int) -> Arrived | None:
    return version if version is not None and version.number >= at_least else None


def _are_one(versions: Sequence[Arrived | None]) -> bool:
    return len(set(versions)) == 1 and versions[0] is not None


def _choose_aim(offers: list[_Offer]) -> Arrived | Outcome | None:
    """The newest version that any process has, unless some have none and all can do without."""
    # An update may have failed in some processes after it had succeeded in the others.
    can_keep = _are_one([offer.kept for offer in offers])
    if can_keep and not all(offer.has_news for offer in offers):
        return Outcome.KEEP
    return max((offer.arrived for offer in offers if offer.arrived is not None), default=None)


def _is_far_enough(aim: Arrived | None, at_least: int, version: Arrived) -> bool:
    is_there = aim is None or version == aim or version.position > aim.position
    return is_there and version.number >= at_least


def _judge(states: list[tuple[Arrived | None, bool, Arrived | None]]) -> Outcome:
    versions, are_late, fallbacks = zip(*states, strict=True)
    if _are_one(versions):
        return Outcome.LOAD
    if not any(are_late):
        return Outcome.RETRY
    return Outcome.KEEP if _are_one(fallbacks) else Outcome.TIME_OUT
