"""v1's loads."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

import jax

from shardkeep import _engine
from shardkeep._load import api
from shardkeep._tree import sharing
from shardkeep.orbax._futures import run_sync, submit_as_caller
from shardkeep.orbax._paths import PathLike, location
from shardkeep.orbax._together import Restore
from shardkeep.orbax.v1 import _leaves
from shardkeep.orbax.v1._context import Context, active_processes, context_for_load, current_context
from shardkeep.orbax.v1._handler_registry import NoEntryError, handler_for_load
from shardkeep.orbax.v1._handlers import JsonHandler, PyTreeHandler, check_target, later
from shardkeep.orbax.v1._layout import AUTO, STATE, Found, check_names, check_tree_name, find
from shardkeep.orbax.v1._metadata import (
    FAULTS,
    CheckpointMetadata,
    find_named,
    stored_tensors,
)
from shardkeep.orbax.v1._responses import AsyncResponse, FutureResponse

T = TypeVar("T")


def load(
    path: PathLike, abstract_state: Any = None, *, checkpointable_name: str | None = AUTO
) -> Any:
    """Loads a tree. Every process of the job must call this.

    Args:
        path: A checkpoint of Orbax's, or of any format that `shardkeep.load` reads.
        abstract_state: A tree of `jax.ShapeDtypeStruct`s, arrays, numbers and strings, or the
            result of `metadata`. It gives the result's containers, dtypes and shardings.
        checkpointable_name: The tree's name. "AUTO" means "state", or else the first tree by name.
            None means a checkpoint that is one bare tree, as v0 saves it.

    Returns:
        The tree. Without `abstract_state`, each array has the sharding that it was saved with.

    Raises:
        InvalidLayoutError: There is no finished checkpoint at `path`, or no such tree in it.
        ValueError: `abstract_state` does not fit what is stored.
        TypeError: A leaf of `abstract_state` does not say what to load.
        CorruptError: A file is damaged.

    Example:
        >>> abstract = jax.tree.map(arrays.to_shape_dtype_struct, state)
        >>> state = load(path, abstract)
    """
    return _join(path).run(lambda: _plan_load(path, abstract_state, checkpointable_name)())


def load_async(
    path: PathLike, abstract_state: Any = None, *, checkpointable_name: str | None = STATE
) -> AsyncResponse[Any]:
    """As `load`, but reads in the background once it has found the checkpoint.

    Returns:
        A response whose `result()` is the tree.
    """
    return _in_background(path, lambda: _plan_load(path, abstract_state, checkpointable_name))


def load_checkpointables(path: PathLike, abstract_checkpointables: Any = None) -> dict[str, Any]:
    """Loads some or all of the things that `save_checkpointables` saved.

    Args:
        path: A checkpoint. In other formats than Orbax's, the names are the keys at the top.
        abstract_checkpointables: A dict with a target or None for each name that is wanted, or
            the result of `checkpointables_metadata`. An object that loads itself is its own target,
            and is set in place. By default, all are loaded without targets.

    Returns:
        What was loaded, by name.

    Raises:
        InvalidLayoutError: There is no finished checkpoint at `path`, or it is one bare tree.
        KeyError: A name is not stored, or its target does not fit what is.
        CorruptError: A file is damaged.
    """
    return _join(path).run(lambda: _plan_named_load(path, abstract_checkpointables)())


def load_checkpointables_async(
    path: PathLike, abstract_checkpointables: Any = None
) -> AsyncResponse[dict[str, Any]]:
    """As `load_checkpointables`, but reads in the background once it has found the checkpoint.

    Returns:
        A response whose `result()` is what was loaded, by name.
    """
    return _in_background(path, lambda: _plan_named_load(path, abstract_checkpointables))


def check_abstract_state(abstract_state: Any) -> None:
    check_target(unwrapped(abstract_state), TypeError)


def _join(path: PathLike) -> Restore:
    context = current_context()
    return Restore(path, active_processes(context), context.asynchronous.timeout_secs)


def _in_background(path: PathLike, plan: Callable[[], Callable[[], T]]) -> AsyncResponse[T]:
    """Joins the other processes in this thread, so that their loads pair up in the order made."""
    restore = _join(path)
    restore.check(plan)
    # The checkpoint may be replaced before the thread reads it, so the thread plans again.
    loading = submit_as_caller(lambda: restore.run(lambda: plan()()), "shardkeep-orbax")
    return FutureResponse(loading, lambda result: result)


def unwrapped(target: Any) -> Any:
    return target.metadata if isinstance(target, CheckpointMetadata) else target


def _plan_load(path: PathLike, abstract_state: Any, wanted: str | None) -> Callable[[], Any]:
    check_tree_name(wanted)
    check_abstract_state(abstract_state)
    context = context_for_load()
    target = unwrapped(abstract_state)
    found = find(path, context)
    if found.format == "safetensors":
        return functools.partial(_load_tensors, found, target, context)
    name = found.tree_name(wanted)
    return functools.partial(_load_item, found, name, target, context, contextlib.nullcontext)


def _plan_named_load(path: PathLike, abstract: Any) -> Callable[[], dict[str, Any]]:
    targets = unwrapped(abstract)
    if targets is not None and not isinstance(targets, dict):
        raise ValueError(f"`abstract_checkpointables` must be a dict, not {type(targets).__name__}")
    check_names(targets or ())
    context = context_for_load()
    found = find_named(path, context)
    stored = found.top_keys() if found.names is None else found.names
    if not targets:
        found.check_has_all_items()
    targets = dict(targets or dict.fromkeys(stored))
    if absent := [name for name in targets if name not in stored]:
        raise KeyError(f"{found.path} has no checkpointables {absent}. It has {stored}.")
    return lambda: {
        name: _load_item(found, name, target, context, _as_key_error)
        for name, target in targets.items()
    }


@contextlib.contextmanager
def _as_key_error(name: str | None) -> Iterator[None]:
    """Callers of Orbax's `load_checkpointables` catch `KeyError` for a target that does not fit."""
    try:
        yield
    except FAULTS:
        raise
    except Exception as error:
        raise NoEntryError(f"the checkpointable {name!r} cannot be loaded: {error}") from error


