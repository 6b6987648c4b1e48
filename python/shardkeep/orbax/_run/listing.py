"""Finds the steps in a folder under any of Orbax's names, and reads their times and metrics."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from shardkeep import _engine
from shardkeep._errors import MismatchError
from shardkeep._records import StepNotes
from shardkeep.orbax._entries import entries, entry_at, is_temporary
from shardkeep.orbax._options import check_storage
from shardkeep.orbax._paths import Path, PathLike, as_path, location

# Orbax takes no folder for a checkpoint that has this in its name.
TMP_DIR_SUFFIX = ".orbax-checkpoint-tmp"
# The folder of a save that replaces a checkpoint has this before its name.
_HIDDEN_PREFIX = ".shardkeep_"
_MOST_LISTINGS = 10
_STEP_NAME = re.compile(r"(?:.*_)?([0-9]+)", re.DOTALL)


def read_notes(paths: Sequence[PathLike]) -> list[StepNotes]:
    """Reads many steps side by side, in either Orbax's format or Shardkeep's."""
    return list(map(_with_parsed_metrics, _engine.read_step_notes(list(map(location, paths)))))


def with_notes(find_steps: Callable[[], Iterable[Any]]) -> list[tuple[Any, StepNotes]]:
    """The steps that `find_steps` gives, each with the notes at its `path`.

    A step that is deleted or replaced meanwhile looks damaged, or has no time. So this lists
    again until no new step looks that way.
    """
    doubted: set[str] = set()
    for _ in range(_MOST_LISTINGS):
        steps = list(find_steps())
        described = list(zip(steps, read_notes([found.path for found in steps]), strict=True))
        doubtful = {
            str(found.path)
            for found, notes in described
            if notes.has_damaged_metrics or notes.committed is None
        }
        if doubtful <= doubted:
            break
        doubted |= doubtful
    return described


def _with_parsed_metrics(notes: StepNotes) -> StepNotes:
    if not isinstance(notes.metrics, bytes):
        return notes
    try:
        return notes._replace(metrics=json.loads(notes.metrics))
    except (ValueError, RecursionError):
        # A damaged step must not keep a manager from opening the run, and restoring another.
        return notes._replace(metrics=None, has_damaged_metrics=True)


def commit_seconds(path: PathLike, nanoseconds: int | None) -> float:
    """When a step was committed. Old versions of Orbax left only the time of its folder."""
    if nanoseconds is not None:
        return nanoseconds / 1e9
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
        name = self.path.name.removeprefix(_HIDDEN_PREFIX)
        return self.path.parent / name.partition(TMP_DIR_SUFFIX)[0]


def is_path_finalized(
    path: PathLike, *, temporary_path_cls: Any = None, atomicity_options: Any = None
) -> bool:
    """Returns whether `path` is the folder of a finished checkpoint."""
    check_storage(temporary_path_class=temporary_path_cls)
    return entry_at(path).was_saved


def is_path_temporary(
    path: PathLike, *, temporary_path_cls: Any = None, atomicity_options: Any = None
) -> bool:
    """Returns whether `path` is the folder of a save, or a deletion, that has not finished."""
    check_storage(temporary_path_class=temporary_path_cls)
    return is_temporary(entry_at(path)) and as_path(path).exists()


def unfinished(directory: PathLike) -> list[str]:
    """The names of the folders whose saves, or deletions, have not finished.

    A folder that merely has such a save in it is left out, since it may be a whole run.
    """
    found = entries(directory, lambda name: TMP_DIR_SUFFIX in name or _STEP_NAME.fullmatch(name))
    root = location(directory)
    return [
        entry.name
        for entry in filter(is_temporary, found)
        if TMP_DIR_SUFFIX in entry.name or not checkpoint_steps(root.child(entry.name))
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
    if match := _STEP_NAME.fullmatch(name.partition(TMP_DIR_SUFFIX)[0]):
        return int(match[1])
    raise MismatchError(f"{name!r} is not the name of a step, such as 100 or checkpoint_100")


def checkpoint_steps_paths(checkpoint_dir: PathLike) -> list[Path]:
    """Returns the folders of the finished steps in `checkpoint_dir`, whatever their prefixes."""
    root = as_path(checkpoint_dir)
    names = [entry.name for entry in entries(root, _STEP_NAME.fullmatch) if entry.was_saved]
    return [root / name for name in sorted(names, key=step_from_checkpoint_name)]


def checkpoint_steps(checkpoint_dir: PathLike) -> list[int]:
    """Returns the finished steps in `checkpoint_dir`, ascending, whatever their prefixes."""
    return [step_from_checkpoint_name(path.name) for path in checkpoint_steps_paths(checkpoint_dir)]


def any_checkpoint_step(checkpoint_dir: PathLike) -> int | None:
    """Returns one of `checkpoint_steps`, or None if there is none."""
    return next(iter(checkpoint_steps(checkpoint_dir)), None)
