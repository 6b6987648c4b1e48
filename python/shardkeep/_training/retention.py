"""Deletes the steps that no policy keeps, in the background."""

import contextlib
import threading
import time
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

from shardkeep import _engine, _threads
from shardkeep._display import activity
from shardkeep._errors import CheckpointError, NotFoundError, log
from shardkeep._training.expiry import Expiry, Plan
from shardkeep._training.failures import Failures
from shardkeep._training.policies import Policy
from shardkeep._training.steps.place import Place, SavedStep
from shardkeep._training.steps.summaries import StepRecord

# How long another process waits for the primary to delete a step that it may have kept.
_SECONDS_TO_DELETE = 5.0
# A run that keeps all steps is tidied each time that it has grown by one part in this many. A look
# at every step after each save would cost the square of its length.
_GROWTH_PARTS = 16


class _Save(NamedTuple):
    step: int
    future: _threads.Future[Any]


class _Deletion(NamedTuple):
    step: int
    ended: _threads.Event


class Retention:
    """Applies `keep` to a run after each save. None keeps all steps, and only reclaims debris.

    In the primary process, the loop's thread starts each save inside `sparing` and hands it to
    `follow`. A thread of its own waits for those saves and then makes one pass for all of them, so
    passes never queue up behind quick saves. That thread ends when no save is left, and the
    interpreter waits for it at exit. A pass neither counts nor deletes a step whose save began
    after those that it follows. What it cannot remove is logged, and tried again in the next.

    `Expiry` plans each pass, and the place deletes. Other processes delete nothing, but work out
    the same plan to know which steps are left.
    """

    def __init__(
        self,
        place: Place,
        keep: Sequence[Policy] | None,
        ignored: Container[int],
        failures: Failures,
    ) -> None:
        self._place = place
        self._ignored = ignored
        self._expiry = None if keep is None else Expiry(place, keep, failures)
        self._has_warned_of_rollback = False
        # In another process: the last step whose commit has made the primary start a pass.
        self._last_saved: int | None = None

        self._worker: _threads.Future[None] | None = None
        self._one_worker = threading.Lock()
        # The steps whose saves have ended, well or not, since the place was last tidied.
        self._written: set[int] = set()
        # How many steps it had then.
        self._length = 0
        # This lock guards the four fields below it.
        self._lock = threading.Lock()
        self._starting: int | None = None
        self._saves: list[_Save] = []
        self._deletion: _Deletion | None = None
        self._is_working = False

    @contextlib.contextmanager
    def sparing(self, step: int) -> Iterator[None]:
        """Keeps deletions away from `step` while the block starts to save it."""
        try:
            with self._lock:
                self._starting = step
                deletion = self._deletion
            if deletion is not None and deletion.step == step:
                deletion.ended.wait()
            yield
        finally:
            self._starting = None

    def follow(self, step: int, future: _threads.Future[Any]) -> None:
        """Makes a pass once this save has committed."""
        with self._lock:
            self._saves.append(_Save(step, future))
            needs_worker = not self._is_working
        if needs_worker:
            self._worker = _threads.submit(self._work, "shardkeep-retention")

    def wait(self) -> None:
        """Waits for the saves that are being followed, and for their passes."""
        if self._worker is not None:
            self._worker.result()
        # Ctrl-C may have kept `follow` from noting the worker that it started.
        with self._one_worker:
            pass

    def note_primarys_pass(self, step: int) -> None:
        """In another process, after this step's commit."""
        self._last_saved = step
        if self._expiry is not None:
            self._expiry.note_saved(step)

    def forget_steps(self) -> None:
        """In a deletion on request, which another save of the same step may follow."""
        # The primary has made its last pass by the end of that round, so nothing is predicted.
        self._last_saved = None
        if self._expiry is not None:
            self._expiry.summaries.forget_all()

    def steps_left(self, list_steps: Callable[[], Sequence[SavedStep]]) -> set[int]:
        """After `wait`: the run's steps, without those that the primary may still be deleting."""
        steps = list_steps()
        numbers = {step.number for step in steps}
        if self._expiry is None or self._last_saved is None:
            return numbers
        doomed, is_certain = self._expiry.predict(steps, self._last_saved)
        if is_certain:
            return numbers - doomed
        # Only time can tell whether the primary has kept them. Each deletion extends the wait.
        deadline = time.monotonic() + _SECONDS_TO_DELETE
        while doomed and time.monotonic() < deadline:
            time.sleep(0.1)
            numbers = {step.number for step in list_steps()}
            if not doomed <= numbers:
                doomed &= numbers
                deadline = time.monotonic() + _SECONDS_TO_DELETE
        return numbers

    def _work(self) -> None:
        with self._one_worker:
            try:
                while saves := self._wait_for_saves():
                    self._written.update(save.step for save in saves)
                    if any(save.future.error() is not None for save in saves):
                        # Its debris may be what fills the disk, so the next pass must not wait.
                        self._length = 0
                    if committed := [s.step for s in saves if s.future.error() is None]:
                        self._make_pass(committed)
            except BaseException:
                self._is_working = False
                raise

    def _wait_for_saves(self) -> list[_Save]:
        """Takes the saves that have ended, once any has. Empty if no save is left."""
        with self._lock:
            self._is_working = bool(self._saves)
            if not self._saves:
                return []
            oldest = self._saves[0]
        oldest.future.wait()
        with self._lock:
            ended = [save for save in self._saves if save.future.done()]
            self._saves = [save for save in self._saves if save not in ended]
        return ended

    def _later_steps(self) -> set[int | None]:
        """The steps whose saves began after those of the current pass. Call it with the lock."""
        return {self._starting, *(save.step for save in self._saves)}

    def _make_pass(self, committed: list[int]) -> None:
        if self._expiry is not None:
            for step in committed:
                self._expiry.note_saved(step)
        elif len(self._written) < self._length // _GROWTH_PARTS:
            return
        saved = committed[-1]
        with _logging_failure():
            steps = self._tidy(saved)
            if self._expiry is not None:
                self._carry_out(self._expiry.plan(steps, saved), saved)

    def _tidy(self, saved: int) -> list[SavedStep]:
        """Removes debris, and returns the steps that count in the pass after step `saved`."""
        steps = self._place.tidy(self._written)
        self._written.clear()
        self._length = len(steps)
        with self._lock:
            later = self._later_steps() - {saved}
        steps = [s for s in steps if s.number not in later and s.number not in self._ignored]
        if steps and steps[-1].number > saved:
            self._warn_of_rollback(saved, steps[-1].number)
        return steps

    def _carry_out(self, plan: Plan, saved: int) -> None:
        diverged = dict(plan.diverged)
        for record in plan.expired:
            # A step that has diverged may have got a hold since it was judged, or failed to go.
            if any(cause.finite_step == record.step.number for cause in diverged.values()):
                continue
            with _logging_failure():
                if self._delete(record, saved):
                    diverged.pop(record.step.number, None)

    def _delete(self, record: StepRecord, successor: int) -> bool:
        """Returns whether the step has gone."""
        assert self._expiry is not None
        step = record.step.number
        began = time.perf_counter()
        revision = None if record.side_files is None else record.side_files.revision
        with self._lock:
            if step in self._later_steps():
                return False
            self._deletion = deletion = _Deletion(step, _threads.Event())
        try:
            self._expiry.summaries.forget(step)
            nbytes = self._place.delete(
                step, record.save_id, successor=successor, revision=revision
            )
        finally:
            deletion.ended.set()
        if nbytes is not None:
            place = f"step {step} of {_engine.printable(self._place.name)}"
            activity.record("delete", place, nbytes, seconds=time.perf_counter() - began, stall=0)
        return nbytes is not None

    def _warn_of_rollback(self, saved: int, highest: int) -> None:
        if not self._has_warned_of_rollback:
            self._has_warned_of_rollback = True
            log.warning(
                "Step %d is below step %d, from which a restart would resume. Call `rollback` if"
                " the run is to go on from an earlier step.",
                saved,
                highest,
            )


@contextlib.contextmanager
def _logging_failure() -> Iterator[None]:
    """Training must go on, whatever becomes of old steps."""
    try:
        yield
    except NotFoundError:
        pass
    except CheckpointError as error:
        log.warning("Old steps could not be removed: %s", error)
