"""A folder that is to hold a checkpoint in Orbax's format."""

import json
from collections.abc import Mapping, Sequence

from shardkeep import _engine
from shardkeep._arguments import Path
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep._errors import MismatchError
from shardkeep._records import OrbaxItem, ProcessReport, Sizes
from shardkeep._save import handshake
from shardkeep._save.destination import Destination
from shardkeep._save.snapshot import Snapshot
from shardkeep.orbax import _errors
from shardkeep.orbax._write.handlers import Handlers, operation_within
from shardkeep.orbax._write.items import (
    FilesItem,
    HandlerItem,
    Item,
    OrbaxOptions,
    Replace,
    TreeItem,
    metadata_json,
)
from shardkeep.orbax._write.trees import Trees


class OrbaxDestination(Destination):
    """Saves a snapshot of several items by name, or of one item that is the folder itself."""

    # Handlers need their folders in the caller's thread.
    begins_early = True
    options: OrbaxOptions

    def __init__(self, path: Path, options: OrbaxOptions) -> None:
        super().__init__(path, options)
        self.is_part = options.part_of_save

    def join(self, group: ProcessGroup) -> Operation:
        if not self.is_part:
            return super().join(group)
        within = operation_within(str(self.path), group)
        return within or Operation("item", group, subject=f"{self.path} {self.options.timeout}")

    def plan(self, snapshot: Snapshot) -> None:
        options = self.options
        group = self.operation.group
        is_composite = isinstance(snapshot.tree, Mapping)
        items: dict[str, Item] = dict(snapshot.tree) if is_composite else {"": snapshot.tree}
        if is_composite and not all(isinstance(name, str) and name for name in items):
            raise MismatchError(f"each item needs a name, and these are {list(items)}")
        trees = Trees(group)
        planned = []
        for name, item in items.items():
            tree = trees.add(name, item) if isinstance(item, TreeItem) else None
            files = dict(item.files) if isinstance(item, FilesItem) else {}
            if not name:
                files |= options.files
            planned.append(
                OrbaxItem(name, tree, list(files.items()), isinstance(item, HandlerItem))
            )
        if is_composite:
            planned.append(OrbaxItem("", None, list(options.files.items()), has_handler=False))
        handlers = {name: item.handler for name, item in items.items()}
        contents = trees.contents()
        self._save = _engine.OrbaxSave(
            self.location,
            items=planned,
            arrays=contents.specs,
            leaves=trees.leaves,
            layouts=contents.layouts,
            handlers=json.dumps(handlers if is_composite else handlers[""]),
            metadata=metadata_json(dict(options.custom_metadata or {})),
            commits=not self.is_part,
            process=group.position,
            processes=group.size,
            monitor=self.operation.monitor,
        )
        snapshot.attach(self._save.feed, contents)
        self._item_names = [name for name in items if name]
        with_handler = {name: item for name, item in items.items() if isinstance(item, HandlerItem)}
        self._handlers = Handlers(with_handler, self._save, self.operation)

    def folders_written(self) -> Sequence[str]:
        return [self.location, *map(self.location.child, self._item_names)]

    def begin(self) -> None:
        save = self._save
        replace = self.options.replace
        overwrite = replace in (Replace.CHECKPOINT, Replace.EVERYTHING)
        handshake.begin(self.operation, save, self.location, overwrite, lambda: save.begin(replace))
        if (mode := self.options.mode) is not None and self.operation.is_primary:
            for folder in filter(None, map(save.local_folder, ["", *self._item_names])):
                folder.chmod(folder.stat().st_mode & (mode | ~0o777))

    def after_snapshot(self) -> None:
        self._handlers.start()

    def write(self) -> ProcessReport:
        message, written = self._save.write(self.options.buffer_limit or self.options.half_limit)
        self.fed.wait()
        self.operation.check()
        self._handlers.wait()
        if self._handlers.need_upload:
            self.operation.from_primary("upload", self._make_way)
            written += self._handlers.upload()
        return ProcessReport(message, written)

    def commit(self, reports: list[bytes]) -> Sizes:
        if not self._handlers.need_upload:
            self._handlers.finalize()
        sizes = self._save.commit(reports)
        if self.options.on_commit is not None:
            self.options.on_commit()
        return sizes

    def after_commit(self) -> None:
        self._handlers.close()

    def abort(self) -> None:
        self._save.stop()
        # A handler may be writing in the caller's thread.
        self.fed.wait()
        self._handlers.close()
        operation = self.operation
        if operation.group.size == 1 or self._others_have_stopped() or operation.is_primary:
            self._save.abort()

    def explain(self, error: BaseException) -> BaseException:
        return _errors.translated(error)

    def _make_way(self) -> None:
        self._handlers.finalize()
        self._save.make_way()
