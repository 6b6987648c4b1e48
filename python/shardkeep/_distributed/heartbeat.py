"""Heartbeats within one operation, which tell a slow process from a stuck or a dead one.

The primary listens to all others, and they listen to the primary alone.
"""

import dataclasses
import json
import math
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.kv_store import Mailbox
from shardkeep._errors import MismatchError

# A process that has been silent for this long is taken for dead. Large groups allow more.
SILENCE_SECONDS = 20.0
_SILENCE_VARIABLE = "SHARDKEEP_SILENCE_SECONDS"
# A whole group beats at most this often. A beat is two requests, and two operations may overlap.
_BEATS_PER_SECOND = 225
_BEATS_PER_SILENCE = 5
_USUAL_INTERVAL = 2.0
_SHORTEST_INTERVAL = 0.05
# So many processes beat at the same moment.
_BATCH = 32
_MOST_NAMED = 8


class Pace(NamedTuple):
    """The times of one operation's heartbeats, in seconds."""

    # Between two beats of one process.
    interval: float
    # Without a beat, after which a process is taken for dead.
    silence: float
    # Without progress, after which it is taken for stuck.
    patience: float

    @classmethod
    def of(cls, processes: int, timeout: float, silence: float | None = None) -> "Pace":
        """`silence` is the user's limit, if there is one."""
        affordable = processes / _BEATS_PER_SECOND
        silence = silence or max(SILENCE_SECONDS, _BEATS_PER_SILENCE * affordable)
        interval = max(affordable, min(_USUAL_INTERVAL, timeout / 8))
        interval = max(_SHORTEST_INTERVAL, min(interval, silence / _BEATS_PER_SILENCE))
        # Progress shows only in beats, which are written and then read.
        return cls(interval, silence, max(timeout, 3 * interval))


def first_pause(group: ProcessGroup) -> float:
    """How long this process waits with its first beat, so that a large group's are spread out."""
    return group.position // _BATCH * _BATCH / _BEATS_PER_SECOND


def chosen_silence() -> float | None:
    """The limit on silence that the environment sets, if any."""
    if not (text := os.environ.get(_SILENCE_VARIABLE)):
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 1:
        raise MismatchError(f"{_SILENCE_VARIABLE} must be a number from 1 up, not {text!r}")
    return seconds


@dataclasses.dataclass
class _Heartbeat:
    """The last that was heard of one process."""

    beat: int
    phase: str
    round: int
    done: int
    # Whom the process waits for, or None if it is working.
    awaited: list[int] | None
    # By this process's clock, since clocks differ: when it last beat, and last made progress.
    heard: float
    advanced: float


class Heartbeats:
    """Sends this process's heartbeats, and judges the other processes by theirs."""

    def __init__(self, mailbox: Mailbox, group: ProcessGroup) -> None:
        self._mailbox = mailbox.child("heartbeats")
        self._group = group
        self._beats = 0
        self._others: dict[int, _Heartbeat] = {}

    def beat(self, phase: str, round: int, done: int, awaited: list[int] | None) -> None:
        self._beats += 1
        note = [self._beats, phase, round, done, awaited and awaited[:_MOST_NAMED]]
        self._mailbox.write(str(self._group.rank), json.dumps(note).encode())

    def listen(self) -> None:
        if self._group.is_primary:
            notes = {int(rank): note for rank, note in self._mailbox.read_all().items()}
        else:
            note = self._mailbox.read(str(self._group.primary))
            notes = {self._group.primary: note} if note else {}
        now = time.monotonic()
        for rank, note in notes.items():
            beat, phase, round, done, awaited = json.loads(note)
            new = _Heartbeat(beat, phase, round, done, awaited, now, now)
            old = self._others.get(rank)
            if old is not None and old.beat == beat:
                continue
            # Waiting for another is not this process's fault, so it counts as progress.
            if old and awaited is None and (old.phase, old.round, old.done) == (phase, round, done):
                new.advanced = old.advanced
            if rank != self._group.rank:
                self._others[rank] = new

    def expect(self, ranks: Sequence[int]) -> None:
        """Counts silence for `ranks`, which have made the call but may have sent no beat yet."""
        now = time.monotonic()
        for rank in ranks:
            if rank not in self._others:
                self._others[rank] = _Heartbeat(0, "start", 0, 0, None, now, now)

    def unheard(self, ranks: Sequence[int]) -> list[int]:
        """Those of `ranks` that are not known to have made the call."""
        return [rank for rank in ranks if rank not in self._others]

    def silent(self, seconds: float) -> list[int]:
        limit = time.monotonic() - seconds
        return sorted(rank for rank, last in self._others.items() if last.heard < limit)

    def behind(self, round: int, ranks: Sequence[int]) -> list[int]:
        """Those of `ranks` that are not themselves waiting in this round, or all if all are."""

        def has_arrived(last: _Heartbeat | None) -> bool:
            return last is not None and last.round == round and last.awaited is not None

        return [rank for rank in ranks if not has_arrived(self._others.get(rank))] or list(ranks)

    def stuck(self, ranks: Sequence[int], since: float, timeout: float) -> list[int]:
        """Those of `ranks` that have made no progress in `timeout` seconds of a wait."""
        limit = time.monotonic() - timeout
        idle = (r for r in ranks if r not in self._others or self._others[r].advanced < limit)
        return list(idle) if since < limit else []

    def root_cause(self, ranks: list[int]) -> list[int]:
        """`ranks`, or whom the primary waits for if they are just the primary."""
        last = self._others.get(self._group.primary)
        return [r for r in (last and last.awaited) or () if r != self._group.rank] or ranks

    def where(self, ranks: Sequence[int]) -> str:
        if last := self._others.get(ranks[0]):
            return f" (in phase {last.phase!r})"
        return " (it has not made the call, as all must unless `processes=` lists those that do)"
