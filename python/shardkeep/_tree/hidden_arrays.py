"""Finds arrays that a save would leave behind, in callables, static fields and other attributes."""

import array
import dataclasses
import functools
import gc
import inspect
import logging
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any

import numpy as np

from shardkeep._tree import pytrees
from shardkeep._tree.equality import same_leaves
from shardkeep._tree.pytrees import Branch, Flattened, KeyPath

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
# These belong to the program and not to one object, and lead to everything else that it has.
_PROGRAM = (type, types.ModuleType, types.CodeType, types.FrameType, logging.Logger)
_CACHED_FUNCTION = type(functools.cache(len))

IN_CALLABLE = (
    "it is callable and holds arrays that are not leaves of the tree, so they would be lost."
    " Make it a pytree, put its arrays in the tree, or leave it out."
)
_IN_STATIC_FIELD = (
    "it is static and holds arrays, so they would be lost. Make it a field that is not static."
)
_OUTSIDE_LEAVES = (
    "it holds arrays that are not leaves of its owner, and that rebuilding the owner from its"
    " leaves does not give, so they would be lost. Make it a field, an item or a child."
)


class HiddenArrays:
    """Tells whether an object in a tree holds arrays that are not leaves of that tree.

    The search follows every reference that the garbage collector knows of, however many there are,
    so a container or a wrapper that we have never heard of hides nothing.
    """

    def __init__(self, tree: Flattened) -> None:
        self._tree = tree
        # Objects that lead to no array, by id. Many layers may refer to one large config.
        self._without_arrays: dict[int, Any] = {}

    @functools.cached_property
    def _leaves(self) -> set[int]:
        # A callable that passes for the array in it, as older Flax's variables do, is not stored.
        nodes = (node for _, node in self._tree.nodes)
        return {id(node) for node in nodes if pytrees.is_array(node) and not callable(node)}

    def are_in(self, owner: Any) -> bool:
        return any(True for _ in self._arrays(owner, self._leaves))

    def refusals(self) -> Iterator[tuple[KeyPath, str]]:
        """Where the tree's nodes hold arrays that a load would not bring back, and why."""
        for path, node in self._tree.nodes:
            if type(node) is not Branch or pytrees.is_ordinary(node.itself):
                continue
            if not isinstance(node.itself, functools.partial):
                yield from (((*path, name), why) for name, why in self._lost_attributes(node))
            elif self.are_in(node.itself.func):
                yield path, IN_CALLABLE

    def _lost_attributes(self, node: Branch) -> Iterator[tuple[str, str]]:
        own = {id(node.itself), *map(id, node.children)}
        holders = {
            name: arrays
            for name, value in _attributes(node.itself).items()
            if type(value) not in _PLAIN and (arrays := list(self._arrays(value, own)))
        }
        if not holders:
            return
        static = set(map(id, _search(node.static, own, _data_parts)))
        try:
            rebuilt = _rebuilt(node)
        except Exception:  # The class's own code may raise anything.
            rebuilt = None
        for name, arrays in holders.items():
            if not static.isdisjoint(map(id, arrays)):
                yield name, _IN_STATIC_FIELD
            elif not self._has_again(rebuilt, name, arrays, own | {id(rebuilt)}):
                yield name, _OUTSIDE_LEAVES

    def _has_again(self, rebuilt: Any, name: str, arrays: list[Any], own: Set[int]) -> bool:
        try:
            again = list(self._arrays(getattr(rebuilt, name), own))
            return len(again) == len(arrays) and all(map(same_leaves, arrays, again))
        except Exception:  # A property may raise anything, and another library's array too.
            return False

    def _arrays(self, owner: Any, skipped: Set[int]) -> Iterator[Any]:
        """The arrays that `owner` leads to, without going through those that are `skipped`."""
        opened: dict[int, Any] = {}
        is_plain = id(owner) not in skipped

        def parts(item: Any) -> Iterable[Any]:
            nonlocal is_plain
            opened[id(item)] = item
            found = () if id(item) in self._without_arrays else _parts(item)
            is_plain = is_plain and skipped.isdisjoint(map(id, found))
            return found

        for found in _search(owner, skipped, parts):
            is_plain = False
            yield found
        if is_plain:
            self._without_arrays |= opened


