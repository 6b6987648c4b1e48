"""Deletes the steps that no policy keeps, in the background."""

import contextlib
import logging
import threading
import time
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from shardkeep import _engine, _threads
from shardkeep._errors import CheckpointError, NotFoundError
from shardkeep._records import StepSummary
from shardkeep._training import policies
from shardkeep._training.policies import Policy
from shardkeep._training.steps.place import Place, SavedStep

_log = logging.getLogger("shardkeep")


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

    Other processes only call `note_saved` and `expired`, to know what the primary will delete.
    """

    def __init__(
        self, place: Place, keep: Sequence[Policy] | None, ignored: Container[int]
    ) -> None:
        self._place, self._keep, self._ignored = place, keep, ignored
        # What the roots say, so that each is read once.
        self._summaries: dict[int, StepSummary] = {}
        # The steps that this job has saved, until the earlier ones have been told from them.
        self._own_steps: set[int] = set()
        # By save id: the earlier steps that `Best` cannot rank, each with the metric that it lacks.
        self._unranked: dict[str, str] | None = None
        self._has_warned_of_metric = self._has_warned_of_rollback = False

        self._worker: _threads.Future[None] | None = None
        self._one_worker = threading.Lock()
        # The steps whose saves have ended, well or not, since the place was last tidied.
        self._written: set[int] = set()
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

    def note_saved(self, step: int) -> None:
        self._summaries.pop(step, None)
        if self._unranked is None and self._keep is not None:
            self._own_steps.add(step)

    def expired(self, steps: Sequence[SavedStep], saved: int) -> list[int]:
        """Those of `steps` that are to be deleted, now that step `saved` is durable."""
        if self._keep is None:
            return []
        known = self._read(steps)
        if self._unranked is None:
            earlier = [step for step in known if step.number not in self._own_steps]
            self._unranked = {
                self._summaries[number].save_id: metric
                for metric in policies.ranking_metrics(self._keep)
                for number in policies.unranked(earlier, metric)
            }
        deletable = {step.number for step in steps if step.is_deletable} - {saved}
        expired = []
        for number in policies.expired(self._keep, known, time.time()):
            if metric := self._unranked.get(self._summaries[number].save_id):
                self._warn_of_metric(number, metric)
            elif number in deletable:
                expired.append(number)
        return expired

    def _read(self, steps: Sequence[SavedStep]) -> list[policies.Step]:
        """Leaves out a step whose root cannot be decoded. It is neither counted nor deleted."""
        roots = {step.number: step.root_in for step in steps if step.root_in is not None}
        unread = [number for number in roots if number not in self._summaries]
        read = _engine.summarize_steps([roots[number] for number in unread])
        known = self._summaries | dict(zip(unread, read, strict=True))
        self._summaries = {number: found for number in roots if (found := known[number])}
        return [policies.Step(n, s.created, s.metrics) for n, s in self._summaries.items()]

    def _work(self) -> None:
        with self._one_worker:
            try:
                while saves := self._wait_for_saves():
                    self._written.update(save.step for save in saves)
                    if committed := [s.step for s in saves if s.future.exception() is None]:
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
        saved, expired = committed[-1], []
        with _logging_failure():
            steps = self._place.tidy(self._written)
            self._written.clear()
            with self._lock:
                later = self._later_steps() - {saved}
            steps = [s for s in steps if s.number not in later and s.number not in self._ignored]
            if steps and steps[-1].number > saved:
                self._warn_of_rollback(saved, steps[-1].number)
            expired = self.expired(steps, saved)
        for step in expired:
            with _logging_failure():
                self._delete(step, saved)

    def _delete(self, step: int, successor: int) -> None:
        with self._lock:
            if step in self._later_steps():
                return
            self._deletion = deletion = _Deletion(step, _threads.Event())
        try:
            self._place.delete(step, self._summaries.pop(step).save_id, successor=successor)
        finally:
            deletion.ended.set()

    def _warn_of_metric(self, step: int, metric: str) -> None:
        if not self._has_warned_of_metric:
            self._has_warned_of_metric = True
            _log.warning(
                "Step %d was saved before the run had the metric %r, so Best cannot rank it. Such"
                " steps stay until you remove them.",
                step,
                metric,
            )

    def _warn_of_rollback(self, saved: int, highest: int) -> None:
        if not self._has_warned_of_rollback:
            self._has_warned_of_rollback = True
            _log.warning(
                "Step %d is below step %d, from which a restart would resume. Remove the later"
                " steps if the run was rolled back.",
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
        _log.warning("Old steps could not be removed: %s", error)
