"""When a training loop saves, decided so that all processes pick the same step.

Saves by step count need no talk. For those by the clock or by a signal, a process asks for a vote:
each says how far its loop is and holds it there, and all save one step past the furthest. Between
votes a loop pays for a lock and a few comparisons.
"""

import enum
import functools
import math
import operator
import os
import threading
import time
from typing import Any, NamedTuple, Self

from shardkeep import _arguments, _threads
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep._errors import CheckpointError, MismatchError
from shardkeep._training.failures import FailureState
from shardkeep._training.minutes import Agreement, Minutes
from shardkeep._training.open_run import OpenRun
from shardkeep._training.preemption import Preemption
from shardkeep._training.voter import Voter


class Intervals(NamedTuple):
    """The arguments of `Checkpointer` that say how often it saves to `directory`."""

    every: int | None
    every_seconds: float | None
    max_overhead: float | None

    def checked(self) -> Self:
        every = None if self.every is None else _arguments.whole("every", self.every, 1)
        if self.every_seconds is not None:
            _arguments.positive("every_seconds", self.every_seconds)
        share = self.max_overhead
        if share is not None and _arguments.positive("max_overhead", share) >= 1:
            raise MismatchError(f"max_overhead is a share of wall time below 1, not {share}")
        return self._replace(every=every)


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


class Schedule:
    """Says which steps are due. It saves nothing itself.

    The loop's thread asks `wants` at each step, and brackets a save with `take` and
    `restart_clock`. Each new step is one tick. News comes from the clock, the `Preemption` and the
    run's `Failures`, and becomes an entry in `_due`, which names the tick at which to act on it.

    In one process, the loop's thread does that at its next tick. In a job, a voter's thread in
    each process does it, from the first tick until `close`. It holds `_lock` for one round of a
    vote, so that the loop cannot pass the tick that the vote will pick.
    """

    def __init__(
        self, run: OpenRun, intervals: Intervals, preemption: Preemption, *, has_local_steps: bool
    ) -> None:
        # It keeps no `run`, since `on_save` may refer to the `Checkpointer`, which could then
        # never be collected.
        self._name = run.place.name
        self._timeout = _arguments.seconds(run.options.timeout)
        self._processes = run.options.processes
        self._failures = run.failures
        self._preemption = preemption
        self._every = intervals.every
        self._period = intervals.every_seconds or math.inf
        self._max_overhead = intervals.max_overhead
        self._is_watching = any(intervals) or has_local_steps
        if self._is_watching:
            preemption.listen()
        else:
            # It may be an evaluator's, so it leaves SIGTERM alone until a loop asks about a step.
            self._every = 1
        # By the monotonic clock. With `max_overhead` the first save is what measures the stall.
        self._next_time = time.monotonic() + (0 if self._max_overhead else self._period)
        # From `take` to `restart_clock`.
        self._is_clock_stopped = False
        # The latest save. The clock calls for no other until it is done.
        self.saving: _threads.Future[Any] | None = None

        # The vote holds this lock, and with it the loop.
        self._lock = threading.Lock()
        # The latest step asked about, and its place among them: steps may skip or go back.
        self._step: int | None = None
        self._tick = -1
        # What has been agreed, and for which tick.
        self._due: list[tuple[int, Reason]] = []
        self._voter: Voter | None = None
        self._vote_error: CheckpointError | None = None
        self._pid = os.getpid()

    def wants(self, step: int) -> bool:
        """Whether `step` is to be saved. Asking again gives the same answer, until it is."""
        with self._lock:
            if step != self._step:
                self._advance(step)
            if (error := self._vote_error) is not None:
                self._vote_error = None
                raise error
            if self._every is not None and step % self._every == 0:
                return True
            return bool(self._due) and bool(self._reached() & ~Reason.FAILURE)

    def take(self, step: int) -> bool:
        """Notes that `step` is being saved, and returns whether that is for preemption."""
        with self._lock:
            if self._is_watching and step != self._step:
                self._advance(step)
            self._is_clock_stopped = True
            taken = self._take(Reason.CLOCK | _PREEMPTION)
        if taken and (minutes := self._minutes) is not None:
            minutes.note_start(self._tick)
        if Reason.SIGTERM in taken:
            Preemption.has_answered_sigterm = True
        return bool(taken & _PREEMPTION)

    def take_failure(self) -> bool:
        """Whether all processes raise a failed save's error at the step last asked about."""
        if not self._due:
            return False
        with self._lock:
            return bool(self._take(Reason.FAILURE))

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

    def close(self) -> None:
        """Gives SIGTERM back, and ends the voter's thread."""
        self._preemption.stop_listening()
        if self._voter is not None and os.getpid() == self._pid:
            self._voter.close()
        # The processes may have agreed on a step that the loop never reached.
        if any(reason & _PREEMPTION for _, reason in self._due):
            self._preemption.is_requested = True

    @property
    def _minutes(self) -> Minutes | None:
        return None if self._voter is None else self._voter.minutes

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

    def _is_time(self) -> bool:
        if self._is_clock_stopped or self._due or time.monotonic() < self._next_time:
            return False
        return self.saving is None or self.saving.done()

    def _wants_vote(self, *, keeps_time: bool) -> bool:
        if self._preemption.is_requested or self._failures.state is FailureState.FOUND:
            return True
        return keeps_time and self._is_time()

    def _take_news(self, *, keeps_time: bool) -> Reason:
        news = Reason.CLOCK if keeps_time and self._is_time() else _NOTHING
        if self._preemption.is_requested:
            self._preemption.is_requested = False
            news |= Reason.SIGTERM
        return news

    def _advance(self, step: int) -> None:
        if self._step is None:
            self._start(step)
        self._step = step
        self._tick += 1
        # Ctrl-C may have kept the last step from reaching `restart_clock`.
        self._is_clock_stopped = False
        if self._preemption.ask_jax(self._tick):
            self._due.append((self._tick, Reason.NOTICE))
        if self._voter is None and (news := self._take_news(keeps_time=True)):
            self._due.append((self._tick, news))

    def _start(self, step: int) -> None:
        # While steps count up by one they equal the ticks, as callers of JAX's own check expect.
        self._tick = step - 1
        self._is_watching = True
        group = ProcessGroup.of(self._processes)
        self._preemption.start(self._name, group)
        if group.size > 1:
            self._voter = Voter(
                self._name,
                group,
                self._timeout,
                has_news=functools.partial(self._wants_vote, keeps_time=group.is_primary),
                cast=self._vote,
                on_failure=self._note_vote_error,
            )
            if (agreement := self._voter.start()) is not None:
                self._due.append((agreement.tick, Reason(agreement.reasons)))

    def _vote(self, operation: Operation) -> None:
        with self._lock:
            news = self._take_news(keeps_time=operation.is_primary)
            if self._failures.announce():
                news |= Reason.FAILURE
            try:
                tick, reasons = operation.gather("vote", (self._tick, news), self._count)
            except CheckpointError:
                if Reason.SIGTERM in news:
                    self._preemption.is_requested = True
                raise
            if reasons:
                self._due.append((tick, reasons))

    def _count(self, ballots: list[tuple[int, Reason]]) -> tuple[int, Reason]:
        tick = max(tick for tick, _ in ballots) + 1
        reasons = functools.reduce(operator.or_, (news for _, news in ballots))
        if reasons & ~Reason.FAILURE and (minutes := self._minutes) is not None:
            minutes.note_agreement(Agreement(tick, reasons.value))
        return tick, reasons

    def _note_vote_error(self, error: CheckpointError) -> None:
        self._vote_error = error
