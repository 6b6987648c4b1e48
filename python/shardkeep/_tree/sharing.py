"""Objects that a tree holds more than once, such as tied weights, and how a load keeps them one."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from shardkeep import _engine
from shardkeep._errors import MismatchError, abridge
from shardkeep._tree import pytrees
from shardkeep._tree.equality import same_leaves
from shardkeep._tree.pytrees import Branch, Flattened, KeyPath


class Ties:
    """The places of a tree that hold what an earlier place holds."""

    def __init__(
        self, tree: Flattened, identities: Callable[[KeyPath, Any], Sequence[Hashable]]
    ) -> None:
        """Two nodes are one if they have any of their `identities` in common."""
        # For each node that is one with an earlier node, the path of that node.
        self.nodes: dict[KeyPath, KeyPath] = {}
        # The same for each leaf at or under such a node.
        self.leaves: dict[KeyPath, KeyPath] = {}
        seen: dict[Hashable, KeyPath] = {}
        # The latest node that is one with an earlier node.
        copy: KeyPath | None = None
        for path, node in tree.nodes:
            if copy is None or path[: len(copy)] != copy:
                copy = None
                keys = identities(path, node)
                if not keys:
                    continue
                first = next((seen[key] for key in keys if key in seen), path)
                seen.update(dict.fromkeys(keys, first))
                if first is path:
                    continue
                copy = path
                self.nodes[copy] = first
            if type(node) is not Branch:
                original = self.nodes[copy] + path[len(copy) :]
                self.leaves[path] = self.leaves.get(original, original)


def shared_names(tree: Flattened) -> list[list[str]]:
    """For each container, object or NumPy array that `tree` holds more than once, its names."""
    first_paths: dict[int, KeyPath] = {}
    groups: dict[int, list[KeyPath]] = {}
    for path, node in tree.nodes:
        if (shareable := _shareable(node)) is not None:
            first = first_paths.setdefault(id(shareable), path)
            if first is not path:
                groups.setdefault(id(shareable), [first]).append(path)
    return [list(map(_engine.leaf_name, paths)) for paths in groups.values()]


def ties_of(
    like: Flattened,
    *,
    saved: Sequence[Sequence[str]] = (),
    stateful: Mapping[KeyPath, Any] | None = None,
    abstract_as_saved: bool = False,
    also: Mapping[KeyPath, KeyPath] | None = None,
) -> Ties:
    """What is one object in the result of a load.

    A mutable object that `like` holds twice always is. But `like` may use one dict or one array as
    the template of two values, so those are one only if they were saved as one.

    Args:
        like: The tree to load into.
        saved: The checkpoint's `shared_names`.
        stateful: The objects that nodes of `like` stand for, by path.
        abstract_as_saved: Abstract objects that were saved as one are one, even if `like` has two.
            `jax.eval_shape` makes two of an object that it returns twice.
        also: The `Ties.nodes` of another tree of the same form, which hold here too.
    """
    groups = _group_numbers(saved)
    firsts = {**{first: first for first in also.values()}, **also} if also else {}

    def identities(path: KeyPath, node: Any) -> Sequence[Hashable]:
        own = own_identities(path, node)
        return [*own, ("also", firsts[path])] if firsts and path in firsts else own

    def own_identities(path: KeyPath, node: Any) -> Sequence[Hashable]:
        if stateful and path in stateful:
            return [id(stateful[path])]
        if (shareable := _shareable(node)) is None:
            return ()
        group = groups.get(_engine.leaf_name(path)) if groups else None
        if not _is_mutable_object(shareable):
            return () if group is None else [(id(shareable), group)]
        if group is not None and abstract_as_saved and (form := _abstract_form(shareable)):
            return [id(shareable), (form, group)]
        return [id(shareable)]

    return Ties(like, identities)


def like_target(place: str, target: Any, restored: Any) -> Any:
    """`restored`, which has the form of `target`, with one object wherever `target` has one."""

    def as_jax_sees_it(_: KeyPath, node: Any) -> Any:
        """One description, which may be a dataclass, can stand for many leaves."""
        return node if isinstance(node, tuple) or pytrees.is_registered(node) else None

    ties = ties_of(Flattened(target, as_jax_sees_it, any_keys=True))
    if not ties.nodes:
        return restored
    flat = Flattened(restored, any_keys=True)
    values = dict(flat.leaves())
    pairs = ties.leaves.items()
    check_copies(place, ((a, b, values.get(a), values.get(b)) for b, a in pairs))
    return flat.rebuild(iter(values.values()), ties=ties.nodes)


def saved_copies(
    saved: Sequence[Sequence[str]], leaves: Iterable[KeyPath], taken: Iterable[KeyPath]
) -> list[KeyPath]:
    """Those of the stored `leaves` that were one with a `taken` leaf. `saved` is `shared_names`."""
    if not saved:
        return []
    groups = _group_numbers(saved)

    def identities(path: KeyPath) -> set[tuple[int, KeyPath]]:
        """Each shared object that holds the leaf, with the leaf's path within it."""
        parents = (_engine.leaf_name(path[:depth]) for depth in range(len(path) + 1))
        return {(groups[name], path[i:]) for i, name in enumerate(parents) if name in groups}

    loaded = set().union(*map(identities, taken))
    return [path for path in leaves if not loaded.isdisjoint(identities(path))]


def check_copies(place: str, copies: Iterable[tuple[KeyPath, KeyPath, Any, Any]]) -> None:
    """Raises if any two paths that are one leaf in the result have loaded different values."""
    lines = [
        f"{pytrees.name(first)} and {pytrees.name(second)}"
        for first, second, a, b in copies
        if not same_leaves(a, b)
    ]
    if lines:
        heading = f"{place} has different values where the tree to load into holds one object:"
        advice = (
            "To load both values, give each place an object of its own, as copy.deepcopy makes."
        )
        raise MismatchError("\n  ".join([heading, *abridge(lines), advice]))


def _group_numbers(saved: Sequence[Sequence[str]]) -> dict[str, int]:
    return {name: number for number, names in enumerate(saved) for name in names}


def _shareable(node: Any) -> Any:
    """What a node of a `Flattened` stands for, if it matters that two places hold that."""
    if type(node) is not Branch:
        return node if isinstance(node, np.ndarray) else None
    return node.itself if node.keys and type(node.itself) is not tuple else None


def _is_mutable_object(node: Any) -> bool:
    """Whether `node` is of a class whose instances change in place, and is no mere container."""
    if isinstance(node, dict | list | tuple | np.ndarray | pytrees.PerProcess | functools.partial):
        return False
    if dataclasses.is_dataclass(node):
        return not node.__dataclass_params__.frozen  # type: ignore[union-attr]
    return isinstance(node, MutableMapping) or not isinstance(node, Mapping)


def _abstract_form(node: Any) -> Hashable | None:
    """The types, keys, shapes and dtypes of an object without real arrays. Otherwise None."""
    form: list[Any] = []
    for path, part in Flattened(node).nodes:
        if pytrees.is_abstract(part):
            form.append((path, part.shape, part.dtype))
        elif type(part) is Branch:
            form.append((path, type(part.itself)))
        elif pytrees.is_array(part):
            return None
    return tuple(form)
