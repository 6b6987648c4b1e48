"""Orbax's view of a pytree: dicts with string keys, lists, and the functions that flatten them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax import tree_util

from shardkeep._errors import MismatchError
from shardkeep._tree import pytrees

# Integers for places in sequences, and strings for all other keys.
Keys: TypeAlias = tuple[int | str, ...]


def is_terminal(node: Any) -> bool:
    """Whether `node` has no children: it is a leaf, None or an empty container."""
    if type(node) in (dict, list, tuple):
        return not node
    if not isinstance(node, tuple) and not pytrees.is_registered(node):
        return True
    return not _children(node)


def is_empty(terminal: Any) -> bool:
    """Whether a node without children is None or a container, and so no leaf."""
    return not tree_util.all_leaves([terminal])


def _children(node: Any) -> list[Any]:
    children = jax.tree.leaves(node, is_leaf=lambda child: child is not node)
    return [child for child in children if child is not node]


def _key(entry: Any) -> int | str:
    if type(entry) is tree_util.DictKey:
        return str(entry.key)
    key: int | str = pytrees.plain_key(entry)
    return key


def leaves(tree: Any) -> list[Any]:
    """As `jax.tree.leaves`, which would fill the memory with those of a tree past the limit."""
    pytrees.check_size(tree)
    return jax.tree.leaves(tree)


def flatten(
    tree: Any, is_leaf: Callable[[Any], bool] | None = is_terminal
) -> tuple[list[Keys], list[Any], Any]:
    """The keys of each terminal node, the nodes themselves, and the tree's structure."""
    pytrees.check_size(tree)
    pairs, structure = tree_util.tree_flatten_with_path(tree, is_leaf=is_leaf)
    paths = [tuple(map(_key, path)) for path, _ in pairs]
    return _without_mixed_keys(paths), [node for _, node in pairs], structure


def _without_mixed_keys(paths: list[Keys]) -> list[Keys]:
    """A node with both positions and names, as `nnx.List` has, is stored as a dict."""
    with_positions = {p[:depth] for p in paths for depth, key in enumerate(p) if type(key) is int}
    if not with_positions:
        return paths
    parents = (p[:depth] for p in paths for depth, key in enumerate(p) if type(key) is str)
    if not (mixed := with_positions.intersection(parents)):
        return paths
    return [tuple(str(key) if p[:d] in mixed else key for d, key in enumerate(p)) for p in paths]


def as_text(keys: Iterable[Any]) -> tuple[str, ...]:
    return tuple(map(str, keys))


def nest(pairs: Iterable[tuple[Sequence[Any], Any]]) -> Any:
    """The nested dicts that have each value under its keys. No keys stand for the whole tree."""
    top: dict[Any, Any] = {}
    for keys, value in pairs:
        *parents, last = None, *keys
        level = top
        for key in parents:
            level = level.setdefault(key, {})
        level[last] = value
    return top.get(None, {})


def serialize_tree(tree: Any, keep_empty_nodes: bool = False) -> Any:
    """Turns every container of a tree into a dict with string keys, or into a list.

    Args:
        tree: Any pytree.
        keep_empty_nodes: Keep None and empty containers, which are otherwise left out.

    Returns:
        The same leaves in plain containers.

    Raises:
        ValueError: Nothing would be left of the tree.
    """
    paths, nodes, _ = flatten(tree, is_terminal if keep_empty_nodes else None)
    if not paths:
        raise MismatchError("the tree has no leaves: pass keep_empty_nodes=True to keep its form")
    return _with_lists(nest(zip(paths, range(len(paths)), strict=True)), nodes)


def _with_lists(level: Any, nodes: Sequence[Any]) -> Any:
    """Nested dicts of positions in `nodes`, with those nodes, and with lists for integer keys."""
    if type(level) is int:
        return nodes[level]
    children = {key: _with_lists(child, nodes) for key, child in level.items()}
    if not all(isinstance(key, int) for key in children):
        return children
    return [children.get(index) for index in range(max(children) + 1)]


def deserialize_tree(serialized: Any, target: Any, keep_empty_nodes: bool = False) -> Any:
    """Undoes `serialize_tree`.

    Args:
        serialized: The leaves, in plain containers.
        target: A tree with the containers that the result should have.
        keep_empty_nodes: Take the values for None and empty containers from `serialized` too.

    Returns:
        A tree of the form of `target`.

    Raises:
        KeyError: `serialized` lacks a leaf of `target`.
    """

    def look_up(path: Sequence[Any], _: Any) -> Any:
        node = serialized
        for key in map(pytrees.plain_key, path):
            if not isinstance(node, Mapping) and type(node) not in (list, tuple):
                level = pytrees.open_node(node)
                node = {} if level is None else dict(zip(level.keys, level.children, strict=True))
            node = node[str(key) if isinstance(node, Mapping) and key not in node else key]
        return node

    is_leaf = is_terminal if keep_empty_nodes else None
    return tree_util.tree_map_with_path(look_up, target, is_leaf=is_leaf)


def to_flat_dict(
    tree: Any,
    sep: str | None = None,
    keep_empty_nodes: bool = False,
    is_leaf: Callable[[Any], bool] | None = None,
) -> dict[Any, Any]:
    """Lists a tree's leaves by their keys.

    Args:
        tree: Any pytree.
        sep: Joins each leaf's keys into one string. Without it they are a tuple of strings.
        keep_empty_nodes: List None and empty containers too.
        is_leaf: Says which nodes not to take apart.

    Returns:
        A dict of the leaves.
    """
    paths, nodes, _ = flatten(tree, is_leaf or (is_terminal if keep_empty_nodes else None))
    names = [as_text(path) if sep is None else sep.join(as_text(path)) for path in paths]
    return dict(zip(names, nodes, strict=True))


def from_flat_dict(
    flat_dict: Any, target: Any = None, sep: str | None = None, *, inplace: bool = False
) -> Any:
    """Undoes `to_flat_dict`.

    Args:
        flat_dict: The leaves by their keys.
        target: A tree with the containers that the result should have. By default all are dicts.
        sep: What the keys were joined with, if they were.
        inplace: Remove each leaf from `flat_dict` as it is used.

    Returns:
        The tree.

    Raises:
        KeyError: `flat_dict` lacks a leaf of `target`.
    """
    take = flat_dict.pop if inplace else flat_dict.__getitem__
    if target is not None:
        return jax.tree.unflatten(jax.tree.structure(target), map(take, to_flat_dict(target, sep)))
    return nest((name if sep is None else name.split(sep), take(name)) for name in list(flat_dict))
