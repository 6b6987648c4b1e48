"""The steps of one run as Orbax's managers see them, with at most one save under way."""

import contextlib
import copy
import dataclasses
import functools
import json
import math
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from shardkeep import _threads
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep._errors import CancelledError, MismatchError, log
from shardkeep._save.job import Job
from shardkeep._save.queue import SaveQueue
from shardkeep._training import removal
from shardkeep.orbax import _options
from shardkeep.orbax._paths import Path
from shardkeep.orbax._run import decisions, preservation
from shardkeep.orbax._run.decisions import DecisionContext, SaveDecisionPolicy
from shardkeep.orbax._run.folder import FolderDeletion, RunFolder
from shardkeep.orbax._run.preservation import PreservationContext, PreservationPolicy
from shardkeep.orbax._run.records import CheckpointInfo, utc

T = TypeVar("T")


class Decision(NamedTuple):
    should_save: bool
    # Whether the pending save is to be given up for this one.
    cancels_pending: bool = False


@dataclasses.dataclass(eq=False)
class Save:
    """One save, from its start until the steps that it makes expire have been deleted."""

    info: CheckpointInfo
    committed: _threads.Future[Any]
    # The run's steps as they are if the save fails.
    fallback: list[CheckpointInfo]
    expired: list[int]
    # It is done after `committed`. Its error is that of the deletions alone.
    tidied: _threads.Future[None]
    # When it began, in nanoseconds from 1970.
    began: int
    # Seconds for which the caller waited for earlier saves.
    waited: float
    # Whether its error is that of a cancellation, and if so whether the commit came first.
    is_cancelled: bool = False
    was_too_late: bool = False
    # The operation that deletes `expired`, and a lock for the thread that sets `tidied`.
    deletion: Operation | None = None
    tidying: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def involves(self, step: int) -> bool:
        return step == self.info.step or step in self.expired


