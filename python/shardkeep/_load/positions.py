"""Fits the arrays of an Equinox file, which have an order and no names, to the leaves of `like`."""

from typing import Any

from shardkeep._errors import MismatchError
from shardkeep._load.stored import StoredTree
from shardkeep._records import NodeKind
from shardkeep._tree import pytrees
from shardkeep._tree.pytrees import Flattened, KeyPath


def by_position(tree: StoredTree, like: Flattened) -> StoredTree:
    """`like`'s own tree, with the stored arrays where Equinox would have taken them from.

    Equinox writes each array and each number in the order of `jax.tree.leaves`, and nothing else.
    """
    import jax

    numbers = [node.content for node in tree.nodes.values() if node.is_array]
    leaves = like.leaves()
    marked = like.rebuild(i if _is_written(leaf) else None for i, (_, leaf) in enumerate(leaves))
    paths = [leaves[i][0] for i in jax.tree.leaves(marked) if type(i) is int]
    if len(paths) != len(numbers):
        raise MismatchError(
            f"{tree.place} has {len(numbers)} arrays, and `like` has {len(paths)} arrays and"
            " numbers. An Equinox file has no names, so they must pair up in order."
        )
    stored = dict(zip(paths, numbers, strict=True))

    def store(path: KeyPath, leaf: Any) -> tuple[NodeKind, Any]:
        if path in stored:
            return NodeKind.ARRAY, stored[path]
        # A string is not in the file, and keeps its value.
        if isinstance(leaf, str | bytes):
            return NodeKind.VALUE, leaf
        return NodeKind.PLACEHOLDER, None

    return StoredTree(tree.source, pytrees.paths(like.entries(store)))


def _is_written(leaf: Any) -> bool:
    return pytrees.is_array(leaf) or isinstance(leaf, int | float | complex)
