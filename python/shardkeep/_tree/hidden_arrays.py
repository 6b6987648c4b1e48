"""Finds arrays that a save would leave behind, in callables and in stray attributes."""

import array
import dataclasses
import functools
import gc
import logging
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from shardkeep._tree import pytrees
from shardkeep._tree.pytrees import Branch, Flattened, KeyPath

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
# These belong to the program and not to one object, and lead to everything else that it has.
_PROGRAM = (type, types.ModuleType, types.CodeType, types.FrameType, logging.Logger)
_CACHED_FUNCTION = type(functools.cache(len))


class HiddenArrays:
    """Tells whether an object in a tree holds arrays that are not leaves of that tree.

    The search follows every reference that the garbage collector knows of, however many there are,
    so a container or a wrapper that we have never heard of hides nothing.
    """

    def __init__(self, tree: Flattened) -> None:
        self._tree = tree

    @functools.cached_property
    def _leaves(self) -> set[int]:
        return {id(node) for _, node in self._tree.nodes if pytrees.is_array(node)}

    def are_in(self, owner: Any) -> bool:
        queue, seen = [owner], {id(owner): owner}
        while queue:
            item = queue.pop()
            if id(item) in self._leaves:
                continue
            if _is_array(item):
                return True
            for part in _parts(item):
                if type(part) not in _PLAIN and id(part) not in seen:
                    seen[id(part)] = part
                    queue.append(part)
        return False

    def partials(self) -> list[KeyPath]:
        """Each `jax.tree_util.Partial` whose function, which is no leaf, holds such arrays."""
        return [
            path
            for path, owner in self._owners()
            if isinstance(owner, functools.partial) and self.are_in(owner.func)
        ]

    def attributes(self) -> list[KeyPath]:
        """Each attribute that holds such arrays, outside the fields or items of its owner."""
        return [
            (*path, name)
            for path, owner in self._owners()
            for name, value in _stray_attributes(owner)
            if type(value) not in _PLAIN and self.are_in(value)
        ]

    def _owners(self) -> Iterable[tuple[KeyPath, Any]]:
        branches = ((path, node) for path, node in self._tree.nodes if type(node) is Branch)
        return ((path, node.owner) for path, node in branches if node.owner is not None)


def _stray_attributes(owner: Any) -> list[tuple[str, Any]]:
    if dataclasses.is_dataclass(owner):
        fields = {field.name for field in dataclasses.fields(owner)}
    elif isinstance(owner, dict | tuple):
        fields = set()
    else:
        # A registered class says for itself which of its attributes are data.
        return []
    return [pair for pair in getattr(owner, "__dict__", {}).items() if pair[0] not in fields]


def _is_array(item: Any) -> bool:
    """Of any library: NumPy, JAX, PyTorch, CuPy and the rest all speak DLPack."""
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
