"""Finds the steps in a folder under any of Orbax's names, and reads their times and metrics."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from shardkeep import _engine
from shardkeep._arguments import Location
from shardkeep._errors import CorruptError, MismatchError, NotFoundError, UnsupportedError
from shardkeep._records import FolderState, StepNotes
from shardkeep.orbax._options import check_storage
from shardkeep.orbax._paths import Path, PathLike, as_path, location
from shardkeep.orbax._write import TEMPORARY_SUFFIX

FINISHED = (FolderState.FINISHED, FolderState.NATIVE)
TEMPORARY = (FolderState.UNFINISHED, FolderState.HALF_DELETED)
_STEP_NAME = re.compile(r"(?:.*_)?([0-9]+)", re.DOTALL)


def entries(
    directory: PathLike, is_wanted: Callable[[str], object] = bool
) -> dict[str, FolderState]:
    """The state of each entry of `directory` whose name `is_wanted`."""
    run = location(directory)
    names = [name for name in _engine.folder_names(run) if is_wanted(name)]
    return dict(zip(names, _engine.folder_states(run, names), strict=True))


def state_of(path: PathLike) -> FolderState:
    parent, _, name = (where := location(path)).rstrip("/").rpartition("/")
    return _engine.folder_states(Location(parent or "/", where.options), [name])[0]


@dataclasses.dataclass
class Notes:
    """What a step says of its save. The times are in nanoseconds from 1970."""

    began: int | None = None
    committed: int | None = None
    metrics: Any = None
    has_damaged_metrics: bool = False


def read_notes(paths: Sequence[PathLike]) -> list[Notes]:
    """Reads many steps side by side, in either Orbax's format or Shardkeep's."""
    steps = [location(path) for path in paths]
    return list(map(_decode, steps, _engine.read_step_notes(steps)))


def _decode(step: Location, files: StepNotes) -> Notes:
    notes = Notes(has_damaged_metrics=files.has_damaged_metrics)
    if files.metadata is None and (summary := _engine.summarize_steps([step])[0]):
        notes.committed = round(summary.created * 1e9)
        with contextlib.suppress(CorruptError, NotFoundError, UnsupportedError):
            notes.metrics = _engine.Source(step).metrics() or None
    # A damaged step must not keep a manager from opening the run, and restoring another.
    try:
        if files.metrics is not None and not files.has_damaged_metrics:
            notes.metrics = json.loads(files.metrics)
    except (ValueError, RecursionError):
        notes.has_damaged_metrics = True
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(files.metadata or b"null"), dict):
            times = fields.get("init_timestamp_nsecs"), fields.get("commit_timestamp_nsecs")
            notes.began, notes.committed = (t if _is_time(t) else None for t in times)
    return notes


def _is_time(value: object) -> bool:
    return isinstance(value, int) and 0 <= value < 1 << 64


def commit_seconds(path: PathLike, notes: Notes) -> float:
    """When a step was committed. Old versions of Orbax left only the time of its folder."""
    if notes.committed is not None:
        return notes.committed / 1e9
    with contextlib.suppress(OSError):
        return os.path.getmtime(location(path))
    return 0.0


@dataclasses.dataclass(frozen=True)
class TemporaryPath:
    """The folder of a save that has not finished."""

    path: Path

    def get(self) -> Path:
        """Where it is."""
        return self.path

    def get_final(self) -> Path:
        """Where it is meant to end up."""
        return self.path.parent / self.path.name.partition(TEMPORARY_SUFFIX)[0]


def is_path_finalized(
    path: PathLike, *, temporary_path_cls: Any = None, atomicity_options: Any = None
) -> bool:
    """Returns whether `path` is the folder of a finished checkpoint."""
    check_storage(temporary_path_class=temporary_path_cls)
    return state_of(path) in FINISHED


def is_path_temporary(
    path: PathLike, *, temporary_path_cls: Any = None, atomicity_options: Any = None
) -> bool:
    """Returns whether `path` is the folder of a save, or a deletion, that has not finished."""
    check_storage(temporary_path_class=temporary_path_cls)
    return state_of(path) in TEMPORARY and as_path(path).exists()


def unfinished(directory: PathLike) -> list[str]:
    """The names of the folders whose saves, or deletions, have not finished.

    A folder that merely has such a save in it is left out, since it may be a whole run.
    """
    found = entries(directory, lambda name: TEMPORARY_SUFFIX in name or _STEP_NAME.fullmatch(name))
    root = location(directory)
    return [
        name
        for name, state in found.items()
        if state in TEMPORARY
        and (TEMPORARY_SUFFIX in name or not checkpoint_steps(root.child(name)))
    ]


def all_temporary_paths(
    root_directory: PathLike, *, temporary_path_cls: Any = None, atomicity_options: Any = None
) -> list[TemporaryPath]:
    """Returns the folders in `root_directory` whose saves, or deletions, have not finished."""
    check_storage(temporary_path_class=temporary_path_cls)
    return [TemporaryPath(as_path(root_directory) / name) for name in unfinished(root_directory)]


def tmp_checkpoints(root_directory: PathLike, **options: Any) -> list[str]:
    """Returns the names of `all_temporary_paths`."""
    return [found.get().name for found in all_temporary_paths(root_directory, **options)]


def step_from_checkpoint_name(name: str) -> int:
    """Returns the step in a name such as `100` or `checkpoint_100`, finished or not.

    Raises:
        ValueError: The name does not end in a step.
    """
    if match := _STEP_NAME.fullmatch(name.partition(TEMPORARY_SUFFIX)[0]):
        return int(match[1])
    raise MismatchError(f"{name!r} is not the name of a step, such as 100 or checkpoint_100")


def checkpoint_steps_paths(checkpoint_dir: PathLike) -> list[Path]:
    """Returns the folders of the finished steps in `checkpoint_dir`, whatever their prefixes."""
    root, found = as_path(checkpoint_dir), entries(checkpoint_dir, _STEP_NAME.fullmatch)
    names = [name for name, state in found.items() if state in FINISHED]
    return [root / name for name in sorted(names, key=step_from_checkpoint_name)]


def checkpoint_steps(checkpoint_dir: PathLike) -> list[int]:
    """Returns the finished steps in `checkpoint_dir`, ascending, whatever their prefixes."""
    return [step_from_checkpoint_name(path.name) for path in checkpoint_steps_paths(checkpoint_dir)]


def any_checkpoint_step(checkpoint_dir: PathLike) -> int | None:
    """Returns one of `checkpoint_steps`, or None if there is none."""
    return next(iter(checkpoint_steps(checkpoint_dir)), None)
