"""The job that writes a checkpoint in Orbax's format."""

import base64
import json
import os
import pathlib
import secrets
import shutil
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from shardkeep import _arguments, _engine, _threads
from shardkeep._arguments import Path
from shardkeep._devices.boxes import Box
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep._errors import AlreadyExistsError, UnsupportedError
from shardkeep._records import (
    Conversion,
    NodeKind,
    Piece,
    StoredArray,
    TreeInMemory,
    View,
)
from shardkeep._save import pending
from shardkeep._save.api import SaveReport
from shardkeep._save.job import Job
from shardkeep._save.orbax import shardings
from shardkeep._save.orbax.folders import TEMPORARY_SUFFIX, put_files
from shardkeep._save.orbax.items import FilesItem, Item, OrbaxOptions, TreeItem
from shardkeep._tree import pytrees
from shardkeep._tree.leaves import Refusal, as_data


class OrbaxSaveJob(Job[SaveReport]):
    """A save of named `items`, or of one item that is the folder itself."""

    def __init__(self, path: Path, items: Item | Mapping[str, Item], options: OrbaxOptions) -> None:
        self._path, self._options, self._began = path, options, time.time_ns()
        self._items = dict(items) if isinstance(items, Mapping) else {"": items}
        self._waits: list[Callable[[], object]] = []
        self._folder: pathlib.Path | None = None
        kind = "item" if options.part_of_save else "save"
        super().__init__(Operation(kind, ProcessGroup.of(options.processes)), _threads.Future())

    def prepare(self) -> None:
        options = self._options
        self._location = location = _arguments.location(self._path, options.storage_options)
        if not location.is_local or self.operation.group.size > 1:
            raise UnsupportedError("Orbax's format needs one process and a local folder")
        pending.wait_for(location)
        folder = pathlib.Path(location)
        if not options.part_of_save:
            if folder.exists() and not options.force:
                raise AlreadyExistsError(f"{_engine.printable(location)} already exists")
            self._folder = folder = pathlib.Path(
                f"{location}{TEMPORARY_SUFFIX}-{secrets.token_hex(8)}"
            )
        pending.register(location, self.future, self.fed)
        put_files(folder, options.files)
        for name, item in self._items.items():
            put_files(folder / name, item.files if isinstance(item, FilesItem) else {})
            if isinstance(item, TreeItem):
                _write_tree(folder / name, item)
            elif not isinstance(item, FilesItem):
                self._waits += item.save(folder / name) or ()

    def work(self) -> SaveReport:
        options, folder = self._options, self._folder
        for wait in self._waits:
            wait()
        for name, item in self._items.items():
            if finalize := getattr(item, "finalize", None):
                finalize((folder or pathlib.Path(self._location)) / name)
        if folder is not None:
            handlers = {name: item.handler for name, item in self._items.items()}
            step = {
                "item_handlers": handlers.get("", handlers),
                "metrics": options.metrics or {},
                "performance_metrics": {},
                "init_timestamp_nsecs": self._began,
                "commit_timestamp_nsecs": time.time_ns(),
                "custom_metadata": dict(options.custom_metadata or {}),
            }
            put_files(folder, {"_CHECKPOINT_METADATA": json.dumps(step).encode()})
            for name in {"", *handlers}:
                put_files(folder / name, {"commit_success.txt": b"Committed by Shardkeep\n"})
            if options.force and os.path.exists(self._location):
                os.rename(self._location, f"{folder}-old")
            folder.rename(self._location)
            shutil.rmtree(f"{folder}-old", ignore_errors=True)
        if options.on_commit is not None:
            options.on_commit()
        return SaveReport(0, 0, 0, {"total": (time.time_ns() - self._began) / 1e9})

    def discard(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)


def _write_tree(folder: pathlib.Path, item: TreeItem) -> None:
    notes: dict[str, tuple[str, str | None]] = {}
    arrays: list[Any] = []
    stored: list[StoredArray] = []

    def store(path: pytrees.KeyPath, leaf: Any) -> tuple[NodeKind, Any]:
        if isinstance(leaf, str | None):
            return NodeKind.VALUE, leaf
        is_number = isinstance(leaf, int | float | complex | np.generic)
        try:
            data = as_data(np.asarray(leaf) if is_number else leaf)
        except Refusal as refusal:
            raise UnsupportedError(f"{pytrees.name(path)}: {refusal}") from None
        if data is None:
            raise UnsupportedError(f"{pytrees.name(path)} cannot be stored")
        name, given = ".".join(map(str, path)), item.leaf_options and item.leaf_options(path, leaf)
        if pytrees.is_jax_array(leaf):
            notes[name] = "jax.Array", shardings.spell(leaf.sharding)
        elif is_number:
            notes[name] = "scalar", None
        arrays.append(array := np.asarray(data[0], given.dtype if given else None))
        stored.append(StoredArray(array.shape, array.dtype.name, data[1]))
        return NodeKind.ARRAY, len(arrays) - 1

    def lend(regions: Any) -> list[Piece]:
        boxes = [(n, Box(tuple(start), tuple(shape))) for n, start, shape in regions]
        return [
            Piece(n, box.start, arrays[n][(*box.slices_in(Box.whole(arrays[n].shape)), ...)])
            for n, box in boxes
        ]

    def simplify(path: pytrees.KeyPath, node: Any) -> Any:
        return None if getattr(node, "_fields", None) == () else node

    entries = pytrees.Flattened(item.tree, simplify).entries(store)
    options = Conversion(
        "orbax", View(None, None, (), None), None, True, None, False, "auto", None, None
    )
    _engine.convert(TreeInMemory(entries, stored, lend), str(folder), options, _engine.Monitor())
    (folder / "_CHECKPOINT_METADATA").unlink()
    metadata = json.loads((folder / "_METADATA").read_bytes())
    metadata["custom_metadata"] = item.custom_metadata
    for leaf in metadata["tree_metadata"].values():
        if note := notes.get(".".join(key["key"] for key in leaf["key_metadata"])):
            leaf["value_metadata"]["value_type"] = note[0]
    spelt = {base64.urlsafe_b64encode(k.encode()).decode(): v for k, (_, v) in notes.items() if v}
    files = {"_METADATA": metadata} | ({"_sharding": spelt} if spelt else {})
    put_files(folder, {name: json.dumps(value).encode() for name, value in files.items()})
