"""Restores a tree in each of Orbax's three ways: by arguments, by transforms, and by a target."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from shardkeep._errors import MismatchError
from shardkeep._load.stored import Node
from shardkeep._tree import pytrees, sharing
from shardkeep.orbax import _foreign
from shardkeep.orbax._trees import flattening, matching, reading, transforming
from shardkeep.orbax._trees.flattening import Keys
from shardkeep.orbax._trees.leaf_args import (
    ArrayRestoreArgs,
    RestoreArgs,
    args_for,
    is_key,
    sharding_of,
)
from shardkeep.orbax._trees.orbax_tree import OrbaxTree, TreeLocation, stored_name, with_tree
from shardkeep.orbax._trees.reading import AS_SAVED
from shardkeep.orbax._uncovered import refuse

# The leaves that `StandardCheckpointHandler` takes.
STANDARD_TYPES = (jax.Array, np.ndarray, int, float)


def restore_tree(
    path: TreeLocation,
    item: Any = None,
    restore_args: Any = None,
    *,
    partial: bool = False,
    memory_limit: int | None = None,
) -> Any:
    """`item` gives the result's containers, and `restore_args` the form of its leaves."""

    def restore(stored: OrbaxTree) -> Any:
        target = stored.map_leaves(lambda leaf: leaf) if item is None else item
        paths, nodes, structure = flattening.flatten(target)
        found = nodes if item is None else matching.match(stored, paths, nodes, partial=partial)
        if restore_args is None:
            given = [None] * len(nodes)
        elif partial and item is not None:
            given = _args_by_path(restore_args, paths, nodes)
        else:
            given = structure.flatten_up_to(restore_args)
        chosen = list(map(_leaf_args, given))
        if item is not None:
            chosen = [_completed(stored, *pair) for pair in zip(nodes, chosen, strict=True)]
        restored = structure.unflatten(_fill(stored, nodes, found, chosen, memory_limit))
        return sharing.like_target(stored.place, item, restored)

    return with_tree(path, restore)


def _leaf_args(given: Any) -> RestoreArgs:
    """As in Orbax, anything but `RestoreArgs` asks for the leaf as it was saved."""
    args = _foreign.converted(given, ArrayRestoreArgs, RestoreArgs)
    return args if isinstance(args, RestoreArgs) else AS_SAVED


def _fill(
    stored: OrbaxTree, nodes: list[Any], found: list[Any], args: list[Any], limit: int | None
) -> Iterator[Any]:
    """The restored value for each node that has a stored one, and the node itself for the rest."""
    requests = [(leaf, given) for leaf, given in zip(found, args, strict=True) if leaf is not None]
    values = iter(reading.read(stored, requests, limit))
    return (node if leaf is None else next(values) for node, leaf in zip(nodes, found, strict=True))


def _args_by_path(restore_args: Any, paths: list[Keys], nodes: list[Any]) -> list[Any]:
    """For a partial restore, whose arguments may be those of a larger tree."""
    given = flattening.to_flat_dict(restore_args, keep_empty_nodes=True)
    for path, node in zip(paths, nodes, strict=True):
        if flattening.as_text(path) not in given and not flattening.is_empty(node):
            raise MismatchError(f"restore_args has nothing for {pytrees.name(path)}")
    return [given.get(flattening.as_text(path)) for path in paths]


def _completed(stored: OrbaxTree, node: Any, args: Any) -> Any:
    """`args`, with what they leave open taken from the target's `node`."""
    if not isinstance(args, ArrayRestoreArgs):
        # Other formats note no devices, so the target's are the best there are.
        has_devices = isinstance(getattr(node, "sharding", None), jax.sharding.Sharding)
        if has_devices and not stored.is_orbax and getattr(args, "restore_type", None) is None:
            return ArrayRestoreArgs(dtype=getattr(args, "dtype", None), sharding=node.sharding)
        return args
    if not args.strict or (args.global_shape is not None and args.dtype is not None):
        return args
    if not pytrees.is_array(node) or not node.shape or is_key(node.dtype):
        return args
    shape = node.shape if args.global_shape is None else args.global_shape
    dtype = node.dtype if args.dtype is None else args.dtype
    return dataclasses.replace(args, global_shape=shape, shape=shape, dtype=dtype)


