"""Heartbeats within one operation, which tell a slow process from a stuck or a dead one.

The primary listens to all others, and they listen to the primary alone.
"""

import dataclasses
import json
import time
from collections.abc import Sequence

from shardkeep._distributed.kv_store import Mailbox

# A process that has been silent for this long is taken for dead.
SILENCE_SECONDS = 20.0
_MOST_NAMED = 8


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

    def __init__(self, mailbox: Mailbox, rank: int, ranks: Sequence[int]) -> None:
        self._mailbox, self._rank, self._primary = mailbox, rank, ranks[0]
        self._beats = 0
        self._others: dict[int, _Heartbeat] = {}

    def beat(self, phase: str, round: int, done: int, awaited: list[int] | None) -> None:
        self._beats += 1
        note = [self._beats, phase, round, done, awaited and awaited[:_MOST_NAMED]]
        self._mailbox.write(f"heartbeat/{self._rank}", json.dumps(note).encode())

    def listen(self) -> None:
        if self._rank == self._primary:
            notes = {int(rank): note for rank, note in self._mailbox.read_all("heartbeat").items()}
        else:
            note = self._mailbox.read(f"heartbeat/{self._primary}")
            notes = {self._primary: note} if note else {}
        now = time.monotonic()
        for rank, note in notes.items():
            beat, phase, round, done, awaited = json.loads(note)
            new, old = (
                _Heartbeat(beat, phase, round, done, awaited, now, now),
                self._others.get(rank),
            )
            if old is not None and old.beat == beat:
                continue
            # Waiting for another is not this process's fault, so it counts as progress.
            if old and awaited is None and (old.phase, old.round, old.done) == (phase, round, done):
                new.advanced = old.advanced
            if rank != self._rank:
                self._others[rank] = new

    def silent(self) -> list[int]:
        limit = time.monotonic() - SILENCE_SECONDS
        return sorted(rank for rank, last in self._others.items() if last.heard < limit)

    def behind(self, round: int, ranks: Sequence[int]) -> list[int]:
        """The first of `ranks`, and the others that are not themselves waiting in this round."""

        def has_arrived(last: _Heartbeat | None) -> bool:
            return last is not None and last.round == round and last.awaited is not None

        return [ranks[0], *(rank for rank in ranks[1:] if not has_arrived(self._others.get(rank)))]

    def stuck(self, ranks: Sequence[int], since: float, timeout: float) -> list[int]:
        """Those of `ranks` that have made no progress in `timeout` seconds of a wait."""
        limit = time.monotonic() - timeout
        idle = (r for r in ranks if r not in self._others or self._others[r].advanced < limit)
        return list(idle) if since < limit else []

    def root_cause(self, ranks: list[int]) -> list[int]:
        """`ranks`, or whom the primary waits for if they are just the primary."""
        last = self._others.get(self._primary)
        return [rank for rank in (last and last.awaited) or () if rank != self._rank] or ranks

    def where(self, ranks: Sequence[int]) -> str:
        last = self._others.get(ranks[0])
        return f" (in phase {last.phase!r})" if last else " (it has not made the call, as all must)"
