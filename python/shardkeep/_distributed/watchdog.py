"""Sends an operation's heartbeats, and finds the processes that have died or are stuck."""

import time
from collections.abc import Sequence
from typing import Protocol

from shardkeep import _threads
from shardkeep._distributed import heartbeat
from shardkeep._distributed.group import ProcessGroup, name_processes
from shardkeep._distributed.heartbeat import Heartbeats, Pace
from shardkeep._distributed.notices import Notice
from shardkeep._distributed.pings import Pinger
from shardkeep._distributed.rounds import Rounds
from shardkeep._errors import log

_FIRST_LOG_SECONDS = 10.0
# How often the watchdog looks whether the timeout has changed, and with it the pace.
_LONGEST_SLEEP = 0.5


class Watched(Protocol):
    """What the watchdog reads of an `Operation`, which other threads change meanwhile."""

    kind: str
    group: ProcessGroup
    timeout: float
    silence: float | None
    phase: str
    round: int
    waiting_since: float | None
    failure: BaseException | None
    ended: _threads.Event

    def progress(self) -> int: ...


class Watchdog:
    def __init__(self, operation: Watched, rounds: Rounds, pinger: Pinger) -> None:
        self._operation = operation
        self._rounds = rounds
        self._pinger = pinger
        self._group = group = operation.group
        self._heartbeats = Heartbeats(rounds.mailbox, group)
        # The primary watches all others, and they watch only the primary.
        self._others = group.ranks[1:] if group.is_primary else group.ranks[:1]
        # How long the current wait had lasted when it was last logged.
        self._logged_after = 0.0

    def run(self) -> Notice | None:
        """Watches until the operation ends or fails, or returns whom to blame, and for what."""
        operation = self._operation
        if operation.ended.wait(min(heartbeat.first_pause(self._group), self._pace().interval)):
            return None
        self._heartbeats.beat(operation.phase, operation.round, 0, None)
        while self._sleep_until_next_beat():
            if (notice := self._beat_and_look()) is not None:
                return notice
        return None

    def _beat_and_look(self) -> Notice | None:
        operation = self._operation
        heartbeats = self._heartbeats
        heartbeats.listen()
        if self._rounds.finished:
            heartbeats.expect(self._others)
        since = operation.waiting_since
        behind = None if since is None else heartbeats.behind(operation.round, self._others)
        heartbeats.beat(operation.phase, operation.round, operation.progress(), behind)

        if dead := heartbeats.silent(self._pace().silence):
            return _blame(dead, f"died or froze in this {operation.kind}{heartbeats.where(dead)}")
        if since is None or behind is None:
            self._logged_after = 0.0
            return None
        if dead := self._pinger.silent(heartbeats.unheard(behind), self._pace().silence):
            return _blame(dead, f"died, froze or exited before this {operation.kind}")
        if stuck := self._stuck(behind, since):
            return _blame(
                stuck,
                f"made no progress for {operation.timeout:g} s{heartbeats.where(stuck)}, and this"
                f" {operation.kind} timed out in phase {operation.phase!r}",
            )
        self._log_long_wait(behind, time.monotonic() - since)
        return None

    def _stuck(self, behind: list[int], since: float) -> list[int]:
        stuck = self._heartbeats.stuck(behind, since, self._pace().patience)
        if stuck and self._group.is_primary:
            # A process may have sent its message since its last beat.
            return sorted(set(stuck).intersection(self._rounds.missing(self._operation.round)))
        return stuck

    def _log_long_wait(self, behind: list[int], waited: float) -> None:
        """Logs a wait again each time that its length has doubled."""
        operation = self._operation
        if waited > max(2 * self._logged_after, min(_FIRST_LOG_SECONDS, operation.timeout / 3)):
            self._logged_after = waited
            log.warning(
                "Process %d has waited %.0f s for %s in phase %r of a %s.",
                self._group.rank,
                waited,
                name_processes(self._heartbeats.root_cause(behind)),
                operation.phase,
                operation.kind,
            )

    def _pace(self) -> Pace:
        return Pace.of(self._group.size, self._operation.timeout, self._operation.silence)

    def _sleep_until_next_beat(self) -> bool:
        """Returns whether there is still anything to watch."""
        began = time.monotonic()
        while (left := began + self._pace().interval - time.monotonic()) > 0:
            if self._operation.ended.wait(min(left, _LONGEST_SLEEP)):
                return False
        return self._operation.failure is None


def _blame(ranks: Sequence[int], what: str) -> Notice:
    return Notice(f"{name_processes(ranks)} {what}", ranks[0], is_absent=True, is_given_up=True)