def restore_transformed(
    path: TreeLocation,
    item: Any,
    restore_args: Any,
    transforms: Any,
    *,
    default_to_original: bool,
    memory_limit: int | None,
) -> Any:
    """Each leaf of `item` comes from where `transforms` say, or else keeps its value."""
    if item is None or restore_args is None:
        raise MismatchError(
            "`transforms` needs both `item` and `restore_args`, of the result's form"
        )
    if any(rule.multi_value_fn is not None for rule in jax.tree.leaves(transforms)):
        refuse("`multi_value_fn` in a restore", "Restore first, then call `apply_transformations`.")
    new = transforming.by_name(item)
    given = flattening.to_flat_dict(restore_args, "/")

    def restore(stored: OrbaxTree) -> Any:
        old = transforming.by_name(stored.map_leaves(lambda leaf: leaf if leaf.has_data else None))
        origins = transforming.origins(old, new, transforms, default_to_original)
        requests = [(old[at], _leaf_args(given[name])) for name, (at, _) in origins.items()]
        values = reading.read(stored, requests, memory_limit)
        restored = {
            name: value if rule.value_fn is None else rule.value_fn(value)
            for (name, (_, rule)), value in zip(origins.items(), values, strict=True)
        }
        tree = flattening.from_flat_dict(new | restored, item, "/")
        return sharing.like_target(stored.place, item, tree)

    return with_tree(path, restore)


def restore_like(
    path: TreeLocation,
    target: Any,
    *,
    strict: bool,
    with_layout: bool,
    fallback_sharding: Any,
    memory_limit: int | None,
) -> Any:
    """Each leaf gets the type, dtype, shape and sharding of `target`'s, or else the saved ones."""

    def saved_sharding(stored: OrbaxTree, leaf: Node) -> Any:
        try:
            return stored.shardings.on_devices(stored_name(leaf))
        except MismatchError as error:
            if fallback_sharding is None:
                raise MismatchError(f"{stored.place}: {pytrees.name(leaf.path)}: {error}") from None
            return fallback_sharding

    def as_saved(stored: OrbaxTree, leaf: Node) -> RestoreArgs:
        sharding = saved_sharding(stored, leaf) if leaf.is_numeric_array else None
        return AS_SAVED if sharding is None else ArrayRestoreArgs(sharding=sharding)

    def as_node(stored: OrbaxTree, leaf: Node, node: Any) -> RestoreArgs:
        sharding = sharding_of(node, with_layout)
        if sharding is None and isinstance(node, jax.ShapeDtypeStruct):
            sharding = saved_sharding(stored, leaf)
        return args_for(node, sharding, strict=strict)

    def restore_all(stored: OrbaxTree) -> Any:
        leaves = list(stored.leaves.values())
        values = reading.read(stored, [(x, as_saved(stored, x)) for x in leaves], memory_limit)
        return stored.map_leaves(dict(zip(leaves, values, strict=True)).__getitem__)

    def restore(stored: OrbaxTree) -> Any:
        found = matching.match(stored, paths, nodes, partial=False)
        args = [
            leaf and as_node(stored, leaf, node) for leaf, node in zip(found, nodes, strict=True)
        ]
        restored = structure.unflatten(_fill(stored, nodes, found, args, memory_limit))
        return sharing.like_target(stored.place, target, restored)

    if target is None:
        return with_tree(path, restore_all)
    paths, nodes, structure = flattening.flatten(target)
    for keys, node in zip(paths, nodes, strict=True):
        is_standard = isinstance(node, (jax.ShapeDtypeStruct, *STANDARD_TYPES))
        if not is_standard and not flattening.is_empty(node):
            raise MismatchError(
                f"{pytrees.name(keys)} is a {type(node).__name__} in the target, which must be"
                " made of arrays, ShapeDtypeStructs, ints and floats. PyTreeRestore takes more."
            )
    return with_tree(path, restore)
