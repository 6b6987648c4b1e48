"""`save` and `save_async`: the caller's thread takes the snapshot, and another does the rest."""

import concurrent.futures
import dataclasses
import json
import os
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

from shardkeep import _arguments, _engine, _threads
from shardkeep._arguments import Path
from shardkeep._display import activity, progress_bar
from shardkeep._distributed.group import ProcessGroup, checked_ranks
from shardkeep._distributed.operation import Operation
from shardkeep._errors import MismatchError, releasing_on_error
from shardkeep._records import Sizes, Transaction
from shardkeep._save import handshake, pending, snapshot, stall
from shardkeep._save.contents import Contents
from shardkeep._save.job import Job
from shardkeep._tree.leaves import metadata_entries, metric_values
from shardkeep._tree.pytrees import Flattened, is_jax_array


@dataclasses.dataclass(frozen=True)
class SaveReport:
    """What a save did.

    Attributes:
        nbytes: Bytes in the arrays, of all processes.
        stored_bytes: Bytes in the checkpoint's files.
        written_bytes: Bytes that this process wrote.
        seconds: By phase. "snapshot" is how long `save_async` blocks, without the wait for JAX to
            compute the arrays. It overlaps with "write". "begin", "write" and "commit" follow one
            another, and "total" spans all.
        is_local: Whether the step went only to a `Checkpointer`'s `local` folders. Then "copy"
            comes between "write" and "commit", and no size counts the copies on other hosts.
    """

    nbytes: int
    stored_bytes: int
    written_bytes: int
    seconds: Mapping[str, float]
    is_local: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `save`, and what the package itself can add to them."""

    overwrite: bool = False
    metadata: Mapping[Any, Any] | None = None
    compression: str = "auto"
    base: Path | None = None
    memory_limit: int | None = None
    timeout: float | None = 600
    processes: Collection[int] | None = None
    storage_options: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)
    progress: bool = False
    # For a `Checkpointer`: its step's metrics, and whether its base is only an offer.
    metrics: Mapping[str, Any] | None = None
    base_is_optional: bool = False
    # Whether the folder may hold other files, even without `overwrite`.
    beside: bool = False
    # Seconds for which the caller was held up before this save could begin.
    waited: float = 0.0
    # The primary calls these before it writes, and once it has committed. If one raises, the save
    # does, in all processes.
    on_begin: Callable[[], None] | None = None
    on_commit: Callable[[], None] | None = None
    # After that, it gives this the names of the leaves that have NaNs or infinities.
    on_counted: Callable[[list[str]], None] | None = None

    def checked(self) -> "Options":
        base = None if self.base is None else _arguments.location(self.base, self.storage_options)
        _arguments.choice("compression", self.compression, "auto", "float", "none")
        _arguments.seconds(self.timeout)
        limit = _arguments.byte_limit(self.memory_limit)
        processes = checked_ranks(self.processes)
        return dataclasses.replace(self, base=base, memory_limit=limit, processes=processes)


@releasing_on_error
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
    processes: Collection[int] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> SaveReport:
    """Saves a pytree in the folder `path`: atomically, durably and with checksums.

    In a `jax.distributed` job all `processes` must call this, with the same path and tree. Other
    threads must not write to the tree's NumPy arrays during the call, which reads them in place.

    Args:
        path: The checkpoint's folder. Its parents are created.
        tree: Arrays, numbers, strings and bytes, in any containers.
        overwrite: Replace a checkpoint that is there. It stays whole until the new one is.
        metadata: Plain values, which `describe` gives back.
        compression: "auto" compresses only where that makes the save faster, "float" compresses as
            much as it can, and "none" stores raw bytes. All are lossless.
        base: An earlier checkpoint whose unchanged data is shared, not written again.
        memory_limit: Bytes of working memory beyond the arrays themselves.
        timeout: Seconds to wait for another process that makes no progress.
        processes: The indices of the processes that make this call. By default, all.
        storage_options: The endpoint, credentials and the like for `s3://`, `gs://` or `az://`.
        progress: Show a bar on standard error.

    Returns:
        The sizes of the checkpoint, and the time that each phase took.

    Raises:
        AlreadyExistsError: The folder is taken, and `overwrite` is not set.
        UnsupportedError: A leaf or a key cannot be stored. The message names it.
        MismatchError: An option is invalid, an array has shards outside `processes`, or the
            processes passed different paths or trees.
        NotFoundError: There is no checkpoint at `base`.
        StorageError: The storage failed.
        PeerError: Another process failed, died, or made no progress for `timeout` seconds.

    Example:
        ```python
        report = sk.save("run/final", {"params": params, "step": 1000})
        params = sk.load("run/final")["params"]
        ```
    """
    options = Options(
        overwrite=overwrite,
        metadata=metadata,
        compression=compression,
        base=base,
        memory_limit=memory_limit,
        timeout=timeout,
        processes=processes,
        storage_options=storage_options,
        progress=progress,
    )
    return start(path, tree, options, background=False).result()


@releasing_on_error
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
    processes: Collection[int] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> concurrent.futures.Future[SaveReport]:
    """As `save`, but returns once the values are safe from donation, deletion and mutation.

    Saves to one folder commit in the order of their calls, and a load of that folder waits for
    them. The interpreter waits for pending saves before it exits. If one has failed, and the
    program has not read that from its future, it does not exit with status 0.

    Args:
        path: The checkpoint's folder. Its parents are created.
        tree: Arrays, numbers, strings and bytes, in any containers.
        overwrite: Replace a checkpoint that is there. It stays whole until the new one is.
        metadata: Plain values, which `describe` gives back.
        compression: "auto" compresses only where that makes the save faster, "float" compresses as
            much as it can, and "none" stores raw bytes. All are lossless.
        base: An earlier checkpoint whose unchanged data is shared, not written again.
        memory_limit: Bytes of working memory beyond the arrays themselves. If copies of the arrays
            need more, this call waits until enough of them are written.
        timeout: Seconds to wait for another process that makes no progress.
        processes: The indices of the processes that make this call. By default, all.
        storage_options: The endpoint, credentials and the like for `s3://`, `gs://` or `az://`.
        progress: Show a bar on standard error.

    Returns:
        A future of the report, which is done once the checkpoint is durable. It cannot be
        cancelled. It raises the errors of `save` that are not listed below, and logs them.

    Raises:
        UnsupportedError: A leaf or a key cannot be stored. The message names it.
        MismatchError: An option is invalid, or an array has shards outside `processes`.

    Example:
        ```python
        saving = sk.save_async("run/1000", state)
        state = train_step(state, batch)  # This may donate `state`.
        saving.result()
        ```
    """
    options = Options(
        overwrite=overwrite,
        metadata=metadata,
        compression=compression,
        base=base,
        memory_limit=memory_limit,
        timeout=timeout,
        processes=processes,
        storage_options=storage_options,
        progress=progress,
    )
    return start(path, tree, options, background=True)


def start(
    path: Path, tree: Any, options: Options, *, background: bool
) -> concurrent.futures.Future[SaveReport]:
    """Takes the snapshot. Unless in the `background`, also waits for the save to end."""
    return SaveJob(path, tree, options).run(background=background)


class SaveJob(Job[SaveReport]):
    """A save in Shardkeep's own format. It starts to write once earlier saves to its folder end.

    A `twin` is a save of the same tree to another place, whose `save_id` this one takes. If the
    twin has been prepared and not yet fed, this one's snapshot feeds both.
    """

    def __init__(
        self,
        path: Path,
        tree: Any,
        options: Options,
        *,
        save_id: str | None = None,
        twin: "SaveJob | None" = None,
    ) -> None:
        self._began = time.perf_counter()
        self._stopwatch = stall.Stopwatch()
        group = ProcessGroup.of(options.processes)
        self._path, self._tree = path, tree
        # The argument may be an iterator, which can be read only once.
        self._options = dataclasses.replace(options, processes=None)
        self._save: _engine.Save | None = None
        self._seconds: dict[str, float] = {}
        self._contents: Contents | None = None
        # Only the primary's counts. Without one, the engine draws it.
        self.save_id: str | None = save_id if twin is None else twin.save_id
        self._twin = twin
        super().__init__(self._join(group), _threads.Future())

    def _join(self, group: ProcessGroup) -> Operation:
        return Operation("save", group, subject=f"{self._path} {self._options.timeout}")

    def prepare(self) -> None:
        operation, tree, self._tree = self.operation, self._tree, None
        operation.timeout = _arguments.seconds(self._options.timeout)
        self._location = _arguments.location(self._path, self._options.storage_options)
        self.title = f"The save to {_engine.printable(self._location)}"
        self.destination = str(self._location)
        self._options = options = self._options.checked()
        self._base = None if options.base is None else os.fspath(options.base)
        # Copies of arrays and the engine's own buffers share the limit.
        self._half_limit = options.memory_limit and (options.memory_limit + 1) // 2
        twin, self._twin, unfed = self._twin, None, None
        if twin is not None and twin._contents is not None:
            self._contents, twin._contents, unfed = twin._contents, None, twin._save
        else:
            self._contents = Contents(tree, operation.group)
        self._wait_for_scalars()
        self._save = _engine.Save(
            self._location,
            tree=self._contents.entries,
            arrays=self._contents.specs,
            layouts=self._contents.layouts,
            objects=self._contents.objects,
            metadata=metadata_entries(options.metadata),
            metrics=metric_values(options.metrics),
            process=operation.group.position,
            processes=operation.group.size,
            monitor=operation.monitor,
            save_id=self.save_id,
        )
        if unfed is not None:
            self._save.also_feed(unfed)
        self._earlier = pending.saves_to(self._location, self._base)
        pending.register(self._location, self.future, self.fed)

    def _wait_for_scalars(self) -> None:
        """A metric such as the loss is often a JAX array, which the step has yet to compute."""
        arrays = [
            node
            for table in (self._options.metrics, self._options.metadata)
            if isinstance(table, Mapping)
            for _, node in Flattened(dict(table), any_keys=True).nodes
            if is_jax_array(node)
        ]
        if not stall.wait_until_computed(arrays, lambda: self.operation.failure is None):
            assert self.operation.failure is not None
            raise self.operation.failure

    def feed(self, *, background: bool, is_working: bool) -> None:
        # The job must not keep arrays alive that the caller may now delete.
        contents, self._contents = self._contents, None
        assert self._save is not None and contents is not None
        # With no thread to write them, waiting for copies to be written would never end.
        staging = self._half_limit if is_working else snapshot.UNLIMITED
        snapshot.feed(self._save, contents, staging=staging, background=background and is_working)
        self._save.end_feed()
        self._seconds["snapshot"] = self._stopwatch.stall()

    def work(self) -> SaveReport:
        for earlier in self._earlier:
            while not earlier.wait(0.05):
                self.operation.check()
        with progress_bar.show(self._options.progress, "Saving", self.operation.monitor):
            report = self._write_and_commit()
        if self._options.on_counted is not None and self.operation.is_primary:
            assert self._save is not None
            self._options.on_counted(self._save.nonfinite_names())
        seconds = report.seconds["total"]
        held = report.seconds.get("snapshot", 0) if self.is_unattended else self._stopwatch.stall()
        place = _engine.printable(self._location)
        activity.record(
            "save", place, report.nbytes, seconds=seconds, stall=self._options.waited + held
        )
        return report

    def discard(self) -> None:
        if self._save is None:
            return
        operation = self.operation
        if len(operation.ranks) == 1:
            self._save.abort()
            return
        # Until all have left, one may yet write files, and the tombstone must stay.
        if self._save.abort_during_writes() and self.others_have_stopped():
            self._save.finish_abort()

    def _write_and_commit(self) -> SaveReport:
        save, operation, options = self._save, self.operation, self._options
        assert save is not None
        started = time.perf_counter()
        overwrite = bool(options.overwrite)

        def begin() -> Transaction:
            if options.on_begin is not None:
                options.on_begin()
            return save.begin(overwrite, options.beside)

        transaction = handshake.begin(operation, save, self._location, overwrite, begin)
        begun = time.perf_counter()
        operation.phase = "write"
        report = save.write(
            transaction,
            compression=options.compression,
            base=self._base,
            base_is_optional=options.base_is_optional,
            memory_limit=self._half_limit,
        )
        wrote = time.perf_counter()
        sizes = Sizes._make(json.loads(operation.decide("commit", report.message, self._commit)))
        ended = time.perf_counter()
        self.fed.wait()
        phases = {"begin": begun - started, "write": wrote - begun, "commit": ended - wrote}
        seconds = self._seconds | phases | {"total": ended - self._began}
        written = report.written_bytes + (sizes.root_bytes if operation.is_primary else 0)
        return SaveReport(sizes.nbytes, sizes.stored_bytes, written, seconds)

    def _commit(self, reports: list[bytes]) -> bytes:
        assert self._save is not None
        try:
            sizes = self._save.commit(reports)
        except MismatchError as error:
            if self.operation.group.is_whole_job:
                raise
            # The engine knows each process only by its position.
            hint = "Here the processes are counted from 0 within `processes`."
            raise MismatchError(f"{error}\n  {hint}") from None
        if self._options.on_commit is not None:
            self._options.on_commit()
        return json.dumps(sizes).encode()
