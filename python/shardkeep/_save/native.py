"""Destinations in Shardkeep's own format."""

import dataclasses
import enum
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from shardkeep import _arguments, _engine
from shardkeep._arguments import Path
from shardkeep._errors import MismatchError
from shardkeep._records import ProcessReport, Sizes, Transaction
from shardkeep._save import handshake, stall
from shardkeep._save.contents import Contents
from shardkeep._save.destination import CommonOptions, Destination
from shardkeep._save.snapshot import Snapshot
from shardkeep._tree.leaves import metadata_entries, metric_values
from shardkeep._tree.pytrees import Flattened, is_jax_array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(CommonOptions):
    """The keywords of `save`, and what a `Checkpointer` adds to them."""

    overwrite: bool = False
    metadata: Mapping[Any, Any] | None = None
    compression: str = "auto"
    base: Path | None = None
    # For a `Checkpointer`: its step's metrics, and whether its base is only an offer.
    metrics: Mapping[str, Any] | None = None
    base_is_optional: bool = False

    def checked(self) -> Self:
        base = None if self.base is None else _arguments.location(self.base, self.storage_options)
        _arguments.choice("compression", self.compression, "auto", "float", "none")
        return dataclasses.replace(super().checked(), base=base)


class Existing(enum.StrEnum):
    """What a save does about the files that are in its folder already."""

    REFUSE = enum.auto()
    # Refuses only a checkpoint.
    KEEP_OTHER_FILES = enum.auto()
    OVERWRITE = enum.auto()


class NativeDestination(Destination):
    """A place for Shardkeep's format. All such places plan alike, so they can share a snapshot."""

    options: Options

    def plan(self, snapshot: Snapshot) -> None:
        group = self.operation.group
        contents = snapshot.contents or Contents(snapshot.tree, group)
        self._wait_for_scalars()
        self._id = snapshot.id
        self._save = _engine.Save(
            self.location,
            tree=contents.entries,
            arrays=contents.specs,
            layouts=contents.layouts,
            objects=contents.objects,
            metadata=metadata_entries(self.options.metadata),
            metrics=metric_values(self.options.metrics),
            process=group.position,
            processes=group.size,
            monitor=self.operation.monitor,
        )
        snapshot.attach(self._save.feed, contents)

    def _write_to(self, place: Transaction | _engine.LocalStep) -> ProcessReport:
        return self._save.write(
            place,
            compression=self.options.compression,
            base=self._base,
            base_is_optional=self.options.base_is_optional,
            memory_limit=self.options.half_limit,
        )

    @property
    def _base(self) -> str | None:
        return None if self.options.base is None else os.fspath(self.options.base)

    def _wait_for_scalars(self) -> None:
        """A metric such as the loss is often a JAX array, which the step has yet to compute."""
        arrays = [
            node
            for table in (self.options.metrics, self.options.metadata)
            if isinstance(table, Mapping)
            for _, node in Flattened(dict(table), any_keys=True).nodes
            if is_jax_array(node)
        ]
        if not stall.wait_until_computed(arrays, lambda: self.operation.failure is None):
            assert self.operation.failure is not None
            raise self.operation.failure


class FolderDestination(NativeDestination):
    """A folder that all processes see, on a file system or in a bucket."""

    _without_overwrite = Existing.REFUSE

    def folders_needed(self) -> Sequence[str | None]:
        return [self.location, self._base]

    def begin(self) -> None:
        overwrite = bool(self.options.overwrite)
        self._transaction = handshake.begin(
            self.operation, self._save, self.location, overwrite, self._claim
        )

    def write(self) -> ProcessReport:
        return self._write_to(self._transaction)

    def commit(self, reports: list[bytes]) -> Sizes:
        try:
            return self._save.commit(reports)
        except MismatchError as error:
            if self.operation.group.is_whole_job:
                raise
            # The engine knows each process only by its position.
            hint = "Here the processes are counted from 0 within `processes`."
            raise MismatchError(f"{error}\n  {hint}") from None

    def abort(self) -> None:
        if self.operation.group.size == 1:
            self._save.abort()
        # Until all have left, one may yet write files, and the tombstone must stay.
        elif self._save.abort_during_writes() and self._others_have_stopped():
            self._save.finish_abort()

    def _claim(self) -> Transaction:
        """In the primary, once all processes have agreed."""
        existing = Existing.OVERWRITE if self.options.overwrite else self._without_overwrite
        return self._save.begin(self._id, existing)
