"""Tells a process that has died between two calls from one that is merely late.

Heartbeats run only within a call. So from its first call on, each process has a thread that waits
for a ping, and sends no request until one comes. It posts a random ticket, waits for the key that
is named after the ticket, and answers by posting a new one.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from shardkeep import _threads
from shardkeep._distributed import at_exit
from shardkeep._distributed.kv_store import RETRY_SECONDS, Coordinator, Mailbox
from shardkeep._errors import PeerError

# Thousands of processes may ping the primary, and one answer serves them all.
_SECONDS_BETWEEN_ANSWERS = 0.2
_LOOKS_PER_SILENCE = 4
# The late ones arrive in the end, so a dead process does get its turn.
_MOST_PINGED = 8


def _ticket_key(rank: int) -> str:
    return f"tickets/{rank}"


def _bell(folder: Mailbox, ticket: bytes) -> Mailbox:
    return folder.child(f"pings/{ticket.decode()}")


class Responder:
    """Answers pings from `start` until the process exits, or leaves the job."""

    def __init__(self, coordinator: Coordinator, folder: Mailbox, rank: int) -> None:
        self._coordinator = coordinator
        self._folder = folder
        self._rank = rank
        self._ticket: bytes | None = None
        # Held by the one thread that answers. Any other that starts meanwhile ends at once.
        self._serving = threading.Lock()
        self._stopping = _threads.Event()

    def start(self) -> None:
        """Does nothing if pings are being answered already."""
        # A thread that came back from its wait during the exit would crash the process.
        if not self._serving.locked() and not _threads.is_exiting():
            at_exit.register(self._stop)
            _threads.try_start(self._serve, "pings-of-shardkeep", daemon=True)

    def _serve(self) -> None:
        if not self._serving.acquire(blocking=False):
            return
        try:
            while self._coordinator.is_connected():
                self._ticket = ticket = secrets.token_hex(8).encode()
                if self._stopping.is_set:
                    return
                next_answer = time.monotonic() + _SECONDS_BETWEEN_ANSWERS
                with contextlib.suppress(PeerError):
                    self._folder.write(_ticket_key(self._rank), ticket)
                    _bell(self._folder, ticket).wait("ping")
                    _bell(self._folder, ticket).remove()
                self._stopping.wait(next_answer - time.monotonic())
        finally:
            self._ticket = None
            self._serving.release()

    def _stop(self) -> None:
        self._stopping.set()
        if (ticket := self._ticket) is not None:
            with contextlib.suppress(PeerError):
                _bell(self._folder, ticket).write("ping", b"")
        if self._serving.acquire(timeout=2 * RETRY_SECONDS):
            self._serving.release()


class _Ping(NamedTuple):
    ticket: bytes
    # By the monotonic clock.
    sent: float


class Pinger:
    """Pings the processes that one operation is waiting for."""

    def __init__(self, folder: Mailbox) -> None:
        self._folder = folder
        self._pings: dict[int, _Ping] = {}
        self._next_look = 0.0

    def silent(self, ranks: Sequence[int], seconds: float) -> list[int]:
        """Those of `ranks` that have left a ping unanswered for `seconds`. Ask at each beat."""
        if (now := time.monotonic()) < self._next_look:
            return []
        self._next_look = now + seconds / _LOOKS_PER_SILENCE
        silent = []
        for rank in ranks[:_MOST_PINGED]:
            # A process that has yet to make its first call has no ticket, and cannot be judged.
            if (ticket := self._folder.read(_ticket_key(rank))) is None:
                continue
            ping = self._pings.get(rank)
            if ping is None or ping.ticket != ticket:
                _bell(self._folder, ticket).write("ping", b"")
                self._pings[rank] = ping = _Ping(ticket, time.monotonic())
            if now >= ping.sent + seconds:
                silent.append(rank)
            self._next_look = min(self._next_look, ping.sent + seconds)
        return silent
