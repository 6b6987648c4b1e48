"""What a program says about single leaves, when it saves or restores a tree."""

import dataclasses
from typing import Any

import jax
import numpy as np

from shardkeep import _jax_versions
from shardkeep._errors import MismatchError
from shardkeep.orbax._trees import descriptions
from shardkeep.orbax._trees.descriptions import (
    ArrayMetadata,
    ScalarMetadata,
    StepMetadata,
    StringMetadata,
    TreeMetadata,
)
from shardkeep.orbax._trees.shardings import ShardingMetadata

# In a target, stands for a leaf that is not to be read.
PLACEHOLDER = ...


@dataclasses.dataclass
class SaveArgs:
    """How to store one leaf.

    Attributes:
        aggregate: Has no effect, as in current Orbax.
        dtype: The dtype to store it in.
        chunk_byte_size: The most bytes in one of its chunks.
        shard_axes: The axes to cut first, to make chunks that small.
    """

    aggregate: bool = False
    dtype: Any = None
    chunk_byte_size: int | None = None
    shard_axes: tuple[int, ...] = ()


@dataclasses.dataclass
class RestoreArgs:
    """How to restore one leaf.

    Attributes:
        restore_type: `np.ndarray`, `jax.Array`, `str` or a type of number. By default, as saved.
        dtype: The dtype to cast it to.
    """

    restore_type: Any = None
    dtype: Any = None


@dataclasses.dataclass
class ArrayRestoreArgs(RestoreArgs):
    """How to restore one leaf as a `jax.Array`.

    Attributes:
        mesh: With `mesh_axes`, another way to give a `NamedSharding`.
        mesh_axes: Its `PartitionSpec`.
        sharding: A sharding, its metadata or a `Format`. By default, the one that was saved.
        global_shape: The shape of the result.
        shape: Another name for `global_shape`.
        strict: If False, the array is padded with zeros or cropped to that shape.
    """

    restore_type: Any = jax.Array
    mesh: Any = None
    mesh_axes: Any = None
    sharding: Any = None
    global_shape: tuple[int, ...] | None = None
    shape: tuple[int, ...] | None = None
    strict: bool = True

    def __post_init__(self) -> None:
        if self.global_shape is None:
            self.global_shape = self.shape
        elif self.shape is None:
            self.shape = self.global_shape
        elif self.shape != self.global_shape:
            raise MismatchError(f"shape {self.shape} and global_shape {self.global_shape} differ")


def is_key(dtype: Any) -> bool:
    """Whether `dtype` is that of typed PRNG keys."""
    if dtype is None or isinstance(dtype, np.dtype):
        return False
    return bool(jax.numpy.issubdtype(dtype, jax.dtypes.prng_key))


def sharding_of(leaf: Any, with_layout: bool = False) -> Any:
    """A leaf's sharding, if it has one, or its `Format` if that has a layout that is wanted."""
    if with_layout and _jax_versions.layout_of(leaf) is not None:
        return _jax_versions.format_of(leaf)
    return getattr(leaf, "sharding", None)


def _without_keys(leaf: Any) -> Any:
    """An array of PRNG keys is stored as its data, which has one more axis."""
    return jax.random.key_data(leaf) if isinstance(leaf, jax.Array) and is_key(leaf.dtype) else leaf


def args_for(
    leaf: Any, sharding: Any, *, with_shape: bool = True, strict: bool = True
) -> RestoreArgs:
    """The arguments that restore a leaf like `leaf`, on `sharding`."""
    if isinstance(leaf, ScalarMetadata):
        return RestoreArgs(type(np.zeros((), leaf.dtype).item()), leaf.dtype)
    if isinstance(leaf, jax.ShapeDtypeStruct | ArrayMetadata):
        if sharding is None:
            return RestoreArgs(np.ndarray, leaf.dtype)
    elif isinstance(leaf, np.ndarray):
        return RestoreArgs(type(leaf), leaf.dtype)
    elif isinstance(leaf, str | StringMetadata):
        return RestoreArgs(str)
    elif isinstance(leaf, int | float) or leaf is PLACEHOLDER:
        return RestoreArgs(type(leaf))
    elif isinstance(leaf, jax.Array):
        leaf = _without_keys(leaf)
    else:
        raise MismatchError(f"a target's leaf cannot be a {type(leaf).__name__}")
    shape = leaf.shape if with_shape and not is_key(leaf.dtype) else None
    return ArrayRestoreArgs(dtype=leaf.dtype, sharding=sharding, global_shape=shape, strict=strict)


def construct_restore_args(
    target: Any,
    sharding_tree: Any = None,
    set_global_shape: bool = True,
    support_layout: bool = False,
    strict: bool = True,
) -> Any:
    """Makes the `restore_args` with which a restore gives a tree like `target`.

    Args:
        target: Arrays, `jax.ShapeDtypeStruct`s, numbers, strings or their metadata.
        sharding_tree: A sharding for each leaf, in place of its own.
        set_global_shape: Ask for the shape that each array has in `target`.
        support_layout: Ask for each array's layout too.
        strict: If False, arrays of other shapes are padded or cropped.

    Returns:
        A tree of the form of `target`, with a `RestoreArgs` for each leaf.

    Raises:
        ValueError: A leaf is of another type, or `sharding_tree` has another form.
    """
    if isinstance(target, StepMetadata):
        target = target.item_metadata
    structure: Any
    leaves, structure = jax.tree.flatten(target)
    if sharding_tree is None:
        shardings = [sharding_of(_without_keys(leaf), support_layout) for leaf in leaves]
    elif isinstance(target, TreeMetadata):
        inner: Any = jax.tree.structure(descriptions.bare(target))
        shardings = inner.flatten_up_to(descriptions.bare(sharding_tree))
    else:
        shardings = structure.flatten_up_to(sharding_tree)
    return structure.unflatten(
        args_for(leaf, sharding, with_shape=set_global_shape, strict=strict)
        for leaf, sharding in zip(leaves, shardings, strict=True)
    )


def to_shape_dtype_struct(
    arr: Any, dtype: Any = None, scalar_dtype: Any = None, support_format: bool = False
) -> Any:
    """Makes an abstract leaf for a target.

    Args:
        arr: An array, a number, or anything with a shape, a dtype and a sharding.
        dtype: The dtype for an array, in place of its own.
        scalar_dtype: The type for a number, in place of its own.
        support_format: Keep an array's layout too.

    Returns:
        A `jax.ShapeDtypeStruct`, or a number for a number.
    """
    if isinstance(arr, int | float | np.number):
        return arr if scalar_dtype is None else scalar_dtype(arr)
    arr = _without_keys(arr)
    sharding = sharding_of(arr, support_format)
    if isinstance(sharding, ShardingMetadata):
        sharding = sharding.to_jax_sharding()
    return jax.ShapeDtypeStruct(arr.shape, dtype or arr.dtype, sharding=sharding)
