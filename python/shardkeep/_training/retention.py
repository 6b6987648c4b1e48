"""Deletes the steps that no policy keeps, in the background."""

import contextlib
import logging
import threading
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardkeep import _engine, _threads
from shardkeep._display import activity
from shardkeep._errors import CheckpointError, NotFoundError
from shardkeep._training import policies
from shardkeep._training.callbacks import Callbacks
from shardkeep._training.divergence import Divergence, Judge, counted_steps
from shardkeep._training.policies import Policy
from shardkeep._training.steps.place import Place, SavedStep
from shardkeep._training.summaries import Reading, Summaries

_log = logging.getLogger("shardkeep")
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

    Other processes only call `note_saved` and `predict`, to know what the primary will delete.
    """

    def __init__(
        self,
        place: Place,
        keep: Sequence[Policy] | None,
        ignored: Container[int],
        callbacks: Callbacks,
    ) -> None:
        self._place, self._keep, self._ignored = place, keep, ignored
        self._callbacks = callbacks
        self._summaries = Summaries()
        self._judge = Judge()
        # The steps that this job has saved, until the earlier ones have been told from them.
        self._own_steps: set[int] = set()
        # By save id: the earlier steps that `Best` cannot rank, each with the metric that it lacks.
        self._unranked: dict[str, str] | None = None
        self._has_warned_of_metric = self._has_warned_of_rollback = False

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
                self._starting, deletion = step, self._deletion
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

    def note_saved(self, step: int) -> None:
        self._summaries.forget(step)
        if self._unranked is None and self._keep is not None:
            self._own_steps.add(step)

    def forget_roots(self) -> None:
        """After a deletion on request, which another save of the same step may follow."""
        self._summaries = Summaries()

    def predict(self, steps: Sequence[SavedStep], saved: int) -> tuple[set[int], bool]:
        """Those of `steps` that the primary deletes now that step `saved` is durable.

        Also returns whether that is certain. In a run with an evaluator it is not, since the
        primary may have judged before a score was added, or while a step was still held.
        """
        if self._keep is None:
            return set(), True
        readings = self._summaries.read(steps, side_files=True)
        standings = [reading.standing for reading in readings if reading.standing is not None]
        has_evaluator = any(standing.added_metrics or standing.is_held for standing in standings)
        expired = self._expired(steps, readings, self._diverged(steps, readings), saved)
        doomed = {reading.step.number for reading in expired}
        # The primary may have deleted a step since it was listed, so that it could not be judged.
        unread = {step.number for step in steps if step.root_in is not None}
        if unread := unread - {reading.step.number for reading in readings}:
            doomed |= unread - {step.number for step in self._place.steps()}
        return doomed, not has_evaluator

    def _diverged(
        self, steps: Sequence[SavedStep], readings: Sequence[Reading]
    ) -> dict[int, Divergence]:
        return self._judge.diverged(counted_steps(self._place, steps, readings))

    def _expired(
        self,
        steps: Sequence[SavedStep],
        readable: Sequence[Reading],
        diverged: Mapping[int, Divergence],
        saved: int,
    ) -> list[Reading]:
        """A step that is not `readable` is neither counted nor deleted."""
        assert self._keep is not None
        readings = {reading.step.number: reading for reading in readable}
        known = policies.mark_diverged((reading.step for reading in readable), diverged)
        if self._unranked is None:
            earlier = [step for step in known if step.number not in self._own_steps]
            self._unranked = {
                readings[number].save_id: metric
                for metric in policies.ranking_metrics(self._keep)
                for number in policies.unranked(earlier, metric)
            }
        try:
            unwanted = policies.expired(self._keep, known, time.time())
        except Exception as error:
            self._callbacks.keep_error(error, "A retention policy")
            return []
        deletable = {step.number for step in steps if step.is_deletable and not step.is_held}
        expired = []
        for reading in (readings[number] for number in unwanted):
            step, metric = reading.step, self._unranked.get(reading.save_id)
            is_held = reading.standing is not None and reading.standing.is_held
            if metric is not None and metric not in step.metrics:
                self._warn_of_metric(step.number, metric)
            elif step.number in deletable and step.number != saved and not is_held:
                expired.append(reading)
        return _spare_finite_steps(expired, diverged)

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
        for step in committed:
            self.note_saved(step)
        if self._keep is None and len(self._written) < self._length // _GROWTH_PARTS:
            return
        saved = committed[-1]
        expired: list[Reading] = []
        diverged: dict[int, Divergence] = {}
        with _logging_failure():
            steps = self._place.tidy(self._written)
            self._written.clear()
            self._length = len(steps)
            with self._lock:
                later = self._later_steps() - {saved}
            steps = [s for s in steps if s.number not in later and s.number not in self._ignored]
            if steps and steps[-1].number > saved:
                self._warn_of_rollback(saved, steps[-1].number)
            if self._keep is not None:
                # Each deletion looks for holds by itself, so only metrics call for the side files.
                side_files = policies.may_use_metrics(self._keep)
                readings = self._summaries.read(steps, side_files=side_files)
                diverged = self._diverged(steps, readings)
                expired = self._expired(steps, readings, diverged, saved)
        for reading in expired:
            # A step that has diverged may have got a hold since it was judged, or failed to go.
            if any(cause.finite_step == reading.step.number for cause in diverged.values()):
                continue
            with _logging_failure():
                if self._delete(reading, saved):
                    diverged.pop(reading.step.number, None)

    def _delete(self, reading: Reading, successor: int) -> bool:
        """Returns whether the step has gone."""
        step, began = reading.step.number, time.perf_counter()
        revision = None if reading.standing is None else reading.standing.revision
        with self._lock:
            if step in self._later_steps():
                return False
            self._deletion = deletion = _Deletion(step, _threads.Event())
        try:
            self._summaries.forget(step)
            nbytes = self._place.delete(
                step, reading.save_id, successor=successor, revision=revision
            )
        finally:
            deletion.ended.set()
        if nbytes is not None:
            place = f"step {step} of {_engine.printable(self._place.name)}"
            activity.record("delete", place, nbytes, seconds=time.perf_counter() - began, stall=0)
        return nbytes is not None

    def _warn_of_metric(self, step: int, metric: str) -> None:
        if not self._has_warned_of_metric:
            self._has_warned_of_metric = True
            _log.warning(
                "Step %d was saved before the run had the metric %r, so Best cannot rank it. Such"
                " steps stay until they get that metric, or you delete them.",
                step,
                metric,
            )

    def _warn_of_rollback(self, saved: int, highest: int) -> None:
        if not self._has_warned_of_rollback:
            self._has_warned_of_rollback = True
            _log.warning(
                "Step %d is below step %d, from which a restart would resume. Call `rollback` if"
                " the run is to go on from an earlier step.",
                saved,
                highest,
            )


def _spare_finite_steps(
    expired: Sequence[Reading], diverged: Mapping[int, Divergence]
) -> list[Reading]:
    """The last step before a divergence stays while any step that diverged from it does.

    Those go first, since without it they would look like the steps of a run that has a mask.
    """
    numbers = {reading.step.number for reading in expired}
    spared = {cause.finite_step for step, cause in diverged.items() if step not in numbers}
    doomed = [reading for reading in expired if reading.step.number not in spared]
    return sorted(doomed, key=lambda reading: reading.step.number not in diverged)


@contextlib.contextmanager
def _logging_failure() -> Iterator[None]:
    """Training must go on, whatever becomes of old steps."""
    try:
        yield
    except NotFoundError:
        pass
    except CheckpointError as error:
        _log.warning("Old steps could not be removed: %s", error)
