"""Finds the one version that all of a sampler's processes load."""

import enum
import functools
import time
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
    # Whether the program's weights are high enough, and whether another version has arrived since.
    can_keep: bool
    has_news: bool


def agree(
    operation: Operation, follower: Follower, held: Arrived | None, at_least: int, seconds: float
) -> Pinned | Outcome:
    """The version to load, `KEEP` or `TIME_OUT`. `held` is the version of the program's weights."""
    began = time.monotonic()
    deadline = began + seconds
    patience = _FIRST_PATIENCE
    can_keep = held is not None and held.number >= at_least
    follower.poke()
    while True:
        failure = follower.failure
        arrived = follower.arrived
        has_news = arrived is not None and arrived != held
        if failure is not None and can_keep and not has_news:
            raise failure.error.with_traceback(None)
        offered = arrived if arrived is not None and arrived.number >= at_least else None
        aim = operation.gather("begin", _Offer(offered, can_keep, has_news), _choose_aim)
        if isinstance(aim, Outcome):
            return aim
        request = Request(functools.partial(_is_far_enough, aim, at_least), began)
        pinned = follower.wait(request, min(deadline, time.monotonic() + patience), operation.check)
        # Weights whose version a rollback has undone do not count as high enough.
        is_fallback = can_keep and (offered is not None or not has_news)
        state = (pinned and pinned.version, time.monotonic() >= deadline, is_fallback)
        outcome = operation.gather("begin", state, _judge)
        if outcome is Outcome.LOAD and pinned is not None:
            return pinned
        if outcome is not Outcome.RETRY:
            return outcome
        del request, pinned
        patience = min(2 * patience, _LONGEST_PATIENCE)


def _choose_aim(offers: list[_Offer]) -> Arrived | Outcome | None:
    """The newest version that any process has, unless some have none and all can do without."""
    if all(offer.can_keep for offer in offers) and not all(offer.has_news for offer in offers):
        return Outcome.KEEP
    return max((offer.arrived for offer in offers if offer.arrived is not None), default=None)


def _is_far_enough(aim: Arrived | None, at_least: int, version: Arrived) -> bool:
    is_there = aim is None or version == aim or version.position > aim.position
    return is_there and version.number >= at_least


def _judge(states: list[tuple[Arrived | None, bool, bool]]) -> Outcome:
    versions, are_late, can_keep = zip(*states, strict=True)
    if len(set(versions)) == 1 and versions[0] is not None:
        return Outcome.LOAD
    if not any(are_late):
        return Outcome.RETRY
    return Outcome.KEEP if all(can_keep) else Outcome.TIME_OUT
