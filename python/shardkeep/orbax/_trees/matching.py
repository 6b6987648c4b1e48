"""Pairs the nodes of a target with the stored ones, by Orbax's rules for their structures."""

from collections.abc import Sequence
from typing import Any

from shardkeep._errors import MismatchError, abridge
from shardkeep._load.stored import Node
from shardkeep._records import NodeKind
from shardkeep._tree import pytrees
from shardkeep._tree.leaves import is_placeholder
from shardkeep.orbax._errors import NodeTypeError
from shardkeep.orbax._trees import flattening
from shardkeep.orbax._trees.flattening import Keys
from shardkeep.orbax._trees.leaf_args import PLACEHOLDER
from shardkeep.orbax._trees.orbax_tree import OrbaxTree, is_list


def match(
    stored: OrbaxTree, paths: Sequence[Keys], nodes: Sequence[Any], *, partial: bool
) -> list[Node | None]:
    """The stored node for each of a target's, or None where the target keeps its own."""
    found = stored.find_leaves(paths)
    for position, (node, leaf) in enumerate(zip(nodes, found, strict=True)):
        # Where a function was, there is nothing for a leaf that wants data.
        was_function = leaf is not None and leaf.kind is NodeKind.PLACEHOLDER
        if was_function and not stored.is_orbax and not is_placeholder(node):
            found[position] = None
    if not partial:
        _check_whole(stored, paths, nodes, found)
    elif stored.is_orbax:
        _check_part(stored, paths, nodes, found)

    def is_kept(node: Any, leaf: Node | None) -> bool:
        if leaf is None or leaf.kind is NodeKind.PLACEHOLDER or flattening.is_empty(node):
            return True
        # With `partial`, Orbax reads a placeholder's leaf like any other.
        return node is PLACEHOLDER and not partial

    return [None if is_kept(node, leaf) else leaf for node, leaf in zip(nodes, found, strict=True)]


def _check_whole(
    stored: OrbaxTree, paths: Sequence[Keys], nodes: Sequence[Any], found: Sequence[Node | None]
) -> None:
    if len(found) == len(stored.leaves) and None not in found:
        return

    def may_lack(path: Keys, node: Any) -> bool:
        if node is PLACEHOLDER:
            return path[:-1] in stored.containers and not isinstance(path[-1], int)
        # Some other formats keep nothing of an empty node.
        return not stored.is_orbax and flattening.is_empty(node)

    taken = set(found)
    missing = [
        path
        for path, node, leaf in zip(paths, nodes, found, strict=True)
        if leaf is None and not (path and may_lack(path, node))
    ]
    extra = [
        leaf.path
        for leaf in stored.leaves.values()
        if leaf not in taken and (stored.is_orbax or leaf.has_data)
    ]
    if missing or extra:
        lines = abridge([f"not in the checkpoint  {pytrees.name(path)}" for path in missing])
        lines += abridge([f"not in the target      {pytrees.name(path)}" for path in extra])
        if {*map(flattening.as_text, missing)} & {*map(flattening.as_text, extra)}:
            lines.append("One has a list where the other has a dict.")
        if missing:
            lines.append(
                "With partial_restore=True, what the checkpoint lacks is not restored and keeps the"
                " target's value. So if it was renamed, restore it by its stored name."
            )
        else:
            lines.append("Pass partial_restore=True to restore only what the two share.")
        title = f"{stored.place} and the target have structures that do not match:"
        raise MismatchError("\n  ".join([title, *lines]))


def _check_part(
    stored: OrbaxTree, paths: Sequence[Keys], nodes: Sequence[Any], found: Sequence[Node | None]
) -> None:
    """Only dicts may differ in their keys."""
    lengths: dict[Keys, int] = {}
    for path, node, leaf in zip(paths, nodes, found, strict=True):
        for depth, key in enumerate(path):
            above = path[:depth]
            container = stored.containers.get(above)
            if container is None and above not in stored.leaves:
                break
            if container is None or is_list(container) != isinstance(key, int):
                raise _other_node(stored, above)
            if isinstance(key, int):
                lengths[above] = key + 1
        if leaf is None and node is not None and path in stored.containers:
            raise _other_node(stored, path)
    for keys, length in lengths.items():
        if length != stored.containers[keys].content:
            raise MismatchError(
                f"{stored.place}: {pytrees.name(keys)} has {stored.containers[keys].content}"
                f" items in the checkpoint, and {length} in the target"
            )


def _other_node(stored: OrbaxTree, keys: Keys) -> NodeTypeError:
    container = stored.containers.get(keys)
    kind = "leaf" if container is None else "list" if is_list(container) else "dict"
    return NodeTypeError(
        f"{stored.place}: {pytrees.name(keys)} is a {kind} in the checkpoint, and not in the target"
    )
