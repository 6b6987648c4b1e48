"""Runs users' handlers, which write files of their own in their items' folders."""

import functools
import pathlib
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence

from shardkeep import _engine, _threads
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep.orbax._write.items import HandlerItem

# The folders in which handlers are writing, each with the name of its item and with its save.
_in_use: dict[pathlib.Path, tuple[str, Operation]] = {}


def operation_within(path: str, group: ProcessGroup) -> Operation | None:
    """If a handler is saving in its item's folder, returns a part of the outer operation."""
    inner = pathlib.Path(path)
    for folder in (inner, *inner.parents):
        if (found := _in_use.get(folder)) and found[1].group == group:
            name, outer = found
            return outer.inner("item", f"{name}/{inner.relative_to(folder)}")
    return None


class Handlers:
    """This process's part in the items that handlers write.

    For a bucket, each process's handlers write in a local folder of its own, which it uploads.
    """

    def __init__(
        self, items: Mapping[str, HandlerItem], save: _engine.OrbaxSave, operation: Operation
    ) -> None:
        self._items = dict(items)
        self._save = save
        self._operation = operation
        self._folders: dict[str, pathlib.Path] = {}
        self._staged: list[str] = []
        self._waits: list[Callable[[], object]] = []
        # As in Orbax, blocking handlers have no time limit.
        self._is_asynchronous = False

    @property
    def need_upload(self) -> bool:
        return bool(self._staged)

    def start(self) -> None:
        """Calls each handler. This runs in the caller's thread, once the folders exist."""
        for name, item in self._items.items():
            if (folder := self._save.local_folder(name)) is None:
                folder = pathlib.Path(tempfile.mkdtemp(prefix="shardkeep-item-"))
                self._staged.append(name)
            self._folders[name] = folder
            _in_use[folder] = name, self._operation
            # Another host's client may remember that the folder did not exist.
            folder.mkdir(exist_ok=True)
            self._waits += item.save(folder) or ()

    def wait(self) -> None:
        """Waits for what `start` left running, until the save fails or times out."""
        waits, self._waits = self._waits, []
        if waits:
            self._is_asynchronous = True
            self._run_with_timeout(waits)

    def finalize(self) -> None:
        """Finalizes each item. The primary calls this once all processes have waited."""
        calls = [
            functools.partial(item.finalize, self._folders[name])
            for name, item in self._items.items()
            if item.finalize is not None
        ]
        if not self._is_asynchronous:
            for call in calls:
                call()
        elif calls:
            self._run_with_timeout(calls)

    def _run_with_timeout(self, calls: Sequence[Callable[[], object]]) -> None:
        done = _threads.submit(lambda: [call() for call in calls], "shardkeep-item", daemon=True)
        if not self._operation.wait_for(done, self._operation.timeout):
            raise TimeoutError(
                f"the handlers of the items {list(self._items)} have not finished in"
                f" {self._operation.timeout:g} s. If they are only slow, raise `timeout_secs`."
            )
        done.result()

    def upload(self) -> int:
        """Copies the local folders to the bucket, and returns the number of bytes."""
        return sum(self._save.upload(name, self._folders[name]) for name in self._staged)

    def close(self) -> None:
        """Removes the local copies, and lets go of what the handlers hold."""
        for folder in self._folders.values():
            _in_use.pop(folder, None)
        while self._staged:
            shutil.rmtree(self._folders[self._staged.pop()], ignore_errors=True)
        self._items.clear()
        self._waits.clear()
