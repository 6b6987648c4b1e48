"""All that we use of Orbax's private modules and attributes, in each release that is supported.

Importing this module imports nothing of Orbax's. `find_targets` checks that the names fit.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import dataclasses
import functools
import importlib
import inspect
import os
import pathlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from shardkeep import _threads

OLDEST = (0, 11, 13)
_V1 = "experimental.v1._src"
_TREE = "_src.handlers.base_pytree_checkpoint_handler"
_TREE_HANDLER = f"{_TREE}:BasePyTreeCheckpointHandler"

# For each hook: where its function is, from the newest release to the oldest, and the parameters
# that the hook relies on. Those before a `*` must come first, and in that order.
_TARGETS = {
    "save": ([":Checkpointer.save"], "self directory * force"),
    "async_save": ([":AsyncCheckpointer.save"], "self directory * force"),
    "background": (
        ["_src.checkpointers.async_checkpointer:_background_wait_for_commit_futures"],
        "directory * sync_fn",
    ),
    "barrier": (["_src.multihost.multihost:sync_global_processes"], "name * timeout processes"),
    "create": (["_src.path.atomicity:create_all_async"], "*"),
    "commit": (["_src.path.atomicity:on_commit_callback"], "tmp_dir *"),
    "new_tree_handler": ([f"{_TREE_HANDLER}.__init__"], "self * multiprocessing_options"),
    "write_tree": ([f"{_TREE_HANDLER}.async_save"], "self directory args *"),
    "merge": (
        [
            "_src.metadata.metadata_manager:MetadataManager.finalize_async",
            f"{_TREE_HANDLER}._finalize_async",
        ],
        "self directory *",
    ),
    "restore": ([":Checkpointer._restore"], "self directory args *"),
    "batches": ([f"{_TREE}:batched_serialization_requests"], "tree param_infos args registry *"),
    "read_jax": (["type_handlers:ArrayHandler.deserialize"], "self infos args *"),
    "read_numpy": (["type_handlers:NumpyHandler.deserialize"], "self infos args *"),
    "read_numbers": (["type_handlers:ScalarHandler.deserialize"], "self infos args *"),
    "v1_write_tree": ([f"{_V1}.handlers.pytree_handler:PyTreeHandler.save"], "self directory *"),
    "v1_save_step": (
        [f"{_V1}.training.checkpointer:Checkpointer.save_checkpointables_async"],
        "self step *",
    ),
    "v1_barrier": (
        [f"{_V1}.synchronization.multihost:sync_global_processes"],
        "key * timeout processes",
    ),
    "v1_save": (
        [
            f"{_V1}.saving.execution:save_checkpointables_impl",
            f"{_V1}.saving.saving:_save_checkpointables_impl",
        ],
        "* overwrite",
    ),
    "v1_background": (
        [
            f"{_V1}.saving.execution:_SaveResponse._finalize_save",
            f"{_V1}.saving.execution:SaveResponse._finalize_save",
            f"{_V1}.saving.saving_utils:SaveResponse._finalize_save",
            f"{_V1}.saving.saving:_SaveResponse._finalize_save",
        ],
        "self *",
    ),
    "v1_load": ([f"{_V1}.loading.loading:_load_impl"], "path load_fn *"),
}
# Before these releases, v1 had no such function.
_SINCE = {"v1_save": (0, 11, 24), "v1_background": (0, 11, 24), "v1_load": (0, 11, 33)}
_CONTRACT = "_src.futures.future:CommitFutureAwaitingContractedSignals"
_RENAMED = "_src.path.atomicity:AtomicRenameTemporaryPath"
_MARKED = "_src.path.atomicity:CommitFileTemporaryPath"
_CONTEXT = f"{_V1}.context.context:get_context"
_RUN_SYNC = "_src.asyncio_utils:run_sync"
# Seconds. The save may have failed because its storage hangs.
_LONGEST_DRAIN = 10


class MisfitError(Exception):
    """This release of Orbax lacks something that the hooks need."""


class Target(NamedTuple):
    """A function of Orbax's, in its class or module."""

    owner: Any
    name: str

    @property
    def function(self) -> Any:
        return getattr(self.owner, self.name)


def version() -> str:
    return str(importlib.import_module("orbax.checkpoint").__version__)


