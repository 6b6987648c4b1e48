"""Joins a schedule to a saver: what a training loop's calls at each step do."""

import concurrent.futures
import time
import weakref

from shardkeep import _arguments
from shardkeep._errors import MismatchError
from shardkeep._save import stall
from shardkeep._save.driver import SaveReport
from shardkeep._training.failures import FailureState
from shardkeep._training.open_run import OpenRun
from shardkeep._training.preemption import Preemption
from shardkeep._training.saver import NewStep, Saver
from shardkeep._training.schedule import Intervals, Schedule


class Loop:
    """`Checkpointer` documents the calls. The schedule is closed when this is collected."""

    def __init__(
        self, run: OpenRun, saver: Saver, intervals: Intervals, preemption: Preemption
    ) -> None:
        self._run = run
        self._saver = saver
        self._preemption = preemption
        self._schedule = Schedule(
            run, intervals, preemption, has_local_steps=saver.local is not None
        )
        # The step that `should_save` has just found due by `local_every` alone.
        self._due_only_locally: int | None = None
        self._release = weakref.finalize(self, self._schedule.close)

    def should_save(self, step: int) -> bool:
        step = self._begin_step(step)
        self._due_only_locally = None
        failure = self._run.failures.state
        if failure is not FailureState.NONE and self._run.group.size == 1:
            self._saver.settle()
        # Processes raise a failure at a step that they have voted on, unless one is not there to
        # vote. At a step that is due they all leave it to `save`, and so stay in step.
        if self._is_due(step):
            return True
        if failure is FailureState.PEER_ABSENT:
            self._saver.settle()
        if (local := self._saver.local) is not None and local.is_due(step):
            self._due_only_locally = step
            return True
        if self._schedule.take_failure():
            self._saver.settle()
        return False

    def save(self, step: NewStep) -> concurrent.futures.Future[SaveReport]:
        step = step._replace(number=self._begin_step(step.number))
        is_only_local = step.number == self._due_only_locally
        self._due_only_locally = None
        is_time_to_raise = self._schedule.take_failure()
        if not is_only_local:
            return self._save_durably(step)
        future = self._saver.save_locally(step)
        if is_time_to_raise:
            self._saver.settle()
        return future

    def close(self) -> None:
        """Gives SIGTERM back."""
        self._release()
        self._preemption.note_close()

    def _begin_step(self, step: int) -> int:
        """Checks that the loop may go on to `step`, and returns it as an `int`."""
        if self._run.is_inherited:
            raise MismatchError("a forked process must make a Checkpointer of its own to save")
        if self._run.callbacks.is_running_here:
            raise MismatchError("on_save cannot start another save")
        if not self._release.alive:
            raise MismatchError("this Checkpointer is closed")
        step = step if type(step) is int and step >= 0 else _arguments.whole("step", step, 0)
        if step != self._saver.current:
            self._preemption.note_next_step()
        return step

    def _is_due(self, step: int) -> bool:
        if not self._schedule.wants(step):
            return False
        if step != self._saver.current:
            return True
        # The step is already there, as when a loop resumes with the one that it restored.
        if self._schedule.take(step):
            self._answer_preemption()
        self._schedule.restart_clock(time.monotonic(), 0.0)
        return False

    def _save_durably(self, step: NewStep) -> concurrent.futures.Future[SaveReport]:
        began = time.monotonic()
        stopwatch = stall.Stopwatch()
        is_preemption = self._schedule.take(step.number)
        earlier_error = None
        try:
            future, earlier_error = self._saver.save(step, is_urgent=is_preemption)
            self._schedule.saving = future
            if is_preemption:
                self._answer_preemption()
        except BaseException:
            self._run.failures.put_back(earlier_error)
            if is_preemption:
                # The next step must answer it.
                self._preemption.is_requested = True
            raise
        finally:
            self._schedule.restart_clock(began, time.monotonic() - began - stopwatch.computing())
        if earlier_error is not None:
            raise earlier_error
        if is_preemption:
            # The loop is about to end, so an error of `on_save` has no later call to wait for.
            self._saver.settle()
        return future

    def _answer_preemption(self) -> None:
        self._saver.settle_local()
        self._saver.settle_save()
        self._preemption.note_saved()
