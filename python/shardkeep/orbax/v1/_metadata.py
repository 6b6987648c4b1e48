"""What v1 says about a checkpoint without loading it."""

import dataclasses
import datetime
from typing import Any, Generic, TypeVar

import jax

from shardkeep._errors import CorruptError, PeerError, StorageError
from shardkeep._load import opening
from shardkeep._load.describe import describe
from shardkeep.orbax._futures import run_sync
from shardkeep.orbax._paths import Path, PathLike, location
from shardkeep.orbax._run.records import utc
from shardkeep.orbax._trees.describing import read_step
from shardkeep.orbax._uncovered import refuse
from shardkeep.orbax.v1._context import Context, context_for_load
from shardkeep.orbax.v1._handler_registry import handler_for_load
from shardkeep.orbax.v1._handlers import PyTreeHandler
from shardkeep.orbax.v1._layout import AUTO, Found, check_tree_name, find

T = TypeVar("T")

# These say that something is broken, and not that a handler is the wrong one for an item.
FAULTS = (CorruptError, StorageError, PeerError, MemoryError)


@dataclasses.dataclass(frozen=True)
class CheckpointMetadata(Generic[T]):
    """What a checkpoint holds. It can serve as the target of a load.

    Attributes:
        path: Where the checkpoint is.
        metadata: The description of its tree, or a dict with that of each checkpointable.
        init_timestamp_nsecs: When its save began, if that is recorded.
        commit_timestamp_nsecs: When it was committed, if that is recorded.
        custom_metadata: What the save was given under that name.
    """

    path: Path
    _: dataclasses.KW_ONLY
    metadata: T
    init_timestamp_nsecs: int | None = None
    commit_timestamp_nsecs: int | None = None
    custom_metadata: Any = None

    @property
    def init_timestamp(self) -> datetime.datetime | None:
        return _as_datetime(self.init_timestamp_nsecs)

    @property
    def commit_timestamp(self) -> datetime.datetime | None:
        return _as_datetime(self.commit_timestamp_nsecs)


def _as_datetime(nanoseconds: int | None) -> datetime.datetime | None:
    return None if nanoseconds is None else utc(nanoseconds / 1e9)


def metadata(path: PathLike, checkpointable_name: str | None = AUTO) -> CheckpointMetadata[Any]:
    """Describes the tree that `load` would give.

    Args:
        path: A checkpoint.
        checkpointable_name: As for `load`.

    Returns:
        Its `metadata` has a leaf with `shape` and `dtype` for each array, and with `sharding` too
        for a `jax.Array`. For a number it has a zero of that type, and for a string "string".

    Raises:
        InvalidLayoutError: There is no finished checkpoint at `path`, or no such tree in it.
    """
    check_tree_name(checkpointable_name)
    return opening.from_one_save(location(path), lambda: _describe_tree(path, checkpointable_name))


def _describe_tree(path: PathLike, checkpointable_name: str | None) -> CheckpointMetadata[Any]:
    context = context_for_load()
    found = find(path, context)
    if found.format == "safetensors":
        return _described(found, stored_tensors(found))
    name = found.tree_name(checkpointable_name)
    if found.names is not None and name is not None:
        return _described(found, _describe_item(found, name, context))
    return _described(found, PyTreeHandler()._describe(found.subtree(name)))


def checkpointables_metadata(path: PathLike) -> CheckpointMetadata[dict[str, Any]]:
    """Describes all that `load_checkpointables` would give.

    Args:
        path: A checkpoint.

    Returns:
        Its `metadata` has what the handler of each checkpointable says, or else None.

    Raises:
        InvalidLayoutError: There is no finished checkpoint at `path`, or it is one bare tree.
    """
    return opening.from_one_save(location(path), lambda: _describe_all(path))


def _describe_all(path: PathLike) -> CheckpointMetadata[dict[str, Any]]:
    context = context_for_load()
    found = find_named(path, context)
    found.check_has_all_items()
    if found.names is None:
        trees = {name: PyTreeHandler()._describe(found.subtree(name)) for name in found.top_keys()}
        return _described(found, trees)
    return _described(found, {name: _describe_item(found, name, context) for name in found.names})


def find_named(path: PathLike, context: Context) -> Found:
    found = find(path, context)
    if found.format == "safetensors":
        refuse("Reading safetensors as named checkpointables", "Use `load` or `metadata`.")
    found.check_has_names()
    return found


def stored_tensors(found: Found) -> dict[str, jax.ShapeDtypeStruct]:
    leaves = describe(location(found.path)).leaves
    return {leaf.name: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves}


def _describe_item(found: Found, name: str, context: Context) -> Any:
    handler = handler_for_load(context.checkpointables.registry, name, None, found.saved_by(name))
    try:
        return run_sync(handler.metadata(found.path / name))
    except FAULTS:
        raise
    except Exception:
        # One item that its handler cannot describe must not hide the others.
        return None


def _described(found: Found, contents: T) -> CheckpointMetadata[T]:
    step = read_step(found.path) if found.step is None else found.step
    return CheckpointMetadata(
        found.path,
        metadata=contents,
        init_timestamp_nsecs=step.init_timestamp_nsecs,
        commit_timestamp_nsecs=step.commit_timestamp_nsecs,
        custom_metadata=step.custom_metadata,
    )
