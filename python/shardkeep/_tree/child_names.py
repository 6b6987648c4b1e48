"""Keeps children without keys from being swapped when their static names change order.

A class that is registered with `register_pytree_node` gives its children only positions, and often
keeps their names in its static data. So a save notes the strings there, and a load compares them.
"""

import collections
import dataclasses
import functools
import sys
from collections.abc import Iterable, Iterator, KeysView, Mapping, Sequence
from typing import Any

from shardkeep._errors import MismatchError, abridge
from shardkeep._tree import pytrees
from shardkeep._tree.pytrees import Branch, Flattened, KeyPath

# Static data is searched this deep for strings.
_DEPTH = 4


def collect(tree: Flattened) -> dict[str, list[str]]:
    """The static names of each node that has any, by the node's name."""
    return {pytrees.leaf_name(path): names for path, _, names in _named_nodes(tree)}


def check(place: str, like: Flattened, saved: Mapping[str, Sequence[str]]) -> None:
    """Raises if a node of `like` has its names in another order than the saved node had."""
    if not saved:
        return
    orders = dict.fromkeys(map(tuple, saved.values()))

    @functools.cache
    def any_other_order(names: tuple[str, ...], children: int) -> Sequence[str] | None:
        others = () if names in orders else orders
        return next((other for other in others if _is_reordered(other, names, children)), None)

    lines = []
    for path, children, names in _named_nodes(like):
        # A node that has been renamed or moved may be any of the saved ones.
        other = saved.get(pytrees.leaf_name(path)) or any_other_order(tuple(names), children)
        if other and _is_reordered(other, names, children):
            lines.append(f"{pytrees.name(path)}: stored {list(other)!a}, wanted {names!a}")
    if lines:
        heading = (
            f"{place} has children without keys whose static names are in another order, so they"
            " would be swapped:"
        )
        advice = "Build the object with its children in the stored order."
        raise MismatchError("\n  ".join([heading, *abridge(lines), advice]))


def _named_nodes(tree: Flattened) -> Iterator[tuple[KeyPath, int, list[str]]]:
    """The path, the number of children and the names of each node that has enough names."""
    for path, node in tree.nodes:
        if type(node) is not Branch or not node.lacks_keys:
            continue
        children = node.children
        if len(children) == 1 and type(children[0]) in (list, tuple):
            # Some classes put all their children into one.
            children = children[0]
        if len(children) > 1:
            counts = collections.Counter(_strings(node.static, _DEPTH))
            names = [name for name, count in counts.items() if count == 1]
            if len(names) >= len(children):
                yield path, len(children), names


def _strings(static: Any, depth: int) -> Iterator[str]:
    if isinstance(static, str):
        if pytrees.is_storable_key(static):
            yield str.__str__(static)
    elif depth:
        for part in _parts(static):
            yield from _strings(part, depth - 1)


def _parts(static: Any) -> Iterable[Any]:
    if isinstance(static, Mapping):
        return static.items()
    if isinstance(static, tuple | list | KeysView):
        return static
    if dataclasses.is_dataclass(static) and not isinstance(static, type):
        return [getattr(static, field.name, None) for field in dataclasses.fields(static)]
    if isinstance(static, sys.modules["jax"].tree_util.PyTreeDef) and static.node_data():
        # Such as that of an `OrderedDict`, whose static data is its keys.
        return [static.node_data()[1]]
    return ()


def _is_reordered(stored: Sequence[str], wanted: Sequence[str], children: int) -> bool:
    common = set(stored) & set(wanted)
    if len(stored) == len(wanted) == children:
        # Each child has one name, so none of the names may move.
        return any(a != b and a in common for a, b in zip(stored, wanted, strict=True))
    return [name for name in stored if name in common] != [n for n in wanted if n in common]