def _load_item(
    found: Found,
    name: str | None,
    target: Any,
    context: Context,
    explaining: Callable[[str | None], contextlib.AbstractContextManager[Any]],
) -> Any:
    """Loads the checkpointable `name`, or the whole checkpoint if that is None."""

    async def through_handler() -> Any:
        reading: Awaitable[Any]
        if found.step is None:
            reading = later(lambda: PyTreeHandler()._load(found.subtree(name), target))
        else:
            registry = context.checkpointables.registry
            handler = handler_for_load(registry, name or "", target, found.saved_by(name))
            folder = found.path / name if name else found.path
            if not isinstance(handler, PyTreeHandler | JsonHandler):
                _engine.check_orbax_files(location(folder))
            reading = await handler.load(folder, target)
        with explaining(name):
            return await reading

    return run_sync(through_handler())


def _load_tensors(found: Found, target: Any, context: Context) -> Any:
    """Loads safetensors: all as NumPy's arrays, or those in `target` onto devices."""
    if isinstance(target, dict):
        stored = stored_tensors(found)
        for name, leaf in target.items():
            if hasattr(leaf, "shape") and name not in stored:
                raise KeyError(f"{found.path} has no tensor {name!r}")
    replicated = jax.NamedSharding(
        jax.sharding.Mesh(jax.devices(), "replica"), jax.sharding.PartitionSpec()
    )

    def on_devices(leaf: Any) -> jax.ShapeDtypeStruct:
        sharding = _leaves.concrete_sharding(leaf) or replicated
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    loaded = api.load(
        location(found.path),
        jax.tree.map(on_devices, target),
        extra="error" if target is None else "ignore",
        memory_limit=context.memory.read_concurrent_bytes,
        processes=active_processes(context),
    )
    return sharing.like_target(str(found.path), target, loaded)
