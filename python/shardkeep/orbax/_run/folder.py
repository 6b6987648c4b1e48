"""A run whose steps lie in one folder under Orbax's names, on a file system or in a bucket."""

import dataclasses
import functools
import json
import os
import time
import urllib.parse
from collections.abc import Callable, Collection, Mapping
from typing import Any

from shardkeep import _engine
from shardkeep._arguments import Location
from shardkeep._errors import CorruptError, MismatchError, log
from shardkeep._records import State, StepNotes
from shardkeep.orbax import _entries
from shardkeep.orbax._paths import Path, PathLike, as_path, location, read_json
from shardkeep.orbax._run import listing, names
from shardkeep.orbax._run.names import NameFormat, StandardNameFormat
from shardkeep.orbax._run.records import CheckpointInfo, utc
from shardkeep.orbax._trees.descriptions import RootMetadata
from shardkeep.orbax._uncovered import refuse

METADATA_ITEM_NAME = "metadata"
# The second is the name that old versions of Orbax gave it.
_ROOT_METADATA_FILES = ("_ROOT_METADATA", "metadata")
# Where folders cannot be exchanged, a step has this in its name while another takes its place.
_MOVED_ASIDE = ".replaced-"


def is_same(one: PathLike, other: PathLike) -> bool:
    """Whether two paths, or two URLs, lead to one folder."""
    return os.path.realpath(location(one)) == os.path.realpath(location(other))


@dataclasses.dataclass
class FolderDeletion:
    """The plan to delete a step but for users' files in it, or to move all of it to `trash`."""

    folder: Location
    trash: Location | None = None
    # If it is set, retention asks. The step then stays if a reader holds it, and this is called.
    on_spared: Callable[[], None] | None = None
    # It is known once the plan has run.
    nbytes: int = 0

    @property
    def place(self) -> str:
        return _engine.printable(self.folder)

    def run(self) -> None:
        by_retention = self.on_spared is not None
        nbytes = _engine.remove_orbax_step(self.folder, self.trash, by_retention=by_retention)
        self.nbytes = nbytes or 0
        if nbytes is None and self.on_spared is not None:
            self.on_spared()


