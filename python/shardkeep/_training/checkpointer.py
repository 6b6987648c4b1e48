"""`Checkpointer`: saving, resuming and retention for a training loop."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import os
import time
import weakref
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from shardkeep import _arguments, _engine
from shardkeep._arguments import Path
from shardkeep._distributed.operation import Operation, place_in_job
from shardkeep._errors import CheckpointError, MismatchError, NotFoundError, is_absent
from shardkeep._load import api as load_api
from shardkeep._save import api as save_api
from shardkeep._save.api import SaveReport
from shardkeep._training import resume, retention
from shardkeep._training.retention import Best, Policy
from shardkeep._training.schedule import Schedule
from shardkeep._training.steps.folder import RunFolder

if TYPE_CHECKING:
    from shardkeep.tiers import Client

_log = logging.getLogger("shardkeep")
_SAVE_OPTIONS = {
    *("overwrite", "metadata", "compression", "base"),
    *("memory_limit", "timeout", "storage_options", "progress"),
}


class Checkpointer:
    """Keeps the steps of a training run in `directory/<step>`.

    In a `jax.distributed` job, every process makes the same calls with the same steps. One thread
    should use it: the main one, if SIGTERM is to be caught.

    Args:
        directory: The run's folder, or with `tiers` its execution id.
        every: `maybe_save` saves the steps that are multiples of this.
        every_seconds: It also saves when this long has passed since the last save.
        max_overhead: It also saves as often as keeps the loop's stalls to this share of wall time.
            With none of these three, it saves every step.
        keep: `Last`, `Best`, `Every` or `Within`, or several: a step stays if any keeps it. The
            latest always stays. None keeps all.
        incremental: Write only what changed since the previous step.
        tiers: Save and resume through the tier service: a `shardkeep.tiers.Client`, or its URL.
        **save_options: As for `save`. `memory_limit`, `timeout` and `progress` serve loads too.
    """

    def __init__(
        self,
        directory: Path | int,
        *,
        every: int | None = None,
        every_seconds: float | None = None,
        max_overhead: float | None = None,
        keep: Policy | Iterable[Policy] | None = None,
        incremental: bool = False,
        tiers: "Client | str | None" = None,
        **save_options: Any,
    ) -> None:
        if unknown := sorted(save_options.keys() - _SAVE_OPTIONS):
            raise TypeError(f"Checkpointer got an unexpected keyword argument {unknown[0]!r}")
        if every is not None:
            every = _arguments.whole("every", every, 1)
        if every_seconds is not None:
            _arguments.positive("every_seconds", every_seconds)
        if max_overhead is not None and _arguments.positive("max_overhead", max_overhead) >= 1:
            raise MismatchError(f"max_overhead is a share of wall time below 1, not {max_overhead}")
        self._options = save_api.Options(**save_options).checked()
        self._timeout = _arguments.seconds(self._options.timeout)
        self._run = _open_run(directory, tiers, self._options.storage_options)
        self._keep, self._incremental = retention.policies(keep), incremental
        self._unseen_metrics = {p.metric for p in self._keep or () if isinstance(p, Best)}

        self._pid = os.getpid()
        self._saving: concurrent.futures.Future[SaveReport] | None = None
        self._tidying: concurrent.futures.Future[None] | None = None
        self._tidier = concurrent.futures.ThreadPoolExecutor(1, "shardkeep-tidy")
        # The step that was last saved or restored, and whether it is fit to be a base.
        self._current: int | None = None
        self._trusts_base = True
        self._last_saved: int | None = None
        self._preempted = False
        self._schedule = Schedule(
            self._run.location, every, every_seconds, max_overhead, self._timeout
        )
        self._release = weakref.finalize(self, self._schedule.close)

    @property
    def preempted(self) -> bool:
        """Whether the job was told to stop, and has saved for that. The loop should then end.

        After `close` it is also true if the signal came too late for any step to answer it.
        """
        return self._preempted

    def should_save(self, step: int) -> bool:
        """Whether `step` is due. All processes get the same answer."""
        self._ensure_open()
        if self._saving is not None and self._saving.done():
            error = self._saving.exception()
            # Otherwise the processes vote on the step at which all raise it.
            if error is None or place_in_job()[1] == 1 or is_absent(error):
                self._settle()
        due = self._is_due(step)
        # At a step that is due, `save` raises it, once the new save is under way.
        if self._schedule.take_failure() and not due:
            self._settle()
        return due

    def maybe_save(
        self,
        step: int,
        tree: Any,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[Any, Any] | None = None,
    ) -> bool:
        """Calls `save` if `step` is due, and returns whether it did."""
        due = self.should_save(step)
        if due:
            self.save(step, tree, metrics, metadata)
        return due

    def save(
        self,
        step: int,
        tree: Any,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[Any, Any] | None = None,
    ) -> concurrent.futures.Future[SaveReport]:
        """Starts to save `step`, once the previous save has ended. `metrics` are scalars by name.

        After a preemption notice it also waits for the save, and sets `preempted`.
        """
        self._ensure_open()
        step, began = _arguments.whole("step", step, 0), time.monotonic()
        preempting, earlier_failure = self._schedule.take(step), None
        try:
            try:
                self._settle()
            except CheckpointError as error:
                # Other processes may have had this error earlier, and be saving now.
                if not preempting and place_in_job()[1] == 1:
                    raise
                earlier_failure = error
            future = self._start(step, tree, metrics, metadata)
            if preempting:
                self._settle()
                self._preempted = True
        except CheckpointError:
            self._schedule.has_unanswered_signal |= preempting
            raise
        finally:
            self._schedule.restart_clock(began, time.monotonic() - began)
        if earlier_failure is not None:
            raise earlier_failure
        return future

    def restore_or(self, state: Any, **load_options: Any) -> tuple[Any, int | None]:
        """The newest step, loaded like `state`, and its number; or `(state, None)` on a fresh run.

        A damaged step is passed over with a warning, and renamed so that it can be saved again. If
        every step is damaged, or `state` does not fit, this raises.
        """
        self.wait()
        restored = resume.restore(self._run, state, self._load_options(load_options))
        if restored is None:
            return state, None
        self._current, self._trusts_base = restored[1], True
        return restored

    def load(self, step: int | None = None, like: Any = None, **load_options: Any) -> Any:
        """As `shardkeep.load`, of `step` or of the latest one."""
        self._settle()
        step = self.latest_step() if step is None else _arguments.whole("step", step, 0)
        if step is None:
            raise NotFoundError(f"{_engine.printable(self._run.location)} has no steps")
        with self._run.reading(step) as path:
            return load_api.run(path, like, self._load_options(load_options))

    def steps(self) -> list[int]:
        """The committed steps, ascending, once pending saves and deletions have ended."""
        self.wait()
        steps = self._run.steps()
        if self._last_saved is not None and place_in_job()[0] != 0:
            # The primary may still be deleting, so leave out what it will delete.
            doomed = set(self._run.expired(self._keep, steps, self._last_saved))
            return [step for step in steps if step not in doomed]
        return steps

    def latest_step(self) -> int | None:
        """The highest committed step, once a pending save has ended."""
        self._settle()
        return max(self._run.steps(), default=None)

    def metrics(self, step: int) -> dict[str, Any]:
        """The metrics saved with `step`, as Python values."""
        self._settle()
        with self._run.reading(_arguments.whole("step", step, 0)) as path:
            return _engine.Source(path).metrics()

    def wait(self) -> None:
        """Waits for pending saves and deletions, and raises if a save has failed."""
        if self._tidying is not None and not self._is_inherited():
            self._tidying.result()
        self._settle()

    def close(self) -> None:
        """Waits, and gives SIGTERM back. The steps can still be listed and loaded afterwards."""
        try:
            self.wait()
        finally:
            self._release()
            if not self._is_inherited():
                self._tidier.shutdown(wait=False)
            self._preempted |= self._schedule.has_unanswered_signal

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self.close()
        except CheckpointError:
            # A failed save has been logged, and must not hide the loop's own error.
            if error is None:
                raise

    def _is_inherited(self) -> bool:
        """Whether this is a forked child's copy, whose saves and threads are still the parent's."""
        return os.getpid() != self._pid

    def _ensure_open(self) -> None:
        if self._is_inherited():
            raise MismatchError("a forked process must make a Checkpointer of its own to save")
        if not self._release.alive:
            raise MismatchError("this Checkpointer is closed")

    def _is_due(self, step: int) -> bool:
        step = step if type(step) is int and step >= 0 else _arguments.whole("step", step, 0)
        if not self._schedule.wants(step):
            return False
        if step != self._current:
            return True
        # The step is already there, as when a loop resumes with the one that it restored.
        if self._schedule.take(step):
            self._settle()
            self._preempted = True
        self._schedule.restart_clock(time.monotonic(), 0.0)
        return False

    def _settle(self) -> None:
        """Waits for the pending save, and raises its error once."""
        if self._saving is not None and not self._is_inherited():
            error, self._saving = self._saving.exception(), None
            if error is not None:
                self._current, self._trusts_base = None, False
                raise error
            self._last_saved = self._current

    def _start(
        self, step: int, tree: Any, metrics: Any, metadata: Any
    ) -> concurrent.futures.Future[SaveReport]:
        finalize = functools.partial(self._run.finalize, step)
        options = dataclasses.replace(self._options, metrics=metrics, on_commit=finalize)
        if metadata is not None:
            options = dataclasses.replace(options, metadata=metadata)
        try:
            path, base = self._run.reserve(step), self._base()
        except BaseException as error:
            # The other processes are in this save, and must hear that it is off.
            Operation("save").leave(error)
            raise
        if base is not None:
            options = dataclasses.replace(options, base=base, base_is_optional=True)
        future = save_api.start(path, tree, options, background=True)
        self._saving, self._current, self._trusts_base = future, step, True
        self._schedule.is_saving = True
        if place_in_job()[0] == 0:
            # An interpreter that is exiting takes no new work. The next run then does it.
            with contextlib.suppress(RuntimeError):
                self._tidying = self._tidier.submit(_tidy, self._run, self._keep, step, future)
        future.add_done_callback(functools.partial(_note_end, self._schedule))
        for metric in self._unseen_metrics - set(metrics or ()):
            _log.warning("Step %d has no metric %r, so Best ranks it last.", step, metric)
        self._unseen_metrics.clear()
        return future

    def _base(self) -> _arguments.Location | None:
        if not (self._incremental and self._trusts_base):
            return None
        step = max(self._run.steps(), default=None) if self._current is None else self._current
        return None if step is None else self._run.base(step)

    def _load_options(self, given: dict[str, Any]) -> load_api.Options:
        shared = ("memory_limit", "timeout", "storage_options", "progress")
        return load_api.Options(**{name: getattr(self._options, name) for name in shared} | given)


def _open_run(
    directory: Path | int, tiers: "Client | str | None", options: Mapping[str, Any] | None
) -> RunFolder:
    if tiers is not None:
        # Only here, to spare every other program the import of an HTTP client.
        from shardkeep._training.steps.tiered import TierRun

        return TierRun(tiers, directory, options)
    if isinstance(directory, int):
        raise MismatchError(f"{directory} is no folder. For an execution id, pass `tiers` too.")
    return RunFolder(_arguments.location(directory, options))


def _note_end(schedule: Schedule, saving: concurrent.futures.Future[SaveReport]) -> None:
    schedule.is_saving = False
    error = saving.exception()
    if error is not None and place_in_job()[1] > 1 and not is_absent(error):
        schedule.has_unraised_failure = True


def _tidy(
    run: RunFolder,
    keep: list[Policy] | None,
    step: int,
    saving: concurrent.futures.Future[SaveReport],
) -> None:
    if saving.exception() is None:
        run.tidy(keep, step)
