"""`save` and `save_async`: the caller's thread takes the snapshot, and another does the rest."""

import concurrent.futures
import dataclasses
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal

from shardkeep import _arguments, _engine
from shardkeep._arguments import Path
from shardkeep._display import progress_bar
from shardkeep._distributed.operation import Operation
from shardkeep._save import handshake, pending, snapshot
from shardkeep._save.contents import Contents
from shardkeep._tree.leaves import metadata_entries, metric_values

_log = logging.getLogger("shardkeep")


@dataclasses.dataclass(frozen=True)
class SaveReport:
    """What a save did.

    Attributes:
        nbytes: Bytes in the arrays, of all processes.
        stored_bytes: Bytes in the checkpoint's files.
        written_bytes: Bytes that this process wrote.
        seconds: By phase. "snapshot" is how long `save_async` blocks, and overlaps with "write".
            "begin", "write" and "commit" follow one another, and "total" spans all.
    """

    nbytes: int
    stored_bytes: int
    written_bytes: int
    seconds: Mapping[str, float]


@dataclasses.dataclass(frozen=True)
class Options:
    overwrite: bool = False
    metadata: Mapping[Any, Any] | None = None
    compression: str = "auto"
    base: Path | None = None
    memory_limit: int | None = None
    timeout: float | None = 600
    storage_options: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)
    progress: bool = False
    # For a `Checkpointer`: its step's metrics, and whether its base is only an offer.
    metrics: Mapping[str, Any] | None = None
    base_is_optional: bool = False
    # The primary calls this once it has committed. If it raises, the save does, in all processes.
    on_commit: Callable[[], None] | None = None

    def checked(self) -> "Options":
        base = None if self.base is None else _arguments.location(self.base, self.storage_options)
        _arguments.choice("compression", self.compression, "auto", "float", "none")
        _arguments.seconds(self.timeout)
        limit = _arguments.byte_limit(self.memory_limit)
        return dataclasses.replace(self, base=base, memory_limit=limit)


