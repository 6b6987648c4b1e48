"""How v1 describes a run and its steps, and its formats for their names."""

import dataclasses
import datetime
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from shardkeep._errors import AlreadyExistsError, NotFoundError
from shardkeep.orbax._paths import Path, PathLike
from shardkeep.orbax._run import listing, names
from shardkeep.orbax._run.names import NameFormat
from shardkeep.orbax._run.records import utc
from shardkeep.orbax.v1 import _metadata

T = TypeVar("T")


class StepAlreadyExistsError(AlreadyExistsError):
    """The run has this step, and the save is not to overwrite it. This is a `FileExistsError`."""


class StepNotFoundError(NotFoundError):
    """The run has no such step. This is a `FileNotFoundError`."""


@dataclasses.dataclass(frozen=True)
class _Numbered:
    step: int


@dataclasses.dataclass(frozen=True)
class CheckpointMetadata(_metadata.CheckpointMetadata[T], _Numbered):
    """Describes a step as `v1.CheckpointMetadata` does, with its `step` and its `metrics`."""

    _: dataclasses.KW_ONLY
    metrics: Any = None

    @property
    def time(self) -> datetime.datetime:
        """When it was committed."""
        return utc(listing.commit_seconds(self.path, self.commit_timestamp_nsecs))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RootMetadata:
    """A run's folder, and the `custom_metadata` that its first `Checkpointer` was given."""

    directory: Path
    custom_metadata: Any = None


@dataclasses.dataclass(frozen=True)
class DescribingNameFormat(NameFormat[CheckpointMetadata[None]]):
    """Gives what a format of v0's finds as `CheckpointMetadata`."""

    plain: NameFormat[names.Metadata]

    def build_name(self, step: int) -> str:
        return self.plain.build_name(step)

    def find_all(self, base_path: PathLike) -> Iterator[CheckpointMetadata[None]]:
        return iter(_described(lambda: self.plain.find_all(base_path)))

    def find_step(self, base_path: PathLike, step: int) -> CheckpointMetadata[None]:
        return _described(lambda: [self.plain.find_step(base_path, step)])[0]


def _described(find: Callable[[], Iterable[names.Metadata]]) -> list[CheckpointMetadata[None]]:
    return [
        CheckpointMetadata(
            found.step,
            found.path,
            metadata=None,
            init_timestamp_nsecs=notes.began,
            commit_timestamp_nsecs=notes.committed,
        )
        for found, notes in listing.with_notes(find)
    ]


def standard_name_format(
    *,
    step_prefix: str | None = None,
    step_format_fixed_length: int | None = None,
    single_host_load_and_broadcast: bool = False,
) -> NameFormat[CheckpointMetadata[None]]:
    """Makes the usual format of names, such as `100`, `000100` or `checkpoint_100`.

    Args:
        step_prefix: Comes before the number, with an underscore between them.
        step_format_fixed_length: The number is padded with zeros to this length.
        single_host_load_and_broadcast: Changes nothing. When a `Checkpointer` opens a run, only
            the primary process lists it anyway.

    Returns:
        The format.
    """
    return DescribingNameFormat(names.StandardNameFormat(step_prefix, step_format_fixed_length))