def find_targets() -> dict[str, Target]:
    """The function for each hook. Raises `MisfitError` unless all is as the hooks expect."""
    release = tuple(int(part) for part in version().split(".")[:3] if part.isdigit())
    if release < OLDEST:
        raise MisfitError(f"the oldest that they fit is {'.'.join(map(str, OLDEST))}")
    for place in (_CONTRACT, _RENAMED, _MARKED, _CONTEXT, _RUN_SYNC):
        if _find(place) is None:
            raise MisfitError(f"it lacks {_dotted(place)}")
    targets = {}
    for hook, (places, parameters) in _TARGETS.items():
        if (target := next(filter(None, map(_find, places)), None)) is None:
            if release < _SINCE.get(hook, OLDEST):
                continue
            raise MisfitError(f"it lacks {_dotted(places[0])}")
        first, named = (part.split() for part in parameters.split("*"))
        found = list(inspect.signature(target.function).parameters)
        if found[: len(first)] != first or not set(named) <= set(found):
            raise MisfitError(f"{_dotted(places[0])} has other parameters")
        targets[hook] = target
    return targets


@functools.cache
def _find(place: str) -> Target | None:
    module, _, attributes = place.partition(":")
    *owners, name = attributes.split(".")
    try:
        top = importlib.import_module(f"orbax.checkpoint.{module}".rstrip("."))
        owner = functools.reduce(getattr, owners, top)
    except (ImportError, AttributeError):
        return None
    return Target(owner, name) if hasattr(owner, name) else None


def _get(place: str) -> Any:
    return (target := _find(place)) and target.function


def _dotted(place: str) -> str:
    return place.replace(":", ".").lstrip(".")


def as_path(path: Any) -> Any:
    """A path as Orbax has it. One of the program's own class stays as it is."""
    is_plain = isinstance(path, str | pathlib.Path)
    return importlib.import_module("etils.epath").Path(path) if is_plain else path


def run_sync(coroutine: Any) -> Any:
    return _get(_RUN_SYNC)(coroutine)


def folder_creation() -> Callable[[], object]:
    """Returns a function that waits until Orbax has made the folders of the current save."""

    async def nothing() -> None:
        pass

    wait: Callable[[], object] = _get(_CONTRACT)(nothing(), name="shardkeep-folders").result
    return wait


async def start_creation(directory: Any) -> _threads.Future[Any] | None:
    """Has v1 begin to make the folder of a save. By itself, it would do so after the snapshot.

    Returns the work of the thread that this has started, if any.
    """
    base = getattr(directory, "_base_path", directory)
    if getattr(base, "_creation_completed", True):
        # Another task or thread has begun it, and the snapshot must not hold that up.
        await directory.await_creation()
    elif inspect.iscoroutine(creation := base._awaitable):
        context = contextvars.copy_context()
        done = _threads.submit(lambda: context.run(run_sync, creation), "shardkeep-folder")
        base._awaitable = _Awaited(done)
        return done
    return None


def await_creations(creations: Iterable[Any]) -> None:
    """Waits up to `_LONGEST_DRAIN` for the threads that make a save's folders, and drops errors.

    They outlive a save that fails in its caller, and would get in the way of the next one.
    """
    deadline = time.monotonic() + _LONGEST_DRAIN
    # After one has failed, those that follow would wait for it in vain.
    with contextlib.suppress(Exception):
        for creation in creations:
            creation.result(max(0, deadline - time.monotonic()))


class _Awaited(NamedTuple):
    """Work in another thread, for whichever event loop comes to wait for it."""

    work: _threads.Future[Any]

    def __await__(self) -> Any:
        return asyncio.to_thread(self.work.result).__await__()


def has_own_process_ids() -> bool:
    """Whether Orbax has been told to number the processes otherwise than JAX does."""
    flag = _get("_src.multihost.multihost:EXPERIMENTAL_ORBAX_USE_DISTRIBUTED_PROCESS_ID")
    # The flag raises if the program has parsed no flags.
    with contextlib.suppress(Exception):
        return bool(flag.value)
    return False