class Run:
    """Decides on saves, starts them, and deletes the steps that they make expire.

    `checkpoints` is a cache, which `save` brings up to date at once: it has the new step, and lacks
    those that are deleted once that step is committed. If the save fails, the cache is put back by
    the call that raises the error, and no sooner. So all processes that make the same calls have
    the same steps, and most policies need no talk between them.

    All of the group call `open`, `decide`, `save`, `cancel` and `delete` together.
    """

    def __init__(
        self,
        folder: RunFolder,
        save_policy: SaveDecisionPolicy,
        preservation_policy: PreservationPolicy,
        *,
        multiprocessing: _options.MultiprocessingOptions,
        timeout: float | None,
        deletes_in_background: bool = False,
    ) -> None:
        self.folder = folder
        self._multiprocessing = multiprocessing
        self._save_policy = save_policy
        self._preservation_policy = preservation_policy
        self._processes = _options.processes(multiprocessing)
        self._timeout = timeout or math.inf
        self._deletes_in_background = deletes_in_background
        # In the order of their saves.
        self.checkpoints: list[CheckpointInfo] = []
        self._pending = SaveQueue()
        # The saves that nobody has waited for to the end, oldest first. The last may be pending.
        self._saves: list[Save] = []
        # No thread may see that a failed save is settled while `checkpoints` still has its step.
        self._settling = threading.Lock()

    @property
    def group(self) -> ProcessGroup:
        return ProcessGroup.of(self._processes)

    @property
    def steps(self) -> list[int]:
        return [info.step for info in self.checkpoints]

    @property
    def is_saving(self) -> bool:
        """Whether a new save would have to wait."""
        if self._deletes_in_background:
            return not all(save.committed.done() for save in self._saves)
        return not all(save.tidied.done() for save in self._saves)

    def open(
        self,
        *,
        create: bool,
        mode: int | None,
        root_metadata: Mapping[str, Any] | None,
        remove_unfinished: bool,
        with_metrics: bool,
        together: bool = True,
    ) -> None:
        """Prepares the folder, and lists it. If not `together`, each process lists for itself."""
        if root_metadata is not None:
            _check_root_metadata(root_metadata)
        is_primary = self.group.is_primary

        def prepare() -> str:
            if create:
                self.folder.create(mode)
            if create and is_primary:
                self.folder.put_back_replaced()
            if remove_unfinished and is_primary:
                self.folder.remove_unfinished()
            if root_metadata is not None:
                self.folder.write_root_metadata(root_metadata)
            steps = [(at.step, at.time.timestamp(), at.metrics) for at in self.folder.steps()]
            # The metrics are the user's, and may be of any type.
            return json.dumps(steps, default=repr)

        group = self.group if together else ProcessGroup.alone()
        with self._operation("opening of a run", group=group) as operation:
            listed = json.loads(operation.from_primary("list", prepare))
        self.checkpoints = [
            CheckpointInfo(step, utc(seconds), metrics if with_metrics else None)
            for step, seconds, metrics in listed
        ]

    def reload(self) -> None:
        """Lists the folder again, in this process alone, as it will be after all saves."""
        running = [save for save in self._saves if not save.tidied.done()]
        found = self.folder.steps()
        for save in running:
            if save is self._saves[-1] and self._pending:
                replaced = [info for info in save.fallback if info.step == save.info.step]
                others = [info for info in found if info.step != save.info.step]
                save.fallback = sorted([*others, *replaced], key=lambda info: info.step)
                found = sorted([*others, save.info], key=lambda info: info.step)
            found = [info for info in found if info.step not in save.expired]
        self.checkpoints = found

    def decide(
        self, step: int, *, is_preempted: bool, replacing: bool = False, sees_pending: bool = True
    ) -> Decision:
        """Asks the policy about `step`. If it is `replacing` one, that counts as not there."""
        earlier = [info for info in self.checkpoints if not (replacing and info.step == step)]
        if earlier and earlier[-1].step >= step:
            return Decision(should_save=False)
        if not decisions.needs_agreement(self._save_policy):
            return self._ask(step, earlier, is_preempted, sees_pending)
        with self._operation("decision on a save", step) as operation:
            own = self._ask(step, earlier, is_preempted, sees_pending)
            return _agree(operation, step, lambda: own)

    def _ask(
        self, step: int, earlier: list[CheckpointInfo], is_preempted: bool, sees_pending: bool
    ) -> Decision:
        cancellations: list[None] = []
        context = DecisionContext(
            is_saving_in_progress=sees_pending and self.is_saving,
            in_progress_step=self._saves[-1].info.step if self._pending else None,
            reached_preemption=is_preempted,
            multiprocessing_options=self._multiprocessing,
            cancel_in_progress_save=lambda: cancellations.append(None),
        )
        now = CheckpointInfo(step, utc(time.time()), None)
        answer = self._save_policy.should_save(now, previous_steps=earlier, context=context)
        return Decision(bool(answer), bool(cancellations))

    def save(
        self,
        step: int,
        metrics: Any,
        job_at: Callable[[Path, float], Job[Any]],
        *,
        decision: Decision,
        called_at: float,
        background: bool,
    ) -> Save:
        """Waits for the previous save, or cancels it if the `decision` says so, and saves a step.

        `job_at` gets the step's path, which may hold other files, and the seconds since
        `called_at`. If the preservation policy raises, the step is still saved, and none deleted.
        """
        if decision.cancels_pending:
            self.cancel()
        self.make_room()
        waited = max(0, time.time() - called_at)
        self.await_step(step)
        info = CheckpointInfo(step, utc(time.time()), _copied(metrics))
        # Under an earlier format's name, a replaced step would otherwise stay beside the new one.
        path = self.folder.path_of(step) if step in self.steps else self.folder.path_to_save(step)
        job = job_at(path, waited)
        tidied = _threads.Future[None]()
        save = Save(
            info, job.future, self.checkpoints, [], tidied, began=time.time_ns(), waited=waited
        )
        try:
            self._pending.start(job, background=background, on_start=lambda: self._note_start(save))
            self._expire(save)
            self._tidy_after(save)
        except BaseException:
            if save in self._saves:
                self._tidy_after(save)
            raise
        return save

    def _note_start(self, save: Save) -> None:
        """Adds the new step to the cache. It runs again if Ctrl-C interrupts it."""
        save.info.time = utc(time.time())
        with self._settling:
            if save not in self._saves:
                self._saves.append(save)
            self.checkpoints = _with(save.fallback, save.info)
        self.folder.with_damaged_metrics.discard(save.info.step)

    def _expire(self, save: Save) -> None:
        with self._operation("choice of the steps to keep", save.info.step) as operation:
            stays = preservation.ask(
                self._preservation_policy, self.checkpoints, PreservationContext()
            )
            expired = [step for step, kept in zip(self.steps, stays, strict=True) if not kept]
            seconds, save.expired = _agree(
                operation,
                save.info.step,
                lambda: (save.info.time.timestamp(), self._deletable(expired, save.info.step)),
            )
        save.info.time = utc(seconds)

    def _deletable(self, expired: list[int], new: int) -> list[int]:
        """Returns the `expired` steps, unless damaged metrics or a stale cache made them expire."""
        expired = [step for step in expired if step not in self.folder.with_damaged_metrics]
        kept = [step for step in self.steps if step not in expired]
        # The cache may have steps that are gone. If it has no others, the run would be left empty.
        if new in expired and kept and not any(map(self.folder.has, kept)):
            log.warning("No step is deleted, since those that were to stay are gone: %s", kept)
            return []
        return expired

    def _tidy_after(self, save: Save) -> None:
        """Sees to it that `tidied` gets set. It runs again if Ctrl-C interrupts it."""
        self.checkpoints = [info for info in self.checkpoints if info.step not in save.expired]
        if save.expired and save.deletion is None:
            # It is made in this thread, so that all processes make their operations in one order.
            save.deletion = self._operation("deletion of old steps", save.info.step)
        tidy = functools.partial(self._tidy, save, self._saves[:-1])
        if save.deletion is None:
            save.committed.add_done_callback(lambda _: tidy())
        elif _threads.is_exiting() or not _threads.try_start(tidy, "shardkeep-retention"):
            tidy()

    def _tidy(self, save: Save, earlier: list[Save]) -> None:
        with save.tidying:
            if save.tidied.done():
                return
            try:
                if save.deletion is not None:
                    with save.deletion as operation:
                        for other in earlier:
                            other.tidied.wait()
                        if save.committed.error() is None:
                            self._remove_expired(operation, save)
            except BaseException as error:
                log.error("Old steps could not be deleted. %s: %s", type(error).__name__, error)
                save.tidied.set_exception(error)
            else:
                save.tidied.set_result(None)

    def _remove_expired(self, operation: Operation, save: Save) -> None:
        self._remove(
            operation, save.expired, lambda: self.folder.plan_expiry(save.expired, self.steps)
        )

    def _remove(
        self,
        operation: Operation,
        steps: Collection[int],
        deletions: Callable[[], list[FolderDeletion]],
    ) -> None:
        def plan() -> Sequence[FolderDeletion]:
            return [*self.folder.plan_sweep(), *deletions()]

        if refusal := removal.remove(operation, f"delete({sorted(steps)})", plan):
            raise refusal

    def delete(self, step: int) -> bool:
        """Returns whether the step was there, once it is gone for all processes."""
        self.await_step(step)
        with self._operation("deletion", step) as operation:
            existed = _agree(operation, step, lambda: self.folder.has(step))
            self._remove(operation, [step], lambda: self.folder.plan_deletion(step))
        self.checkpoints = [info for info in self.checkpoints if info.step != step]
        for save in self._saves:
            save.fallback = [info for info in save.fallback if info.step != step]
        return bool(existed)

    def await_step(self, step: int) -> None:
        """Waits until the step is neither being saved nor being deleted. It raises no error."""
        for save in list(self._saves):
            if save.involves(step):
                (save.tidied if step in save.expired else save.committed).wait()

    def await_commit(self, step: int) -> None:
        """Waits if the step is being saved, and raises the error of that save once."""
        if self._pending and self._saves[-1].info.step == step:
            self._settle_save()

    def make_room(self) -> None:
        """Waits for what a new save must wait for, and raises its error once."""
        # With deletions in the background, one batch of them may go on beside the next save.
        self._settle(self._saves[:-1] if self._deletes_in_background else self._saves[:])

    def wait(self) -> None:
        """Waits for the pending save and all deletions, and raises the error of either once."""
        self._settle(self._saves[:])

    def wait_for(self, save: Save) -> bool:
        """As `wait`, for one save, whose error it raises even if another call has done so.

        Returns False if the save was cancelled.
        """
        save.tidied.wait()
        if self._saves[-1:] == [save]:
            self._settle([save])
        if not save.is_cancelled:
            save.committed.result()
            save.tidied.result()
        return save.was_too_late or not save.is_cancelled

    def check_for_errors(self) -> None:
        """Raises the error of the pending save, if it has failed by now."""
        if self._pending.failure is not None:
            self._settle_save()

    def cancel(self) -> None:
        """Gives up the pending save, unless it is too late for that."""
        last = self._saves[-1:]
        cause = CancelledError("the save was cancelled")

        def stop() -> bool | None:
            """Returns whether it was too late, or None if there was no save to stop."""
            self._pending.abandon(cause)
            if not last or last[0].committed.error() is not cause:
                return None
            # A save fails if it is stopped between its commit and the news of that to the others.
            return self.folder.was_saved_since(last[0].info.step, last[0].began)

        # Only the primary can know whether the commit came first.
        step = last[0].info.step if last else None
        with self._settling, self._operation("cancellation", step) as operation:
            was_too_late = operation.from_primary("cancel", stop)
            if last and was_too_late is not None:
                save = last[0]
                save.is_cancelled = True
                save.was_too_late = was_too_late
                if save.was_too_late:
                    save.fallback = _with(save.fallback, save.info)
        self._settle_save()

    def _settle_save(self) -> None:
        for save in self._saves[-1:]:
            save.committed.wait()
            with self._settling:
                # If several threads have waited, the first may have gone on to the next save.
                if self._saves[-1:] != [save] or not self._pending.holds(save.committed):
                    return
                if save.committed.error() is not None:
                    self.checkpoints = save.fallback
                    save.expired = []
                if save.is_cancelled:
                    self._pending.dismiss()
                else:
                    self._pending.settle()

    def _settle(self, saves: list[Save]) -> None:
        """Settles the pending save, and then the deletions of `saves`."""
        self._settle_save()
        for save in saves:
            error = save.tidied.error()
            with contextlib.suppress(ValueError):
                self._saves.remove(save)
            if error is not None:
                raise error

    def _operation(
        self, kind: str, step: int | None = None, *, group: ProcessGroup | None = None
    ) -> Operation:
        subject = f"{self.folder.name} {step}"
        return Operation(kind, group or self.group, subject=subject, timeout=self._timeout)


def _agree(operation: Operation, step: int, value: Callable[[], T]) -> T:
    """The primary's `value`, once all processes have come here for the same step."""

    def check(steps: list[int]) -> T:
        if len(different := sorted(set(steps))) > 1:
            raise MismatchError(
                f"processes are at different steps: {different[0]} and {different[1]}"
            )
        return value()

    return operation.gather("agree", int(step), check)


def _with(checkpoints: list[CheckpointInfo], new: CheckpointInfo) -> list[CheckpointInfo]:
    return [*(info for info in checkpoints if info.step != new.step), new]


def _copied(metrics: Any) -> Any:
    """A loop may go on to change the dict that it has passed, which must not change a rank."""
    return jax.tree.map(lambda x: copy.copy(x) if isinstance(x, np.ndarray) else x, metrics)


def _check_root_metadata(fields: Mapping[str, Any]) -> None:
    """Every process checks, so that all raise the same error."""
    if not all(isinstance(key, str) for key in dict(fields)):
        raise MismatchError("the keys of a run's metadata must be strings")
    json.dumps(dict(fields))
