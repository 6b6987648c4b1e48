"""The job that writes a checkpoint in Orbax's format."""

import dataclasses
import json
import time
from collections.abc import Mapping

from shardkeep import _arguments, _engine, _threads
from shardkeep._arguments import Path
from shardkeep._display import activity
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep._errors import MismatchError
from shardkeep._records import OrbaxItem, Sizes, StepFields
from shardkeep._save import handshake, pending, snapshot, stall
from shardkeep._save.api import SaveReport
from shardkeep._save.job import Job
from shardkeep.orbax._write.handlers import Handlers, operation_within
from shardkeep.orbax._write.items import (
    FilesItem,
    HandlerItem,
    Item,
    OrbaxOptions,
    Replace,
    TreeItem,
)
from shardkeep.orbax._write.trees import Trees, to_json


class OrbaxSaveJob(Job[SaveReport]):
    """A save of named `items`, or of one item that is the folder itself.

    Handlers need their folders in the caller's thread. So that thread waits for earlier saves to
    the same path, and claims the folder, before it takes the snapshot.
    """

    def __init__(self, path: Path, items: Item | Mapping[str, Item], options: OrbaxOptions) -> None:
        self._began = time.perf_counter()
        self._stopwatch = stall.Stopwatch()
        group = ProcessGroup.of(options.processes)
        self._path, self._is_composite = path, isinstance(items, Mapping)
        self._items = dict(items) if isinstance(items, Mapping) else {"": items}
        # The argument may be an iterator, which can be read only once.
        self._options = dataclasses.replace(options, processes=None)
        self._save: _engine.OrbaxSave | None = None
        self._handlers: Handlers | None = None
        self._seconds: dict[str, float] = {}
        # The save that an item is a part of reports its failure.
        self.is_save = not options.part_of_save
        kind = "item" if options.part_of_save else "save"
        subject = f"{path} {options.timeout}"
        within = operation_within(str(path), group) if options.part_of_save else None
        super().__init__(within or Operation(kind, group, subject=subject), _threads.Future())

    def run(self, *, background: bool) -> _threads.Future[SaveReport]:
        try:
            return super().run(background=background)
        except Exception as error:
            # Another process's failure cancels the caller's wait, or removes a handler's folder.
            # It is never why this process's own items were refused.
            first = self.operation.failure
            if first is None or first is error or self._save is None:
                raise
            raise self.explain(first) from None

    def prepare(self) -> None:
        operation, options = self.operation, self._options
        items, self._items = self._items, {}
        operation.timeout = _arguments.seconds(options.timeout)
        self._location = location = _arguments.location(self._path, options.storage_options)
        self.title = f"The save to {_engine.printable(location)}"
        self.destination = str(location)
        # Copies of arrays and the engine's own buffers share the limit.
        limit = _arguments.byte_limit(options.memory_limit)
        self._half_limit = limit and (limit + 1) // 2
        self._save = save = self._plan(items)
        with_handler = {name: item for name, item in items.items() if isinstance(item, HandlerItem)}
        self._handlers = Handlers(with_handler, save, operation)

        earlier = pending.saves_to(location)
        for folder in [location, *(location.child(name) for name in items if name)]:
            pending.register(folder, self.future, self.fed)
        for future in earlier:
            while not future.wait(0.05):
                operation.check()
        started = time.perf_counter()
        replace = Replace.EVERYTHING if options.force else options.replace
        overwrites = replace in (Replace.CHECKPOINT, Replace.EVERYTHING)
        handshake.begin(operation, save, location, overwrites, lambda: save.begin(replace))
        if options.mode is not None and operation.is_primary:
            for folder_path in filter(None, map(save.local_folder, {"", *items})):
                folder_path.chmod(folder_path.stat().st_mode & (options.mode | ~0o777))
        self._seconds["begin"] = time.perf_counter() - started

    def feed(self, *, background: bool, is_working: bool) -> None:
        assert self._save is not None and self._handlers is not None
        contents = self._contents
        # The job must not keep arrays alive that the caller may now delete.
        del self._contents
        # With no thread to write them, waiting for copies to be written would never end.
        staging = self._half_limit if is_working else snapshot.UNLIMITED
        snapshot.feed(self._save, contents, staging=staging, background=background and is_working)
        self._save.end_feed()
        self._handlers.start()
        self._seconds["snapshot"] = self._stopwatch.stall()

    def work(self) -> SaveReport:
        save, handlers, operation = self._save, self._handlers, self.operation
        assert save is not None and handlers is not None
        started, operation.phase = time.perf_counter(), "write"
        message, written = save.write(self._half_limit)
        self.fed.wait()
        operation.check()
        handlers.wait()
        if handlers.need_upload:
            operation.decide("upload", b"", self._make_way)
            written += handlers.upload()
        wrote = time.perf_counter()
        sizes = Sizes._make(json.loads(operation.decide("commit", message, self._commit)))
        handlers.close()
        ended = time.perf_counter()
        total = ended - self._began
        seconds = self._seconds | {
            "write": wrote - started,
            "commit": ended - wrote,
            "total": total,
        }
        if not self._options.part_of_save:
            held = seconds["snapshot"] if self.is_unattended else self._stopwatch.stall()
            place = _engine.printable(self._location)
            held += self._options.waited
            activity.record("save", place, sizes.nbytes, seconds=total, stall=held)
        return SaveReport(sizes.nbytes, sizes.stored_bytes, written, seconds)

    def discard(self) -> None:
        if self._save is None:
            return
        self._save.stop()
        # A handler may be writing in the caller's thread.
        self.fed.wait()
        if self._handlers is not None:
            self._handlers.close()
        operation = self.operation
        if operation.group.size == 1 or self.others_have_stopped() or operation.is_primary:
            self._save.abort()

    def _plan(self, items: Mapping[str, Item]) -> _engine.OrbaxSave:
        options, group = self._options, self.operation.group
        if self._is_composite and not all(isinstance(name, str) and name for name in items):
            raise MismatchError(f"each item needs a name, and these are {list(items)}")
        trees, planned = Trees(group), []
        for name, item in items.items():
            tree = trees.add(name, item) if isinstance(item, TreeItem) else None
            files = dict(item.files) if isinstance(item, FilesItem) else {}
            if not name:
                files |= options.files
            planned.append(
                OrbaxItem(name, tree, list(files.items()), isinstance(item, HandlerItem))
            )
        if self._is_composite:
            planned.append(OrbaxItem("", None, list(options.files.items()), has_handler=False))
        handlers = {name: item.handler for name, item in items.items()}
        notes = StepFields(
            handlers=json.dumps(handlers if self._is_composite else handlers[""]),
            metadata=to_json("custom_metadata", dict(options.custom_metadata or {})),
            metrics=to_json("metrics", {} if options.metrics is None else options.metrics),
        )
        self._contents = trees.contents()
        return _engine.OrbaxSave(
            self._location,
            items=planned,
            arrays=self._contents.specs,
            leaves=trees.leaves,
            layouts=self._contents.layouts,
            notes=notes,
            commits=not options.part_of_save,
            process=group.position,
            processes=group.size,
            monitor=self.operation.monitor,
        )

    def _make_way(self, _: list[bytes]) -> bytes:
        assert self._save is not None and self._handlers is not None
        self._handlers.finalize()
        self._save.make_way()
        return b""

    def _commit(self, reports: list[bytes]) -> bytes:
        assert self._save is not None and self._handlers is not None
        if not self._handlers.need_upload:
            self._handlers.finalize()
        sizes = self._save.commit(reports)
        if self._options.on_commit is not None:
            self._options.on_commit()
        return json.dumps(sizes).encode()