class CallOptions(NamedTuple):
    """Who makes a save or a restore, and how it is committed."""

    primary_host: int | None
    active_processes: set[int] | None
    barrier_prefix: str | None = None
    temporary_path_class: type | None = None
    metadata_store: Any = None

    @property
    def has_own_commit(self) -> bool:
        return self.temporary_path_class not in (None, _get(_RENAMED), _get(_MARKED))


def checkpointer_options(checkpointer: Any) -> CallOptions:
    return CallOptions(
        checkpointer._primary_host,
        checkpointer._active_processes,
        checkpointer._barrier_sync_key_prefix,
        checkpointer._temporary_path_class,
        checkpointer._metadata_store,
    )


def drain(metadata_store: Any) -> None:
    """Waits for the thread that writes a step's metadata, and drops its errors.

    After a failure Orbax does not wait, so that thread would write later, or fail the next save.
    If the writes take longer than `_LONGEST_DRAIN`, they and their errors are left to Orbax.
    """
    writes = list(getattr(metadata_store, "_write_futures", ()))
    if concurrent.futures.wait(writes, _LONGEST_DRAIN).not_done:
        return
    # Each call takes the writes off the list up to the first that failed.
    for _ in writes:
        with contextlib.suppress(Exception):
            metadata_store.wait_until_finished()


def context_options() -> CallOptions:
    """Those of v1's current `Context`."""
    context = _get(_CONTEXT)()
    processes = context.multiprocessing_options
    return CallOptions(
        processes.primary_host,
        processes.active_processes,
        processes.barrier_sync_key_prefix,
        getattr(context.file_options, "temporary_path_class", None),
    )


def commits_by_rename(temporary_path: Any) -> bool:
    return type(temporary_path) is _get(_RENAMED)


def set_final_path(temporary_path: Any, path: Any) -> None:
    temporary_path._final_path = path


class KeptStep:
    """v1's `training.Checkpointer` deletes a step to overwrite it. Here it only forgets it.

    If the save fails or is cancelled, the step stays, and is listed again.
    """

    def __init__(self, checkpointer: Any, step: int) -> None:
        self._checkpointer = checkpointer
        self._manager = checkpointer._manager
        self._step = step
        self._forgotten: list[Any] = []
        self.is_spared = False

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        with self._sparing(self._forget, self._checkpointer, self._manager):
            try:
                yield
            except BaseException:
                self._put_back()
                raise

    def watch(self, has_failed: Callable[[], bool]) -> None:
        """Guards the step from when its save is under way until the manager's next save."""
        manager = self._manager
        wait = "_wait_until_finished_impl"
        wait = wait if hasattr(manager, wait) else "wait_until_finished"
        hooks: dict[str, Callable[..., Any]] = {
            wait: functools.partial(self._wait, has_failed),
            "cancel": self._cancel,
        }
        for name, hook in hooks.items():
            vars(manager).pop(name, None)
            if self.is_spared and hasattr(manager, name):
                setattr(manager, name, functools.partial(hook, getattr(manager, name)))

    @contextlib.contextmanager
    def _sparing(self, instead: Callable[[], None], *owners: Any) -> Iterator[None]:
        """Has `delete` of each owner call `instead` for this step."""

        def delete(original: Any, number: int, **options: Any) -> Any:
            return instead() if number == self._step else original(number, **options)

        with contextlib.ExitStack() as undo:
            for owner in owners:
                if hasattr(owner, "delete") and "delete" not in vars(owner):
                    owner.delete = functools.partial(delete, owner.delete)
                    undo.callback(delattr, owner, "delete")
            yield

    def _forget(self) -> None:
        self._manager.wait_until_finished()
        self._forgotten += [info for info in self._manager._checkpoints if info.step == self._step]
        self.is_spared = True
        self._manager._checkpoints.delete_if(lambda info: info.step == self._step)

    def _wait(self, has_failed: Callable[[], bool], original: Any, *args: Any, **named: Any) -> Any:
        """The manager forgets a step when a wait raises the failure of its save."""
        try:
            return original(*args, **named)
        except BaseException:
            if has_failed():
                self._put_back()
            raise

    def _cancel(self, original: Any) -> None:
        """The manager deletes the step whose save it has cancelled, and forgets it."""
        spared = list[bool]()
        with self._sparing(lambda: spared.append(True), self._manager._checkpoint_deleter):
            original()
        if spared:
            # The commit may have gone through, so only the storage knows which save the step is.
            self._manager.reload()

    def _put_back(self) -> None:
        listed = self._manager._checkpoints
        if self._forgotten and all(info.step != self._step for info in listed):
            listed.set(sorted([*listed, *self._forgotten], key=lambda info: info.step))


