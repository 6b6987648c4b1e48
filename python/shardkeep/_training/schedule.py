"""When a training loop saves, decided so that all processes pick the same step.

Saves by step count need no talk. For those by the clock or by a signal, a process asks for a vote:
each says how far its loop is and holds it there, and all save one step past the furthest. Between
votes a loop pays for a lock and a few comparisons.
"""

import enum
import functools
import json
import math
import operator
import os
import threading
import time
from collections.abc import Collection
from typing import Any

from shardkeep import _jax_private, _threads
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep._errors import CheckpointError
from shardkeep._training import preemption, sigterm
from shardkeep._training.minutes import Agreement, Minutes
from shardkeep._training.voter import Voter


class Reason(enum.Flag):
    """Why the loops of all processes must act at one step."""

    CLOCK = enum.auto()
    SIGTERM = enum.auto()
    # From JAX's preemption service.
    NOTICE = enum.auto()
    # A background save failed. A process that raised it alone would leave the others waiting.
    FAILURE = enum.auto()


_NOTHING = Reason(0)
_PREEMPTION = Reason.SIGTERM | Reason.NOTICE
# JAX hears of SIGTERM too, and its notice follows a few steps later. One save answers both.
_has_answered_sigterm = False


class Schedule:
    """Says which steps are due. It saves nothing itself.

    The loop's thread asks `wants` at each step, and brackets a save with `take` and
    `restart_clock`. Each new step is one tick. News arrives as flags, which the signal handler and
    the save's thread set without a lock: `has_unanswered_signal` and `has_unraised_failure`.
    News then becomes an entry in `_due`, which names the tick at which to act on it.

    In one process, the loop's thread does that at its next tick. In a job, a voter's thread in
    each process does it, from the first tick until `close`. It holds `_lock` for one round of a
    vote, so that the loop cannot pass the tick that the vote will pick.
    """

    def __init__(
        self,
        series: str,
        *,
        every: int | None,
        every_seconds: float | None,
        max_overhead: float | None,
        timeout: float,
        processes: Collection[int] | None,
        handle_sigterm: bool,
        has_local_steps: bool = False,
    ) -> None:
        self._series, self._timeout, self._processes = series, timeout, processes
        self._every, self._handles_sigterm = every, handle_sigterm
        self._period, self._max_overhead = every_seconds or math.inf, max_overhead
        self._is_watching = bool(every or every_seconds or max_overhead or has_local_steps)
        if self._is_watching:
            self._listen()
        else:
            # It may be only for reading, so it leaves SIGTERM alone until a loop asks it.
            self._every = 1
        # By the monotonic clock. With `max_overhead` the first save is what measures the stall.
        self._next_time = time.monotonic() + (0 if max_overhead else self._period)
        # From `take` to `restart_clock`.
        self._is_clock_stopped = False
        # The latest save. The clock calls for no other until it is done.
        self.saving: _threads.Future[Any] | None = None
        self.has_unanswered_signal = False
        self.has_unraised_failure = False
        # While this is set, SIGTERM ends the process as it would without a schedule.
        self.yields_to_sigterm = False

        # The vote holds this lock, and with it the loop.
        self._lock = threading.Lock()
        # The latest step asked about, and its place among them: steps may skip or go back.
        self._step: int | None = None
        self._tick = -1
        # What has been agreed, and for which tick.
        self._due: list[tuple[int, Reason]] = []
        self._failure: CheckpointError | None = None
        self._voter: Voter | None = None
        # After JAX's notice, either JAX picks the step, or the primary's watch calls for a vote.
        self._can_jax_pick = True
        self._notice_watch: preemption.NoticeWatch | None = None
        self._pid = os.getpid()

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
            return bool(self._due) and bool(self._reached() & ~Reason.FAILURE)

    def take(self, step: int) -> bool:
        """Notes that `step` is being saved, and returns whether that is for preemption."""
        global _has_answered_sigterm
        with self._lock:
            if self._is_watching and step != self._step:
                self._advance(step)
            self._is_clock_stopped = True
            taken = self._take(Reason.CLOCK | _PREEMPTION)
        if taken and (minutes := self._minutes) is not None:
            minutes.note_start(self._tick)
        if Reason.SIGTERM in taken:
            _has_answered_sigterm = True
        return bool(taken & _PREEMPTION)

    def take_failure(self) -> bool:
        """Whether all processes raise a failed save's error at the step last asked about."""
        if not self._due:
            return False
        with self._lock:
            return bool(self._take(Reason.FAILURE))

    def _reached(self) -> Reason:
        reached = _NOTHING
        for tick, reason in self._due:
            reached |= reason if tick <= self._tick else _NOTHING
        return reached

    def _take(self, reasons: Reason) -> Reason:
        taken = self._reached() & reasons
        left = ((t, reason & ~reasons if t <= self._tick else reason) for t, reason in self._due)
        self._due = [(tick, reason) for tick, reason in left if reason]
        return taken

    def restart_clock(self, began: float, stall: float) -> None:
        """After a save that held the loop from `began` for `stall` seconds."""
        share = stall / self._max_overhead if self._max_overhead else math.inf
        self._next_time = began + min(self._period, share)
        self._is_clock_stopped = False
        if (minutes := self._minutes) is not None:
            tick = self._tick
            if self.saving is None:
                minutes.note_end(tick)
            else:
                self.saving.add_done_callback(lambda _: minutes.note_end(tick))

    def note_preemption_saved(self) -> None:
        """After the save for a preemption has been committed. JAX may now hear of the signal."""
        if self._notice_watch is not None:
            self._notice_watch.note_answer()
        sigterm.tell_jax()

    @property
    def _minutes(self) -> Minutes | None:
        return None if self._voter is None else self._voter.minutes

    def close(self) -> None:
        """Gives SIGTERM back, and ends the voter's thread."""
        sigterm.ignore(self._on_signal)
        if self._voter is not None and os.getpid() == self._pid:
            self._voter.close()

    def _listen(self) -> None:
        if self._handles_sigterm:
            sigterm.listen(self._on_signal)

    def _on_signal(self) -> sigterm.Answer:
        self.has_unanswered_signal = True
        if self.yields_to_sigterm:
            return sigterm.Answer.NOTHING
        # No loop may ever ask this schedule, while other code is waiting for JAX's notice.
        return sigterm.Answer.TIME if self._step is None else sigterm.Answer.TIME_TO_SAVE

    def _has_news(self, keeps_time: bool) -> bool:
        is_time = keeps_time and not self._is_clock_stopped and time.monotonic() >= self._next_time
        is_time = is_time and not self._due and (self.saving is None or self.saving.done())
        return is_time or self.has_unanswered_signal or self.has_unraised_failure

    def _take_news(self, keeps_time: bool) -> Reason:
        news = _NOTHING
        if self.has_unanswered_signal:
            news, self.has_unanswered_signal = news | Reason.SIGTERM, False
        if self.has_unraised_failure:
            news, self.has_unraised_failure = news | Reason.FAILURE, False
        return news | Reason.CLOCK if self._has_news(keeps_time) else news

    def _advance(self, step: int) -> None:
        if self._step is None:
            self._start(step)
        self._step, self._tick = step, self._tick + 1
        # Ctrl-C may have kept the last step from reaching `restart_clock`.
        self._is_clock_stopped = False
        if not _has_answered_sigterm:
            self._heed_jax()
        if self._voter is None and self._has_news(keeps_time=True):
            self._due.append((self._tick, self._take_news(keeps_time=True)))

    def _heed_jax(self) -> None:
        if self._can_jax_pick:
            if _jax_private.reached_preemption(self._tick):
                self._due.append((self._tick, Reason.NOTICE))
        elif self._notice_watch is not None and self._notice_watch.has_news():
            self.has_unanswered_signal = True

    def _start(self, step: int) -> None:
        # While steps count up by one they equal the ticks, as callers of JAX's own check expect.
        self._tick, self._is_watching = step - 1, True
        self._listen()
        group = ProcessGroup.of(self._processes)
        self._can_jax_pick = preemption.can_jax_pick_a_step(group)
        if not self._can_jax_pick and group.is_primary and _jax_private.distributed_state():
            self._notice_watch = preemption.NoticeWatch(self._series, group)
        if group.size > 1:
            self._voter = Voter(
                self._series,
                group,
                self._timeout,
                has_news=functools.partial(self._has_news, keeps_time=group.is_primary),
                cast=self._vote,
                on_failure=self._note_failure,
            )
            if (agreement := self._voter.start()) is not None:
                self._due.append((agreement.tick, Reason(agreement.reasons)))

    def _vote(self, operation: Operation) -> None:
        def count(ballots: list[bytes]) -> bytes:
            ticks, reasons = zip(*map(json.loads, ballots), strict=True)
            agreement = Agreement(max(ticks) + 1, functools.reduce(operator.or_, reasons))
            is_for_a_save = bool(Reason(agreement.reasons) & ~Reason.FAILURE)
            if is_for_a_save and (minutes := self._minutes) is not None:
                minutes.note_agreement(agreement)
            return json.dumps(agreement).encode()

        with self._lock:
            news = self._take_news(keeps_time=operation.is_primary)
            try:
                ballot = json.dumps([self._tick, news.value]).encode()
                tick, reasons = json.loads(operation.decide("vote", ballot, count))
            except CheckpointError:
                if Reason.SIGTERM in news:
                    self.has_unanswered_signal = True
                raise
            if reasons:
                self._due.append((tick, Reason(reasons)))

    def _note_failure(self, error: CheckpointError) -> None:
        self._failure = error