def with_derived_arrays(node: Any) -> Any:
    """A loaded node, with the arrays that its constructor derives from its fields or its items.

    A dataclass or a dict that JAX does not know is loaded into a copy of `like`'s, so its other
    attributes are `like`'s at first.
    """
    if pytrees.is_ordinary(node) or not _is_loaded_into_copy(node):
        return node
    fields = {f.name for f in dataclasses.fields(node)} if dataclasses.is_dataclass(node) else ()
    others = {name: value for name, value in _attributes(node).items() if name not in fields}
    stale = {name for name, value in others.items() if _holds_arrays(value, node)}
    if not stale:
        return node
    try:
        result = _constructed(node)
    except Exception:  # No save derives arrays by a constructor that fails.
        return node
    derived = _attributes(result)
    for name, value in others.items():
        is_item = isinstance(node, dict) and name in node
        is_derived = name in derived or hasattr(type(node), name)
        if not (is_derived and (is_item or name in stale)):
            object.__setattr__(result, name, value)
    return result


def _holds_arrays(value: Any, owner: Any) -> bool:
    return pytrees.is_abstract(value) or any(True for _ in _search(value, {id(owner)}, _parts))


def _is_loaded_into_copy(node: Any) -> bool:
    is_copyable = isinstance(node, dict) or dataclasses.is_dataclass(node)
    return is_copyable and not isinstance(node, type) and not pytrees.is_registered(node)


def _rebuilt(node: Branch) -> Any:
    """What a load would make of the node's present children."""
    if _is_loaded_into_copy(node.itself):
        return _constructed(node.itself)
    return node.rebuild(list(node.children))


def _constructed(node: Any) -> Any:
    """A new dict or dataclass from nothing but the items or the fields of `node`."""
    if isinstance(node, dict) and not dataclasses.is_dataclass(node):
        result = type(node)(**node) if all(type(key) is str for key in node) else type(node)(node)
        result.update(node)
        return result
    result = dataclasses.replace(node)
    for field in dataclasses.fields(node):
        if hasattr(node, field.name):
            object.__setattr__(result, field.name, getattr(node, field.name))
    return result


def _attributes(owner: Any) -> dict[str, Any]:
    """The values in the `__dict__` and the slots of `owner`. It calls no `__getattr__`."""
    state: Any = object.__getstate__(owner)
    parts = state if isinstance(state, tuple) else (state,)
    return {name: value for part in parts if part for name, value in part.items()}


def _search(owner: Any, skipped: Set[int], parts: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """The arrays that `parts` leads to from `owner`, in an order that depends on nothing else."""
    queue = [owner]
    seen = {id(owner): owner}
    while queue:
        item = queue.pop()
        if id(item) in skipped:
            continue
        if _is_array(item):
            yield item
            continue
        for part in parts(item):
            if type(part) not in _PLAIN and id(part) not in seen:
                seen[id(part)] = part
                queue.append(part)


def _data_parts(item: Any) -> Iterable[Any]:
    """A function in a static field is code, and so are the constants that it closes over."""
    is_code = isinstance(item, type | functools.partial) or inspect.isroutine(item)
    return () if is_code else _parts(item)


def _is_array(item: Any) -> bool:
    """Whether `item` is any library's array. NumPy, JAX, PyTorch and CuPy all have DLPack."""
    if issubclass(type(item), np.ndarray):
        return bool(item.dtype != object)
    return hasattr(type(item), "__dlpack__") or type(item) is array.array


def _parts(item: Any) -> Iterable[Any]:
    """What `item` holds for itself: not its module's globals, and not its caches."""
    kind = type(item)
    if issubclass(kind, type) and "<locals>" in item.__qualname__:
        # A class that a function made may have closed over that function's arrays.
        return (*vars(item).values(), *item.__bases__)
    if issubclass(kind, _PROGRAM) or _describes_devices(kind):
        return ()
    if kind is types.FunctionType:
        return item.__closure__, item.__defaults__, item.__kwdefaults__, item.__dict__
    if kind is _CACHED_FUNCTION or str(kind.__module__).partition(".")[0] == "jaxlib":
        # Such as what `jax.jit` returns.
        return (getattr(item, "__wrapped__", None),)
    if issubclass(kind, np.ndarray):
        return list(item.flat)
    return gc.get_referents(item)


def _describes_devices(kind: type) -> bool:
    """A mesh keeps its devices' numbers in arrays."""
    jax = sys.modules.get("jax")
    return jax is not None and issubclass(kind, jax.sharding.Mesh | jax.sharding.Sharding)
