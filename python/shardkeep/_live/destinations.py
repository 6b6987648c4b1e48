"""Where a published version goes: into a patch, into a checkpoint of its own, or both."""

import dataclasses
from typing import NamedTuple

from shardkeep import _engine
from shardkeep._arguments import Location
from shardkeep._distributed import calls
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep._errors import AlreadyExistsError
from shardkeep._records import ProcessReport, Sizes, Transaction
from shardkeep._save import handshake
from shardkeep._save.contents import Contents
from shardkeep._save.destination import CommonOptions, Destination
from shardkeep._save.driver import SaveJob
from shardkeep._save.native import FolderDestination, Options
from shardkeep._save.queue import SaveQueue
from shardkeep._save.snapshot import Snapshot


class Outlet(NamedTuple):
    """What all versions of one `Publisher` share."""

    directory: Location
    publisher: _engine.Publisher
    # The name of the dtype to which floats are cast.
    dtype: str | None
    options: CommonOptions
    # The full version that is being written beside later patches.
    background: SaveQueue


class VersionDestination(Destination):
    """The next position in the log."""

    def __init__(self, outlet: Outlet, number: int) -> None:
        super().__init__(outlet.directory, outlet.options)
        self.outlet = outlet
        self.number = number
        self.name = f"version {number} in {_engine.printable(outlet.directory)}"
        self.is_patch = False
        self._full_bytes = 0

    def join(self, group: ProcessGroup) -> Operation:
        return Operation("publication", group, subject=f"{self.path} {self.number}")

    def plan(self, snapshot: Snapshot) -> None:
        group = self.operation.group
        contents = Contents(snapshot.tree, group)
        self._id = snapshot.id
        self.publication = _engine.Publication(
            self.outlet.publisher,
            self.number,
            tree=contents.entries,
            arrays=contents.specs,
            layouts=contents.layouts,
            objects=contents.objects,
            dtype=self.outlet.dtype,
            process=group.position,
            processes=group.size,
            monitor=self.operation.monitor,
        )
        snapshot.attach(self.publication.feed, contents)

    def begin(self) -> None:
        def start() -> Transaction:
            return Transaction(self._id, self.publication.begin(self._id))

        place = f"{self.location}, version {self.number}"
        agreed = handshake.agree(self.operation, self.publication, place, False, start)
        self._id, self._full_name = agreed

    def write(self) -> ProcessReport:
        publication = self.publication
        try:
            found = publication.scan(self._full_name, self.options.half_limit)
        except AlreadyExistsError as error:
            # Only the primary sees that another publisher has taken over.
            raise self.operation.shared(error) from None
        self.is_patch = self.operation.gather("write", found, self._is_patch_worthwhile)
        if self.is_patch:
            return ProcessReport(publication.finish_patch(), publication.written())
        report = self._full_job().run(background=False).result()
        self._full_bytes = report.stored_bytes
        return ProcessReport(b"", publication.written() + report.written_bytes)

    def commit(self, reports: list[bytes]) -> Sizes:
        sizes = self.publication.commit(reports if self.is_patch else None)
        return sizes._replace(stored_bytes=sizes.stored_bytes + self._full_bytes)

    def after_commit(self) -> None:
        def is_full_due(are_writing: list[bool]) -> bool:
            return self.publication.tidy() and self.is_patch and not any(are_writing)

        background = self.outlet.background
        if self.operation.gather("clean-up", background.is_running, is_full_due):
            # If the last one failed, that has been logged, and this one makes up for it.
            background.dismiss()
            background.start(self._full_job())
        self.publication.keep()

    def abort(self) -> None:
        self.publication.abort()

    def _is_patch_worthwhile(self, found: list[tuple[str | None, int]]) -> bool:
        bases = {base for base, _ in found}
        changed = sum(nbytes for _, nbytes in found)
        return len(bases) == 1 and None not in bases and 2 * changed <= self.publication.nbytes

    def _full_job(self) -> SaveJob:
        options = dataclasses.replace(Options(**vars(self.options)), processes=self.operation.ranks)
        destination = _FullDestination(self, self.location.child(self._full_name), options)
        return SaveJob(destination, Snapshot(None, self._id))


class _FullDestination(FolderDestination):
    """An ordinary checkpoint of a version, whose arrays come from the publisher's host copy."""

    is_part = True

    def __init__(self, version: VersionDestination, path: Location, options: Options) -> None:
        super().__init__(path, options)
        self._version = version

    def join(self, group: ProcessGroup) -> Operation:
        version = self._version
        if not version.is_patch:
            return version.operation.inner("publication", "full")
        # It starts in another thread than the program's calls, so it is counted apart from them.
        series = f"full version of {version.location}"
        call = calls.next_call(series, group, str(self.path)) if group.size > 1 else None
        return Operation("save", group, call=call)

    def plan(self, snapshot: Snapshot) -> None:
        self._id = snapshot.id
        self._save = self._version.publication.full(self.operation.monitor)
        self._save.feed.end()

    def after_commit(self) -> None:
        if self._version.is_patch and self.operation.is_primary:
            self._version.outlet.publisher.sweep()
