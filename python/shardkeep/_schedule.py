"""When a training loop saves, decided so that all processes pick the same step.

Saves by step count need no talk. For those by the clock or by a signal, a process asks for a vote:
each says how far its loop is and holds it there, and all save one step past the furthest. Between
votes a loop pays for a lock and a few comparisons.
"""

import contextlib
import json
import math
import os
import threading
import time

from shardkeep import _jax_private, _sigterm
from shardkeep._errors import CheckpointError, MismatchError, PeerError
from shardkeep._mailbox import Mailbox, next_mailbox
from shardkeep._operation import Operation, place_in_job


class Schedule:
    def __init__(
        self,
        series: str,
        every: int | None,
        every_seconds: float | None,
        max_overhead: float | None,
        timeout: float,
    ) -> None:
        self._series, self._timeout = series, timeout
        self._every = every
        self._period, self._max_overhead = every_seconds or math.inf, max_overhead
        if every or every_seconds or max_overhead:
            _sigterm.listen(self._on_signal)
        else:
            # It may be only for reading, so it leaves SIGTERM alone until a loop asks it.
            self._every = 1
        # By the monotonic clock. With `max_overhead` the first save is what measures the stall.
        self._next_time = time.monotonic() + (0 if max_overhead else self._period)
        self.is_saving = False
        self.has_unanswered_signal = False

        # The vote holds this lock, and with it the loop.
        self._lock = threading.Lock()
        # The latest step asked about, and its place among them: steps may skip or go back.
        self._step: int | None = None
        self._tick = -1
        # The ticks at which saves are due, each with whether it is for preemption.
        self._due: list[tuple[int, bool]] = []
        self._failure: CheckpointError | None = None
        self._voter: threading.Thread | None = None
        self._closed, self._pid = threading.Event(), os.getpid()

    def wants(self, step: int) -> bool:
        """Whether `step` is to be saved. Asking again gives the same answer, until it is."""
        with self._lock:
            if step != self._step:
                self._advance(step)
            if self._failure is not None:
                failure, self._failure = self._failure, None
                raise failure
            if self._every is not None and step % self._every == 0:
                return True
            return bool(self._due) and any(tick <= self._tick for tick, _ in self._due)

    def take(self, step: int) -> bool:
        """Notes that `step` is being saved, and returns whether that is for preemption."""
        with self._lock:
            if self._step is not None and step != self._step:
                self._advance(step)
            preempted = any(flag for tick, flag in self._due if tick <= self._tick)
            self._due = [(tick, flag) for tick, flag in self._due if tick > self._tick]
            self._next_time = math.inf
        return preempted

    def restart_clock(self, began: float, stall: float) -> None:
        """After a save that held the loop from `began` for `stall` seconds."""
        share = stall / self._max_overhead if self._max_overhead else math.inf
        self._next_time = began + min(self._period, share)

    def close(self) -> None:
        _sigterm.ignore(self._on_signal)
        if os.getpid() == self._pid:
            self._closed.set()
            if self._voter and self._voter is not threading.current_thread():
                self._voter.join()

    def _on_signal(self) -> None:
        self.has_unanswered_signal = True

    def _is_time(self) -> bool:
        return time.monotonic() >= self._next_time and not self.is_saving and not self._due

    def _advance(self, step: int) -> None:
        if self._step is None:
            self._start(step)
        self._step, self._tick = step, self._tick + 1
        if _jax_private.reached_preemption(self._tick):
            self._due.append((self._tick, True))
        if self._voter is None and (self.has_unanswered_signal or self._is_time()):
            self._due.append((self._tick, self.has_unanswered_signal))
            self.has_unanswered_signal = False

    def _start(self, step: int) -> None:
        # While steps count up by one they equal the ticks, as callers of JAX's own check expect.
        self._tick = step - 1
        _sigterm.listen(self._on_signal)
        if place_in_job()[1] > 1:
            mailbox = next_mailbox("schedule", self._series)
            self._voter = threading.Thread(
                target=self._serve, args=[mailbox], name="shardkeep-schedule", daemon=True
            )
            self._voter.start()

    def _serve(self, mailbox: Mailbox) -> None:
        """Calls and attends votes, until this or another process closes."""
        (rank, processes), votes = place_in_job(), 0
        # The coordinator gets no more than a few thousand of these requests a second.
        pause = max(0.05, processes / 2000)
        with contextlib.suppress(PeerError):
            try:
                while not self._closed.wait(pause):
                    if self.has_unanswered_signal or (rank == 0 and self._is_time()):
                        mailbox.write("votes", b"%d" % (votes + 1))
                    if int(mailbox.read("votes") or 0) > votes:
                        votes += 1
                        if not self._vote():
                            return
                # The others' loops have no step left that this one could still save with them.
                with self._operation() as last:
                    last.shared(MismatchError("closed"))
            finally:
                mailbox.leave(processes)

    def _operation(self) -> Operation:
        return Operation("vote on the next save", series=self._series, timeout=self._timeout)

    def _vote(self) -> bool:
        """Returns False if another process has closed."""

        def count(ballots: list[bytes]) -> bytes:
            ticks, signals = zip(*map(json.loads, ballots), strict=True)
            return json.dumps([max(ticks) + 1, any(signals)]).encode()

        with self._lock:
            signalled, self.has_unanswered_signal = self.has_unanswered_signal, False
            try:
                with self._operation() as operation:
                    ballot = json.dumps([self._tick, signalled]).encode()
                    tick, preempted = json.loads(operation.decide("vote", ballot, count))
                self._due.append((tick, preempted))
            except (MismatchError, PeerError) as error:
                self.has_unanswered_signal |= signalled
                if isinstance(error, MismatchError):
                    return False
                self._failure = error
        return True
