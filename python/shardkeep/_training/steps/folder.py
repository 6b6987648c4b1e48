"""A run whose steps lie in one folder, on a file system or in a bucket."""

import contextlib
import posixpath
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Self

from shardkeep import _arguments, _engine
from shardkeep._arguments import Location
from shardkeep._errors import MismatchError, NotFoundError, log
from shardkeep._records import RunEntry, State
from shardkeep._training.steps import advice, findings, run_file
from shardkeep._training.steps.ignored import Ignored
from shardkeep._training.steps.place import Deletion, SavedStep, StepCopy, refuse_foreign


class FolderPlace:
    """A `Place` with each step at `location/<step>`. The engine knows the layout."""

    def __init__(self, location: Location, ignored: Ignored | None = None) -> None:
        self.location = location
        self.name: str = location
        self._ignored = ignored or Ignored()
        self.record = run_file.RunRecord(location)
        # The run file as it was before `copies` listed the steps.
        self._file_at_resume: _engine.RunFile | None = None
        # Steps that hold a checkpoint and no unfinished save, and so have no debris to reclaim.
        self._clean: set[int] = set()
        # In a bucket, folders that hold nothing of ours. Some stores list a deleted step's folder
        # for ever, and a look at each after every save would cost ever more requests.
        self._not_ours: set[int] = set()

    def with_storage_options(self, options: Mapping[str, Any]) -> Self:
        return type(self)(_arguments.location(str(self.location), options), self._ignored)

    def steps(self) -> list[SavedStep]:
        return self._saved(self._run().saved_steps())

    def step_above(self, step: int) -> int | None:
        return self._run().step_above(step)

    def reserve(self, step: int) -> Location:
        self._ignored.refuse_step(step)
        return self._path(step)

    def begin(self, step: int, *, overwrite: bool) -> None:
        self.record.begin_save(step, overwrite=overwrite)

    def finalize(self, step: int) -> None:
        self.record.note_durable_commit(step)

    def base(self, step: int) -> Location | None:
        return self._path(step)

    def copies(self) -> list[StepCopy]:
        # First, so that the file cannot tell of a step that was saved after the listing.
        self._file_at_resume = run_file.read(self.location)
        return [StepCopy(step.number) for step in reversed(self.steps())]

    def check_resume(self, step: int | None) -> list[str]:
        file = self._file_at_resume
        if file is None or not file.has_local_steps:
            return self.check_folder(step)
        newest = file.newest_local_step
        run = _engine.printable(self.name)
        if step is None or (newest is not None and newest > step):
            held = "local steps" if newest is None else f"local step {newest}"
            raise MismatchError(
                f"{run} has saved {held}, which this Checkpointer cannot reach. Pass the run's"
                f" `local` to resume from there. {advice.to_go_on_from(self.name, step)}"
            )
        warnings = self.check_folder(step)
        if newest is None:
            warnings.append(
                f"{run} has saved local steps, which may be later, but this Checkpointer has no"
                f" `local`, so training resumes from step {step}."
            )
        return warnings

    def check_folder(self, step: int | None) -> list[str]:
        """As `check_resume`, but for what hosts may hold."""
        file = self._file_at_resume
        if step is None and file is not None and file.has_saved:
            raise MismatchError(
                f"{_engine.printable(self.name)} has saved steps before, but none is left to resume"
                f" from. Put one back. {advice.to_start_over(self.name)}"
            )
        run = self._run()
        # A file of version 1 was written before its folder was judged.
        if step is None and (file is None or file.path is None):
            findings.check_first_start(self.name, run.other_weights())
        later = run.later_entries(step)
        if later and step is not None:
            # Another library's steps are among them, if the resume has found those damaged.
            tried = {entry.name for number, entry in run.saved_steps().items() if number > step}
            later = [finding for finding in later if finding.name not in tried]
        warnings = findings.check_later(self.name, step, later)
        if step is None:
            self._start_from_scratch()
        return warnings

    def _start_from_scratch(self) -> None:
        # On a mount of a bucket, a folder's files may appear only once the folder has been made.
        file = self.record.create()
        if file is not None and file.has_saved:
            raise MismatchError(
                f"{_engine.printable(self.name)} looked empty, but its run has saved steps. Another"
                " job may be saving there. If it is a mount of a bucket, use the bucket's URL, or"
                " give gcsfuse --implicit-dirs."
            )

    def note_resume(self, step: int | None) -> None:
        self.record.forget_resume()
        self.record.note_resume(step)
        if step is not None:
            self.record.abandon(step + 1)

    @contextlib.contextmanager
    def reading(self, copy: StepCopy) -> Iterator[Location]:
        yield self._find(copy.number)

    def set_aside(self, step: int) -> str | None:
        path = self._find(step)
        return None if _engine.entry_at(path).is_foreign else _engine.set_aside(path)

    def tidy(self, written: Collection[int]) -> list[SavedStep]:
        self._not_ours.difference_update(written)
        run = _engine.Run(self.location)
        listed = run.plain_steps(self._not_ours)
        found = {step: entry for step, entry in listed.items() if entry.name not in self._ignored}
        if not self.location.is_local:
            self._not_ours.update(step for step, entry in found.items() if not entry.is_native)
        ours = {step for step, entry in found.items() if _may_have_debris(entry)}
        self._clean = (self._clean & ours).difference(written)
        clean, failures = run.reclaim(sorted(ours - self._clean))
        self._clean.update(clean)
        for failure in failures:
            log.warning("The files of an unfinished save could not be removed: %s", failure)
        return self._saved(found)

    def delete(
        self, step: int, save_id: str, *, successor: int, revision: str | None
    ) -> int | None:
        self._clean.discard(step)
        return _engine.delete_step(self._path(step), save_id, revision)

    def plan_deletion(self, step: int) -> Deletion:
        return _engine.Deletion(self._find(step))

    def plan_rollback(self, step: int, ignored: Collection[int]) -> Sequence[Deletion]:
        names = {posixpath.basename(self._find(number)) for number in ignored}
        return self._run(ignoring=names).plan_rollback(step)

    def abandon_local_steps(self, first: int) -> None:
        self.record.abandon(first)

    def disown_local_steps(self, first: int, last: int | None, *, leaves_none: bool) -> None:
        self.record.forget_file()
        _engine.RunFile.disown(self.location, first, last, leaves_none)

    def hold(self, step: SavedStep) -> Callable[[], None] | None:
        if not step.is_deletable:
            return None
        # A step without a root may be Orbax's, which a manager of `shardkeep.orbax` may delete.
        return _engine.Hold(step.root_in or self._find(step.number)).release

    def add_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        path = self._find(step)
        refuse_foreign(path, "add metrics to it")
        _engine.add_metrics(path, metrics)

    def _path(self, step: int) -> Location:
        return self.location.child(_engine.step_name(step))

    def _find(self, step: int) -> Location:
        """Another library's step may have another name than ours would."""
        if str(step) in self._ignored:
            raise NotFoundError(
                f"{_engine.printable(self.name)} has no step {step} but one to ignore"
            )
        return Location(self._run().find(step), self.location.options)

    def _run(self, ignoring: Collection[str] = ()) -> _engine.Run:
        """The run without these entries, and without those that the user's globs match now."""
        names = _engine.folder_names(self.location) if self._ignored else []
        matched = (name for name in names if name in self._ignored)
        return _engine.Run(self.location, {*ignoring, *matched})

    def _saved(self, entries: Mapping[int, RunEntry]) -> list[SavedStep]:
        return [
            SavedStep(
                step,
                root_in=self._path(step) if _has_root(entry) else None,
                is_deletable=not entry.is_link,
            )
            for step, entry in entries.items()
            if entry.was_saved
        ]


def _has_root(entry: RunEntry) -> bool:
    return entry.is_native and entry.state is State.COMMITTED


def _may_have_debris(entry: RunEntry) -> bool:
    """A save of ours may have died while it was replacing another library's step."""
    return (entry.is_native or entry.is_foreign) and not entry.is_link
