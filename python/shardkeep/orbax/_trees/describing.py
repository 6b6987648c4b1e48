"""Reads the descriptions of trees and of whole checkpoints."""

import dataclasses
from typing import Any

from shardkeep import _engine
from shardkeep._errors import CorruptError
from shardkeep._load.describe import describe
from shardkeep._load.stored import Node
from shardkeep._records import UnreadableRole
from shardkeep._tree import pytrees
from shardkeep.orbax import _paths
from shardkeep.orbax._paths import PathLike
from shardkeep.orbax._trees.descriptions import (
    ArrayMetadata,
    SaveStepStatistics,
    ScalarMetadata,
    StepMetadata,
    StorageMetadata,
    StringMetadata,
    TreeMetadata,
)
from shardkeep.orbax._trees.orbax_tree import (
    STEP_FILE,
    OrbaxTree,
    TreeLocation,
    if_it_opens,
    inline_value,
    stored_name,
    with_tree,
)


def read_step(path: PathLike) -> StepMetadata:
    """What a checkpoint says of its save, without its items' metadata."""
    file = _paths.as_path(path) / STEP_FILE
    fields = _paths.read_json(file)
    if fields is None:
        return _of_other_format(path)
    _engine.check_orbax_files(_paths.location(path))
    if not isinstance(fields, dict) or not isinstance(fields.get("custom_metadata") or {}, dict):
        raise CorruptError(f"{_engine.printable(str(file))} does not describe a checkpoint")
    known = {field.name for field in dataclasses.fields(StepMetadata)} - {"item_metadata"}
    step = StepMetadata(**{k: v for k, v in fields.items() if k in known and v is not None})
    step.custom_metadata = (step.custom_metadata or {}) | {
        k: v for k, v in fields.items() if k not in known
    }
    step.performance_metrics = _statistics(fields.get("performance_metrics"))
    return step


def _statistics(stored: object) -> SaveStepStatistics:
    """As in Orbax, only the floats count."""
    names = {field.name for field in dataclasses.fields(SaveStepStatistics)}
    pairs = stored.items() if isinstance(stored, dict) else ()
    times: dict[str, Any] = {k: v for k, v in pairs if k in names and isinstance(v, float)}
    return SaveStepStatistics(**times)


def _of_other_format(path: PathLike) -> StepMetadata:
    found = if_it_opens(path, describe)
    if found is None or found.format == "orbax":
        return StepMetadata()
    committed = round(found.created.timestamp() * 1e6) * 1000 if found.created else None
    return StepMetadata(
        metrics=dict(found.metrics),
        commit_timestamp_nsecs=committed,
        custom_metadata=found.metadata or {},
    )


def read_tree(path: TreeLocation) -> TreeMetadata:
    """Describes each leaf of a tree in any format, without reading its arrays."""
    return with_tree(path, _describe_tree)


def _describe_tree(stored: OrbaxTree) -> TreeMetadata:
    write_shapes = {
        ".".join(str(key["key"]) for key in entry["key_metadata"]): tuple(shape)
        for entry in stored.document.get("tree_metadata", {}).values()
        if isinstance(shape := entry["value_metadata"].get("write_shape"), list)
    }

    def describe_leaf(leaf: Node) -> object:
        name = stored_name(leaf)
        folder = stored.folder
        if not leaf.has_data:
            return inline_value(leaf)
        if leaf.is_text:
            return StringMetadata(name, folder)
        if not leaf.is_numeric_array:
            return ScalarMetadata(name, folder, dtype=leaf.dtype)
        if isinstance(leaf.role, UnreadableRole):
            return ArrayMetadata(name, folder, leaf.shape, sharding=None, dtype=None)
        chunks = _chunk_shape(stored.source.edges(leaf.content), leaf.shape)
        storage = StorageMetadata(chunks, write_shapes.get(name))
        sharding = stored.shardings.metadata(name)
        return ArrayMetadata(name, folder, leaf.shape, sharding, leaf.dtype, storage)

    custom = stored.document.get("custom_metadata")
    if not stored.is_orbax:
        custom = pytrees.build_plain(stored.source.metadata(), lambda _: None) or None
    use_zarr3 = bool(stored.document.get("use_zarr3"))
    return TreeMetadata(
        tree=stored.map_leaves(describe_leaf), custom_metadata=custom, use_zarr3=use_zarr3
    )


def _chunk_shape(edges: list[list[int]], shape: tuple[int, ...]) -> tuple[int, ...]:
    """The first chunk ends where the second starts."""
    if len(edges) != len(shape):
        return shape
    return tuple(
        min(filter(None, starts), default=size) for starts, size in zip(edges, shape, strict=True)
    )
