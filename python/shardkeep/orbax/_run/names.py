"""How the folders of steps are named."""

import dataclasses
import datetime
import functools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeVar

from shardkeep import _engine
from shardkeep._errors import MismatchError
from shardkeep._records import StepNotes
from shardkeep.orbax import _entries
from shardkeep.orbax._options import check_storage
from shardkeep.orbax._paths import Path, PathLike, as_path
from shardkeep.orbax._run import listing
from shardkeep.orbax._run.records import MissingStepError, utc

T = TypeVar("T", covariant=True)


@dataclasses.dataclass(frozen=True)
class Metadata:
    """A step and its folder. Its times are read when they are first asked for."""

    step: int
    path: Path

    @functools.cached_property
    def _notes(self) -> StepNotes:
        return listing.read_notes([self.path])[0]

    @property
    def init_timestamp_nsecs(self) -> int | None:
        """When its save began, in nanoseconds from 1970, if it says so."""
        return self._notes.began

    @property
    def commit_timestamp_nsecs(self) -> int | None:
        """When it was committed, in nanoseconds from 1970, if it says so."""
        return self._notes.committed

    @property
    def commit_timestamp(self) -> datetime.datetime:
        """When it was committed, or else when its folder last changed."""
        return utc(listing.commit_seconds(self.path, self._notes.committed))


class NameFormat(Protocol[T]):
    """Names the folders of steps, and finds them. What it finds has a `step` and a `path`."""

    def build_name(self, step: int) -> str:
        """Returns the name under which `step` is saved."""

    def find_all(self, base_path: PathLike) -> Iterator[T]:
        """Returns the finished steps in the folder `base_path`, in any order."""

    def find_step(self, base_path: PathLike, step: int) -> T:
        """Returns one finished step, or raises `ValueError`."""


@dataclasses.dataclass(frozen=True)
class StandardNameFormat(NameFormat[Metadata]):
    """Names such as `100`, `000100` and `checkpoint_100`."""

    step_prefix: str | None = None
    step_format_fixed_length: int | None = None
    single_host_load_and_broadcast: bool = False

    def build_name(self, step: int) -> str:
        digits = str(operator.index(step)).zfill(self.step_format_fixed_length or 0)
        return step_prefix_with_underscore(self.step_prefix) + digits

    def find_all(self, base_path: PathLike) -> Iterator[Metadata]:
        root = as_path(base_path)
        for entry in _entries.entries(root, lambda name: self._step(name) is not None):
            if entry.was_saved and (step := self._step(entry.name)) is not None:
                yield Metadata(step, root / entry.name)

    def find_step(self, base_path: PathLike, step: int) -> Metadata:
        path = build_step_path(base_path, self, step)
        if not _entries.entry_at(path).was_saved:
            raise MissingStepError(f"there is no step {step} at {_engine.printable(str(path))}")
        return Metadata(step, path)

    def _step(self, name: str) -> int | None:
        digits = re.search(r"[0-9]+\Z", name)
        return int(digits[0]) if digits and self.build_name(int(digits[0])) == name else None


@dataclasses.dataclass(frozen=True)
class CompositeNameFormat(NameFormat[T]):
    """Saves under one format's names, and finds those of several."""

    write_name_format: NameFormat[T]
    read_name_formats: Sequence[NameFormat[T]]

    def __post_init__(self) -> None:
        if self.write_name_format not in self.read_name_formats:
            raise MismatchError(
                "write_name_format must be one of read_name_formats, or new steps are not found"
            )

    def build_name(self, step: int) -> str:
        return self.write_name_format.build_name(step)

    def find_all(self, base_path: PathLike) -> Iterator[T]:
        by_path: dict[str, Any] = {}
        for name_format in self.read_name_formats:
            found: Any
            for found in name_format.find_all(base_path):
                by_path.setdefault(str(found.path), found)
        return iter(by_path.values())

    def find_step(self, base_path: PathLike, step: int) -> T:
        reasons = []
        for name_format in self.read_name_formats:
            try:
                return name_format.find_step(base_path, step)
            except ValueError as error:
                reasons.append(str(error))
        raise MissingStepError(", and ".join(reasons))


