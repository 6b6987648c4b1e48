"""The leaves of v1's trees: what can be saved, what a target asks for, and how they are described.

In a target, a leaf or a class with `shape`, `dtype` and `sharding` asks for a `jax.Array`, one
with only the first two for NumPy's array, and a number or a string for its own type.
"""

import dataclasses
from typing import Any, Protocol

import jax
import numpy as np

from shardkeep import _jax_private
from shardkeep._tree import pytrees
from shardkeep.orbax._trees import descriptions, flattening
from shardkeep.orbax._trees.descriptions import StorageMetadata
from shardkeep.orbax._trees.leaf_args import PLACEHOLDER, ArrayRestoreArgs, RestoreArgs

_PLAIN = (int, float, bytes, str)


class AbstractArray(Protocol):
    """What describes a NumPy array. In a target, the class itself asks for one as it is stored."""

    shape: tuple[int, ...] | None = None
    dtype: Any = None


class AbstractShardedArray(AbstractArray, Protocol):
    """The same for a `jax.Array`."""

    sharding: Any = None


@dataclasses.dataclass
class ArrayMetadata:
    """A stored `jax.Array`."""

    shape: tuple[int, ...]
    dtype: Any
    sharding_metadata: Any
    storage_metadata: StorageMetadata | None

    @property
    def sharding(self) -> Any:
        """The sharding that it was saved with, on this job's devices."""
        return self.sharding_metadata and self.sharding_metadata.to_jax_sharding()


@dataclasses.dataclass
class NumpyMetadata:
    """A stored NumPy array."""

    shape: tuple[int, ...]
    dtype: Any
    storage_metadata: StorageMetadata | None


def describe(leaf: descriptions.Metadata) -> Any:
    """v1's form of a leaf's metadata. For a number or a string, that is an example of its type."""
    if isinstance(leaf, descriptions.ScalarMetadata):
        return np.zeros((), leaf.dtype).item()
    if not isinstance(leaf, descriptions.ArrayMetadata):
        return "string"
    if leaf.sharding is None:
        return NumpyMetadata(leaf.shape, leaf.dtype, leaf.storage)
    return ArrayMetadata(leaf.shape, leaf.dtype, leaf.sharding, leaf.storage)


def can_save(leaf: Any) -> bool:
    return isinstance(leaf, (jax.Array, np.ndarray, np.number, np.bool_, *_PLAIN))


def can_load_into(leaf: Any) -> bool:
    is_plain = issubclass(leaf if isinstance(leaf, type) else type(leaf), _PLAIN)
    return is_plain or leaf is PLACEHOLDER or (_has(leaf, "shape") and _has(leaf, "dtype"))


def _has(leaf: Any, name: str) -> bool:
    """As `hasattr`, but it runs no property of the leaf's."""
    return hasattr(type(leaf), name) or hasattr(leaf, name)


def misfits(tree: Any, fits: Any) -> str:
    """Names the first leaf for which `fits` is false. It is empty if there is none."""
    if all(map(fits, flattening.leaves(tree))):
        return ""
    path, leaf = next(pair for pair in jax.tree.leaves_with_path(tree) if not fits(pair[1]))
    name = pytrees.name(tuple(map(pytrees.plain_key, path)))
    return f"the leaf {name or 'at the top'} is a {type(leaf).__name__}"


def restore_args(leaf: Any, strict: bool) -> RestoreArgs:
    """How to load a leaf for its place in a target."""
    if leaf is PLACEHOLDER:
        return RestoreArgs(type(leaf))
    is_class = isinstance(leaf, type)
    if _has(leaf, "sharding"):
        if is_class:
            return ArrayRestoreArgs()
        sharding = concrete_sharding(leaf)
        return ArrayRestoreArgs(
            dtype=leaf.dtype, sharding=sharding, shape=leaf.shape, strict=strict
        )
    if _has(leaf, "dtype"):
        return RestoreArgs(np.ndarray, None if is_class else leaf.dtype)
    return RestoreArgs(leaf if is_class else type(leaf))


def concrete_sharding(leaf: Any) -> Any:
    """A leaf's sharding. One on an abstract mesh moves to the mesh of `jax.set_mesh`."""
    sharding: Any = getattr(leaf, "sharding", None)
    is_abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
    if is_abstract and (mesh := _jax_private.concrete_mesh()) is not None:
        return jax.NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)
    return sharding
