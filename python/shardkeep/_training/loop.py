"""Joins a schedule to a step manager: what a training loop's calls at each step do."""

import concurrent.futures
import functools
import time
import weakref
from collections.abc import Mapping
from typing import Any

from shardkeep import _arguments, _threads
from shardkeep._errors import MismatchError, is_absent, log
from shardkeep._save import stall
from shardkeep._save.driver import SaveReport
from shardkeep._save.queue import QueuedSave, start_together
from shardkeep._save.snapshot import Snapshot
from shardkeep._training.local.manager import LocalStepManager
from shardkeep._training.manager import StepManager
from shardkeep._training.schedule import Schedule


class Loop:
    """`Checkpointer` documents the calls. The schedule is closed when this is collected."""

    def __init__(self, manager: StepManager, schedule: Schedule) -> None:
        self._manager, self._schedule = manager, schedule
        self._local = manager if isinstance(manager, LocalStepManager) else None
        # The step that `should_save` has just found due by `local_every` alone.
        self._due_only_locally: int | None = None
        # Whether the processes have agreed to raise a failure, and have left that to `save`.
        self._owes_failure = False
        self._preempted = self._has_shown_preemption = self._has_warned_of_preemption = False
        self._release = weakref.finalize(self, schedule.close)

    @property
    def preempted(self) -> bool:
        if self._preempted:
            self._has_shown_preemption, self._schedule.yields_to_sigterm = True, False
        return self._preempted

    def should_save(self, step: int) -> bool:
        step, self._due_only_locally = self._begin_step(step), None
        failure = self._manager.failure
        if failure is not None and self._manager.group.size == 1:
            self._manager.settle()
        due = self._is_due(step)
        # Processes raise a failure at a step that they have voted on, unless one is not there to
        # vote. At a step that is due they all leave it to `save`, and so stay in step.
        is_agreed = self._schedule.take_failure()
        if due:
            return True
        if failure is not None and is_absent(failure):
            self._manager.settle()
        if self._local is not None and self._local.is_due_locally(step):
            self._due_only_locally = step
            self._owes_failure |= is_agreed
            return True
        if is_agreed:
            self._manager.settle()
        return False

    def save(
        self,
        step: int,
        tree: Any,
        metrics: Mapping[str, Any] | None,
        metadata: Mapping[Any, Any] | None,
    ) -> concurrent.futures.Future[SaveReport]:
        step = self._begin_step(step)
        local = self._local
        began = time.monotonic()
        stopwatch = stall.Stopwatch()
        due_only_locally, self._due_only_locally = self._due_only_locally, None
        owes_failure, self._owes_failure = self._owes_failure, False
        if local is not None and step == due_only_locally:
            saving = local.save_locally(step, tree, metrics, metadata)
            if local.group.size > 1:
                schedule = self._schedule
                saving.add_done_callback(lambda _: _call_vote(schedule, local.failure))
            if owes_failure:
                local.settle()
            return saving

        is_preemption = self._schedule.take(step)
        snapshot = Snapshot(tree)
        beside: list[QueuedSave] = []
        try:
            if local is not None and (is_preemption or local.needs_local_copy(step)):
                try:
                    beside.append(local.local_save(step, snapshot, metrics, metadata))
                    if is_preemption or not local.is_ready_to_save:
                        # With a snapshot of its own, nothing about `directory` can hold it up.
                        start_together(beside)
                        beside.clear()
                        snapshot = Snapshot(tree, snapshot.id)
                except BaseException as error:
                    local.decline(error)
                    raise
            earlier_failure = self._settle_before_save(is_preemption)
            future = self._manager.save(
                step, snapshot, metrics, metadata, waited=stopwatch.stall(), beside=beside
            )
            self._schedule.saving = future
            if self._manager.group.size > 1:
                vote = functools.partial(_vote_on_failure, self._schedule, self._manager, future)
                future.add_done_callback(vote)
            if is_preemption:
                self._answer_preemption()
        except BaseException as error:
            for save in beside:
                save.give_up(error)
            if is_preemption:
                self._schedule.has_unanswered_signal = True
            raise
        finally:
            self._schedule.restart_clock(began, time.monotonic() - began - stopwatch.computing())
        if earlier_failure is not None:
            raise earlier_failure
        if is_preemption:
            # The loop is about to end, so an error of `on_save` has no later call to wait for.
            self._manager.settle()
        return future

    def close(self) -> None:
        """Gives SIGTERM back."""
        self._release()
        if self._schedule.has_unanswered_signal:
            self._preempted = True

    def _begin_step(self, step: int) -> int:
        """Checks that the loop may go on to `step`, and returns it as an `int`."""
        if self._manager.is_inherited:
            raise MismatchError("a forked process must make a Checkpointer of its own to save")
        if self._manager.is_in_callback:
            raise MismatchError("on_save cannot start another save")
        if not self._release.alive:
            raise MismatchError("this Checkpointer is closed")
        step = step if type(step) is int and step >= 0 else _arguments.whole("step", step, 0)
        if self._schedule.yields_to_sigterm and step != self._manager.current:
            self._warn_of_unread_preemption()
        return step

    def _is_due(self, step: int) -> bool:
        if not self._schedule.wants(step):
            return False
        if step != self._manager.current:
            return True
        # The step is already there, as when a loop resumes with the one that it restored.
        if self._schedule.take(step):
            self._answer_preemption()
        self._schedule.restart_clock(time.monotonic(), 0.0)
        return False

    def _settle_before_save(self, is_preemption: bool) -> Exception | None:
        """Raises the previous save's error, or returns it if the next save must start first."""
        try:
            self._manager.settle()
        except Exception as error:
            if is_absent(error):
                # No save can succeed without the process that is dead or stuck.
                self._manager.decline(error)
                raise
            if self._manager.group.size == 1 and not is_preemption:
                raise
            # Other processes may have had this error earlier, and be saving now.
            return error
        return None

    def _answer_preemption(self) -> None:
        if self._local is not None:
            self._local.settle_local()
        self._manager.settle_save()
        self._preempted = True
        self._schedule.note_preemption_saved()
        self._schedule.yields_to_sigterm = not self._has_shown_preemption

    def _warn_of_unread_preemption(self) -> None:
        if not self._has_warned_of_preemption:
            self._has_warned_of_preemption = True
            log.warning(
                "The job was told to stop and has saved, but the loop goes on. End it when"
                " `ckpt.preempted` is true. Another SIGTERM will not be held back for a save."
            )


def _vote_on_failure(
    schedule: Schedule, manager: StepManager, saving: _threads.Future[SaveReport], _: object
) -> None:
    _call_vote(schedule, saving.error() or manager.failure)


def _call_vote(schedule: Schedule, error: BaseException | None) -> None:
    """With other processes, a failure of a save or of `on_save` is raised at an agreed step."""
    if error is not None and not is_absent(error):
        schedule.has_unraised_failure = True