def standard_name_format(
    *,
    step_prefix: str | None = None,
    step_format_fixed_length: int | None = None,
    single_host_load_and_broadcast: bool = False,
    temporary_path_cls: Any = None,
    atomicity_options: Any = None,
) -> NameFormat[Metadata]:
    """Makes the usual format of names: a number, with an optional prefix.

    Args:
        step_prefix: Comes before the number, with an underscore between them.
        step_format_fixed_length: The number is padded with zeros to this length.
        single_host_load_and_broadcast: Changes nothing. When a manager opens a run, only the
            primary process lists it anyway.
        temporary_path_cls: As the manager's `temporary_path_class`.
        atomicity_options: As the manager's.

    Returns:
        The format.
    """
    check_storage(temporary_path_class=temporary_path_cls)
    return StandardNameFormat(step_prefix, step_format_fixed_length, single_host_load_and_broadcast)


def composite_name_format(
    write_name_format: NameFormat[T], read_name_formats: Sequence[NameFormat[T]]
) -> NameFormat[T]:
    """Makes a format for a run whose names have changed.

    Args:
        write_name_format: Names new steps.
        read_name_formats: Find steps. The first that has a step is the one that counts.

    Returns:
        The format.

    Raises:
        ValueError: `write_name_format` is not among `read_name_formats`.
    """
    return CompositeNameFormat(write_name_format, read_name_formats)


def step_prefix_with_underscore(step_prefix: str | None) -> str:
    """Returns what comes before the number in a step's name."""
    return "" if step_prefix is None else f"{step_prefix}_"


def build_step_path(base_path: PathLike, name_format: NameFormat[Any], step: int) -> Path:
    """Returns where `step` is saved in the run at `base_path`."""
    return as_path(base_path) / name_format.build_name(step)


def find_step_path(
    base_path: PathLike,
    name_format: NameFormat[Any],
    *,
    step: int,
    include_uncommitted: bool = False,
) -> Path:
    """Returns the folder of a step, or with `include_uncommitted` that of its unfinished save.

    Raises:
        ValueError: There is no such step.
    """
    for unfinished in listing.all_temporary_paths(base_path) if include_uncommitted else ():
        if unfinished.get_final().name == name_format.build_name(step):
            return unfinished.get()
    return as_path(name_format.find_step(base_path, step).path)


def maybe_find_step_metadata(
    base_path: PathLike, name_format: NameFormat[T], *, step: int
) -> T | None:
    """Returns what `name_format` finds for `step`, or None if there is no such step."""
    try:
        return name_format.find_step(base_path, step)
    except ValueError:
        return None


def latest_step_metadata(root_path: PathLike, name_format: NameFormat[T]) -> T | None:
    """Returns the highest step that `name_format` finds, or None if there is none."""
    found: Iterator[Any] = name_format.find_all(root_path)
    return max(found, key=lambda one: (one.step, one.path.name), default=None)


def get_save_directory(
    step: int,
    directory: PathLike,
    name: str | None = None,
    step_prefix: str | None = None,
    override_directory: PathLike | None = None,
    step_format_fixed_length: int | None = None,
    step_name_format: NameFormat[Any] | None = None,
) -> Path:
    """Says where a step, or one of its items, is saved.

    Args:
        step: The step.
        directory: The run's folder.
        name: The item, if any.
        step_prefix: As in `standard_name_format`.
        override_directory: Stands for the step's folder.
        step_format_fixed_length: As in `standard_name_format`.
        step_name_format: Takes the place of the standard format.

    Returns:
        The folder.

    Raises:
        ValueError: `directory` is None.
    """
    if directory is None:
        raise MismatchError("get_save_directory needs a directory")
    name_format = step_name_format or StandardNameFormat(step_prefix, step_format_fixed_length)
    folder = as_path(override_directory or build_step_path(directory, name_format, step))
    return folder if name is None else folder / name