def saved_path(response: Any) -> Any:
    """Where a save of v1's goes, in 0.11.15, whose thread does not inherit the caller's context."""
    temporary = getattr(response, "_tmp_directory", None)
    return "" if temporary is None else temporary.get_final()


def names_to_load(load_fn: Any) -> list[str]:
    """The items that a load of v1's asks for. Empty if it takes all that there are."""
    keywords = getattr(load_fn, "keywords", {})
    if "checkpointable_name" in keywords:
        return [keywords["checkpointable_name"] or ""]
    return list(keywords.get("abstract_checkpointables") or ())


# For each of Orbax's classes that the engine stands in for: the options that it honours, or that
# only tune machinery which it replaces. Any other must have its default, even one of a later Orbax.
_HONOURED = {
    "BasePyTreeCheckpointHandler": """
        save_concurrent_bytes restore_concurrent_bytes save_device_host_concurrent_bytes
        memory_limit_options use_zarr3 use_compression compression_spec multiprocessing_options
        type_handler_registry enable_post_merge_validation enable_pinned_host_transfer
        copy_device_arrays_for_async_transfer""",
    "BasePyTreeSaveArgs": """
        item save_args custom_metadata ocdbt_target_data_file_size enable_pinned_host_transfer""",
    "ArrayHandler": """
        primary_host use_replica_parallel min_slice_bytes_for_replica_parallel
        max_replicas_for_replica_parallel balance_arrays_across_replicas
        dispatcher_restore_concurrent_bytes""",
    "NumpyHandler": "deepcopy_host_arrays",
    "ScalarHandler": "",
    "StringHandler": "",
    "PlaceholderHandler": "",
    "MetadataManager": """
        primary_host pytree_metadata_options use_zarr3 enable_post_merge_validation""",
    "Store": "primary_host write_timeout_secs",
    "PathResolver": "",
    "Serializer": "",
    "Validator": "",
    "DefaultSerializationStatusCallback": "",
    "NoopSerializationStatusCallback": "",
}
_ONLY_FOR_SAVES = (
    "enable_write_sharding_file",
    "enable_replica_parallel_separate_folder",
    "callback",
)
# What a constructor makes of a default of None.
_FILLED_IN = {"filename": "_strings.json"}
_V1_HANDLERS = ("ArrayLeafHandler", "NumpyLeafHandler", "ScalarLeafHandler", "StringLeafHandler")
_USUAL_HANDLERS: dict[Any, str] = {
    jax.Array: "ArrayHandler",
    np.ndarray: "NumpyHandler",
    str: "StringHandler",
    (int, float, np.number): "ScalarHandler",
}


def _stock_name(thing: object) -> str | None:
    """The name of its class, if that is one of Orbax's own."""
    module = type(thing).__module__
    is_stock = module.startswith("orbax.checkpoint.") and "._src." in module
    return type(thing).__name__ if is_stock else None


@functools.cache
def _defaults(constructor: Callable[..., None]) -> dict[str, Any]:
    parameters = inspect.signature(constructor).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def _unhonoured(thing: Any, besides: Iterable[str] = ()) -> str | None:
    """Why the engine cannot stand in for one of Orbax's objects, if it cannot."""
    if (name := _stock_name(thing)) not in _HONOURED:
        return f"it uses a {type(thing).__name__}"
    honoured = {*_HONOURED[name].split(), *besides}
    prefix = "" if dataclasses.is_dataclass(thing) else "_"
    for option, default in _defaults(type(thing).__init__).items():
        value = getattr(thing, prefix + option, default)
        if option in honoured or value in (default, _FILLED_IN.get(option, default)):
            continue
        if _stock_name(value) not in _HONOURED or _unhonoured(value):
            spelt = repr(value) if isinstance(value, int | str | None) else "..."
            return f"its {name} has {option}={spelt}"
    return None