def save(
    path: Path,
    tree: Any,
    *,
    overwrite: bool = False,
    metadata: Mapping[Any, Any] | None = None,
    compression: Literal["auto", "float", "none"] = "auto",
    base: Path | None = None,
    memory_limit: int | None = None,
    timeout: float | None = 600,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> SaveReport:
    """Saves a pytree in the folder `path`: atomically, durably and with checksums.

    In a `jax.distributed` job every process must call this, with the same path and tree.

    Args:
        path: The checkpoint's folder. Its parents are created.
        tree: Arrays, numbers, strings and bytes, in any containers.
        overwrite: Replace a checkpoint that is there. It stays whole until the new one is.
        metadata: Plain values, which `describe` gives back.
        compression: "auto" compresses for as long as the storage is slower than the CPU.
        base: An earlier checkpoint whose unchanged data is shared, not written again.
        memory_limit: Bytes of working memory beyond the arrays themselves.
        timeout: Seconds to wait for another process that makes no progress.
        storage_options: The endpoint, credentials and the like for `s3://`, `gs://` or `az://`.
        progress: Show a bar on standard error.
    """
    options = Options(
        overwrite, metadata, compression, base, memory_limit, timeout, storage_options, progress
    )
    return start(path, tree, options, background=False).result()


def save_async(
    path: Path,
    tree: Any,
    *,
    overwrite: bool = False,
    metadata: Mapping[Any, Any] | None = None,
    compression: Literal["auto", "float", "none"] = "auto",
    base: Path | None = None,
    memory_limit: int | None = None,
    timeout: float | None = 600,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> concurrent.futures.Future[SaveReport]:
    """As `save`, but returns once the values are safe from donation, deletion and mutation.

    A tree that cannot be stored raises here. Any later failure raises from the future, and is
    logged. The interpreter waits for pending saves before it exits.
    """
    options = Options(
        overwrite, metadata, compression, base, memory_limit, timeout, storage_options, progress
    )
    return start(path, tree, options, background=True)


def start(
    path: Path, tree: Any, options: Options, *, background: bool
) -> concurrent.futures.Future[SaveReport]:
    """Takes the snapshot. Unless in the `background`, also waits for the save to end."""
    began, monitor = time.perf_counter(), _engine.Monitor()
    operation = Operation("save", monitor=monitor)
    try:
        operation.timeout = _arguments.seconds(options.timeout)
        location, options = _arguments.location(path, options.storage_options), options.checked()
        contents = Contents(tree, operation.rank, len(operation.ranks))
        engine = _engine.Save(
            location,
            (contents.entries, contents.specs, contents.layouts),
            (metadata_entries(options.metadata), metric_values(options.metrics)),
            (operation.rank, len(operation.ranks)),
            monitor,
        )
    except BaseException as error:
        operation.leave(error)
        raise
    job = _Job(location, options, engine, operation, monitor, began)
    job.run_with(contents, background)
    return job.future


class _Job:
    def __init__(
        self,
        location: str,
        options: Options,
        engine: _engine.Save,
        operation: Operation,
        monitor: _engine.Monitor,
        began: float,
    ) -> None:
        self.future: concurrent.futures.Future[SaveReport] = pending.Future()
        self._location, self._options, self._engine = location, options, engine
        self._operation, self._monitor, self._began = operation, monitor, began
        self._seconds: dict[str, float] = {}
        self._earlier: list[concurrent.futures.Future[SaveReport]] = []
        self._fed, self._claimed = threading.Event(), threading.Lock()
        self._unattended = False
        # Copies of arrays and the engine's own buffers share the limit.
        self._half_limit = options.memory_limit and (options.memory_limit + 1) // 2

    def run_with(self, contents: Contents, background: bool) -> None:
        # Not a daemon, so that the interpreter waits for it.
        thread = threading.Thread(target=self._run, name="shardkeep", daemon=False)
        try:
            self._earlier = pending.saves_to(self._location, self._options.base)
            entry = pending.register(self._location, self.future)
            try:
                thread.start()
                self._feed(contents, self._half_limit, background)
            except RuntimeError:
                if thread.ident is not None:
                    raise
                # An interpreter that is exiting may start no thread, so all runs in this one.
                self._feed(contents, snapshot.UNLIMITED, background=False)
            entry.feeder, self._unattended = None, background
            self._fed.set()
            if thread.ident is None:
                self._run()
            # In an `atexit` hook, the interpreter has already done its waiting for threads.
            if not background or not threading.main_thread().is_alive():
                self.future.exception()
        except BaseException as error:
            self._operation.fail(error)
            self._fed.set()
            self._run()
            self.future.exception()
            raise

    def _feed(self, contents: Contents, staging: int | None, background: bool) -> None:
        snapshot.feed(self._engine, contents, staging=staging, background=background)
        self._engine.end_feed()
        self._seconds["snapshot"] = time.perf_counter() - self._began

    def _run(self) -> None:
        """Takes the save to its end, in the first thread that calls this."""
        if not self._claimed.acquire(blocking=False):
            return
        outcome: SaveReport | BaseException
        try:
            with self._operation:
                try:
                    while concurrent.futures.wait(self._earlier, 0.05).not_done:
                        self._operation.check()
                    with progress_bar.show(self._options.progress, "Saving", self._monitor):
                        outcome = self._save()
                except BaseException as error:
                    self._operation.fail(error)
                    self._engine.abort()
                    raise
        except BaseException as error:
            outcome = error
            self._fed.wait()
            if self._unattended:
                place = _engine.printable(self._location)
                _log.error("The save to %s failed. %s: %s", place, type(error).__name__, error)
        if isinstance(outcome, BaseException):
            self.future.set_exception(outcome)
        else:
            self.future.set_result(outcome)

    def _save(self) -> SaveReport:
        engine, operation, options = self._engine, self._operation, self._options
        started = time.perf_counter()
        transaction = handshake.begin(operation, engine, self._location, bool(options.overwrite))
        begun = time.perf_counter()
        operation.phase = "write"
        base = None if options.base is None else os.fspath(options.base)
        share, written = engine.write(
            transaction, options.compression, base, options.base_is_optional, self._half_limit
        )
        wrote = time.perf_counter()
        nbytes, stored, root = json.loads(operation.decide("commit", share, self._commit))
        ended = time.perf_counter()
        self._fed.wait()
        phases = {"begin": begun - started, "write": wrote - begun, "commit": ended - wrote}
        seconds = self._seconds | phases | {"total": ended - self._began}
        return SaveReport(nbytes, stored, written + root * operation.is_primary, seconds)

    def _commit(self, shares: list[bytes]) -> bytes:
        sizes = self._engine.commit(shares)
        if self._options.on_commit is not None:
            self._options.on_commit()
        return json.dumps(sizes).encode()