class RunFolder:
    """Names, lists and removes the steps of one run. It never talks to the job's other processes.

    Deleted steps go to `trash_folder` in the run's folder, or to `trash_in_bucket` at the root of
    its bucket, if either is given.
    """

    def __init__(
        self,
        directory: PathLike,
        name_format: NameFormat[Any],
        *,
        trash_folder: str | None = None,
        trash_in_bucket: str | None = None,
    ) -> None:
        self.name = location(directory)
        self.directory = as_path(self.name)
        self.name_format = name_format
        self._trash_folder = trash_folder
        self._trash_in_bucket = trash_in_bucket
        self._has_swept = False
        # Steps that have expired since the last listing, but were held. Later passes try again.
        self._spared: set[int] = set()
        # As of the last listing. No policy can judge these steps, so none deletes them.
        self.with_damaged_metrics: set[int] = set()
        if trash_in_bucket is not None and self.name.is_local:
            refuse("`todelete_full_path` outside a bucket", "Use `todelete_subdir`.")
        if trash_folder is not None and is_same(self.directory / trash_folder, self.name):
            raise MismatchError("todelete_subdir must not be the run's own folder")

    def path_to_save(self, step: int) -> Path:
        return names.build_step_path(self.directory, self.name_format, step)

    def path_of(self, step: int) -> Path:
        """Where the step is, or else where it would be saved."""
        try:
            return self.path_to_read(step)
        except ValueError:
            return self.path_to_save(step)

    def path_to_read(self, step: int, directory: PathLike | None = None) -> Path:
        """Raises `ValueError` if the format has to look for the step, and does not find it."""
        directory = self.directory if directory is None else directory
        if isinstance(self.name_format, StandardNameFormat):
            return names.build_step_path(directory, self.name_format, step)
        return names.find_step_path(directory, self.name_format, step=step)

    def steps(self) -> list[CheckpointInfo]:
        """The finished steps, ascending."""
        self._spared.clear()
        by_step: dict[int, tuple[Any, StepNotes]] = {}
        for found, notes in listing.with_notes(lambda: self.name_format.find_all(self.directory)):
            by_step.setdefault(found.step, (found.path, notes))
        damaged = {step for step, (_, notes) in by_step.items() if notes.has_damaged_metrics}
        for step in sorted(damaged - self.with_damaged_metrics):
            log.warning("The metrics of step %d are damaged, so no policy will delete it.", step)
        self.with_damaged_metrics = damaged
        return [
            CheckpointInfo(step, utc(listing.commit_seconds(path, notes.committed)), notes.metrics)
            for step, (path, notes) in sorted(by_step.items())
        ]

    def has(self, step: int) -> bool:
        return self._find(step) is not None

    def _find(self, step: int) -> Any:
        return names.maybe_find_step_metadata(self.directory, self.name_format, step=step)

    def was_saved_since(self, step: int, nanoseconds: int) -> bool:
        """Whether the step is finished, by a save that began no sooner than that."""
        found = self._find(step)
        return found is not None and (listing.read_notes([found.path])[0].began or 0) >= nanoseconds

    def create(self, mode: int | None) -> None:
        is_new = self.name.is_local and not os.path.isdir(self.name)
        if is_new and mode is not None:
            os.makedirs(self.name, mode, exist_ok=True)
        elif is_new:
            _engine.put_files(self.name, [])

    def plan_deletion(self, step: int) -> list[FolderDeletion]:
        """Empty if the step is not there."""
        if (found := self._find(step)) is None:
            return []
        return [FolderDeletion(location(found.path), self._trash_for(step))]

    def plan_expiry(self, expired: Collection[int], kept: Collection[int]) -> list[FolderDeletion]:
        """As `plan_deletion`, for steps that a policy has let go, now or while they were held."""
        steps = sorted(self._spared.difference(kept).union(expired))
        self._spared.clear()
        return [
            dataclasses.replace(deletion, on_spared=functools.partial(self._spared.add, step))
            for step in steps
            for deletion in self.plan_deletion(step)
        ]

    def plan_sweep(self) -> list[FolderDeletion]:
        """The deletions that an earlier job was killed in. Only the first call looks for them."""
        if self._has_swept:
            return []
        self._has_swept = True
        left = [entry for entry in _entries.entries(self.name) if entry.state is State.HALF_DELETED]
        return [FolderDeletion(self.name.child(entry.name)) for entry in left]

    def put_back_replaced(self) -> None:
        """Gives a step its name back, if a job was killed in the middle of replacing it."""
        if self.name.is_local and any(_MOVED_ASIDE in at for at in _engine.folder_names(self.name)):
            _engine.clean_orbax_run(self.name)

    def remove_unfinished(self) -> None:
        """Removes all unfinished saves, even those that another job is still writing."""
        _engine.clean_orbax_run(self.name)
        for name in listing.unfinished(self.name):
            FolderDeletion(self.name.child(name)).run()

    def _trash_for(self, step: int) -> Location | None:
        name = self.name_format.build_name(step)
        url = urllib.parse.urlsplit(self.name)
        stamp = utc(time.time()).strftime("%Y%m%d-%H%M%S-%f")
        if self._trash_in_bucket is not None:
            folder = self._trash_in_bucket.strip("/")
            return location(f"{url.scheme}://{url.netloc}/{folder}/{name}-{stamp}")
        # Orbax says that Cloud Storage has no such folder, so no user expects to have to empty it.
        if self._trash_folder is None or url.scheme == "gs":
            return None
        trash = location(self.directory / self._trash_folder)
        # An earlier step of the same number stays in the trash too.
        return trash.child(f"{name}-{stamp}" if _engine.folder_names(trash.child(name)) else name)

    def write_root_metadata(self, custom_metadata: Mapping[str, Any]) -> None:
        """What an earlier job has written stays."""
        folder = self.name.child(METADATA_ITEM_NAME)
        file = _ROOT_METADATA_FILES[0]
        if file not in _engine.folder_names(folder):
            fields = {"internal_metadata": {}, "custom_metadata": dict(custom_metadata)}
            _engine.put_files(folder, [(file, json.dumps(fields).encode())])

    def read_root_metadata(self) -> RootMetadata | None:
        for file in _ROOT_METADATA_FILES:
            path = self.directory / METADATA_ITEM_NAME / file
            if (fields := read_json(path)) is None:
                continue
            if not isinstance(fields, dict):
                raise CorruptError(f"{_engine.printable(str(path))} is not a JSON object")
            internal, custom = (fields.pop(f"{k}_metadata", None) for k in ("internal", "custom"))
            # Old versions wrote the user's own fields at the top.
            return RootMetadata(internal_metadata=internal or {}, custom_metadata=custom or fields)
        return None