def _v0_handler(handler: Any) -> Any:
    """What does the work of a type handler, which may be v1's wrapper. None for v1's strings."""
    if _stock_name(handler) != "CompatibleTypeHandler":
        return handler
    leaf = handler._leaf_handler
    return getattr(leaf, "_handler_impl", None) if _stock_name(leaf) in _V1_HANDLERS else leaf


def handles_all(tree_handler: Any, types: Iterable[type]) -> bool:
    return all(map(tree_handler._type_handler_registry.has, types))


def obstacle_to_save(tree_handler: Any, args: Any, types: Iterable[type]) -> str | None:
    """Why the engine cannot write a tree that has leaves of these types, if it cannot."""
    if reason := _unhonoured(tree_handler) or _unhonoured(args):
        return reason
    spec = getattr(tree_handler, "_compression_spec", None)
    is_plain_zstd = _stock_name(spec) == "ZstdCompression" and getattr(spec, "level", 0) is None
    if not (spec is None or is_plain_zstd or _stock_name(spec) == "NoCompression"):
        return f"it asks for {spec}"
    for kind in types:
        if (handler := _v0_handler(tree_handler._type_handler_registry.get(kind))) is None:
            continue
        usual = next((name for base, name in _USUAL_HANDLERS.items() if issubclass(kind, base)), "")
        if _stock_name(handler) != usual:
            return f"a {type(handler).__name__} handles its leaves of type {kind.__name__}"
        if reason := _unhonoured(handler):
            return reason
    return None


def obstacle_to_restore(batches: Iterable[Any]) -> str | None:
    """The same for a restore. Others' handlers may have stored their leaves in any way."""
    handlers = filter(None, (_v0_handler(batch.handler) for batch in batches))
    return next(filter(None, (_unhonoured(handler, _ONLY_FOR_SAVES) for handler in handlers)), None)


def count_arrays(batches: Iterable[Any]) -> int:
    """How many of a restore's leaves are arrays or numbers."""
    readers = ("ArrayHandler", "NumpyHandler", "ScalarHandler")
    return sum(len(b.infos) for b in batches if _stock_name(_v0_handler(b.handler)) in readers)


def is_of_v1(batches: Iterable[Any]) -> bool:
    return any(_v0_handler(batch.handler) is not batch.handler for batch in batches)


def restores_keys(array_handler: Any) -> bool:
    """Without a store of array metadata, Orbax gives the data of PRNG keys, and not the keys."""
    return array_handler._array_metadata_store is not None


class TreeOptions(NamedTuple):
    """What a `BasePyTreeCheckpointHandler` says about a save. The limits are in bytes."""

    primary_host: int | None
    use_zarr3: bool
    use_compression: bool
    has_array_metadata: bool
    snapshot: str
    write_limit: int | None
    transfer_limit: int | None


def tree_options(tree_handler: Any) -> TreeOptions:
    fields: Mapping[str, Any] = vars(tree_handler)
    is_raw = _stock_name(fields.get("_compression_spec")) == "NoCompression"
    if (transfer_limit := fields.get("_save_device_host_concurrent_bytes")) == "auto":
        transfer_limit = fields["_max_save_device_host_concurrent_bytes"]
    return TreeOptions(
        fields["_primary_host"],
        bool(fields["_use_zarr3"]),
        not is_raw and fields.get("_use_compression") is not False,
        fields["_array_metadata_store"] is not None,
        "device" if fields.get("_copy_device_arrays_for_async_transfer") else "host",
        _limit(fields["_save_concurrent_bytes"]),
        _limit(transfer_limit),
    )


def read_limit(info: Any) -> int | None:
    """The bytes that the restore of a `ParamInfo` may have in flight."""
    return _limit(getattr(info.byte_limiter, "_max_bytes", None))


def _limit(nbytes: float | None) -> int | None:
    """None for Orbax's default of 96 GB and more, since the engine's own bounds are far below."""
    return None if nbytes is None or nbytes >= 96e9 else max(1, int(nbytes))


def is_merged(folder: Any) -> bool:
    """Whether a tree has its whole database, and none for each process, as the engine writes it."""
    names = {os.path.basename(child) for child in folder.iterdir()} if folder.exists() else set()
    return "manifest.ocdbt" in names and not any(n.startswith("ocdbt.process_") for n in names)
