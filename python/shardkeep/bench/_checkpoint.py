"""The tree that a suite saves: made up from a spec, or read from a real checkpoint."""

import dataclasses
import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

import shardkeep as sk
from shardkeep import _arguments, _engine, sharding
from shardkeep._errors import MismatchError
from shardkeep.bench import _fields

# A `PartitionSpec` as YAML spells it.
Axes: TypeAlias = list[str | list[str] | None]


def partition_spec(axes: Axes) -> jax.sharding.PartitionSpec:
    return jax.sharding.PartitionSpec(
        *(tuple(axis) if isinstance(axis, list) else axis for axis in axes)
    )


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    shape: tuple[int, ...]
    dtype: str = "float32"
    sharding: Axes = dataclasses.field(default_factory=list)
    count: int | None = None
    values: Literal["normal", "squared", "zeros"] = "normal"
    scale: float = 0.02

    def __post_init__(self) -> None:
        for size in self.shape:
            _arguments.whole("each size in shape", size, 0)
        if self.count is not None:
            _arguments.whole("count", self.count, 1)
        _arguments.positive("scale", self.scale)
        if self.dtype not in (dtypes := dict(_engine.dtype_names())):
            raise MismatchError(_fields.unknown("dtype", self.dtype, dtypes))

    def make(self, name: str, mesh: Mesh, seed: int = 0) -> jax.Array:
        """Each process draws just its own shards, and replicas come out equal."""
        dtype = jnp.dtype(self.dtype)
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise MismatchError(f"{name}: {dtype} needs JAX_ENABLE_X64=1 in the environment")
        try:
            placement = jax.NamedSharding(mesh, partition_spec(self.sharding))
            placement.check_compatible_aval(self.shape)
            shape = placement.shard_shape(self.shape)
        except Exception as error:
            raise MismatchError(
                f"{name}: the sharding {self.sharding} does not fit the shape {list(self.shape)} on"
                f" the mesh {dict(mesh.shape)}. {error}"
            ) from None

        def draw(index: Any) -> np.ndarray:
            key = [seed, zlib.crc32(name.encode()), *(part.start or 0 for part in index)]
            return self._draw(np.random.default_rng(key), math.prod(shape), dtype).reshape(shape)

        return jax.make_array_from_callback(self.shape, placement, draw, dtype)

    def _draw(self, random: np.random.Generator, size: int, dtype: np.dtype[Any]) -> np.ndarray:
        if self.values == "zeros":
            return np.zeros(size, dtype)
        if not jnp.issubdtype(dtype, jnp.inexact):
            return random.integers(0, 2 if dtype.kind == "b" else 1 << 62, size).astype(dtype)
        values: np.ndarray = random.standard_normal(size, np.float32)
        if dtype.kind == "c":
            values = values + 1j * random.standard_normal(size, np.float32)
        values *= self.scale
        return (values * values if self.values == "squared" else values).astype(dtype, copy=False)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    spec: dict[str, ArraySpec] | None = None
    seed: int = 0
    path: str | None = None
    select: str | list[str] | None = None
    sharding: dict[str, Axes] | None = None

    def __post_init__(self) -> None:
        _arguments.whole("seed", self.seed, 0)
        if bool(self.spec) == bool(self.path):
            raise MismatchError("give either a `spec` of arrays or the `path` of a checkpoint")
        if self.spec and (self.select or self.sharding):
            raise MismatchError("`select` and `sharding` go with `path`, and not with `spec`")
        for name in self.spec or ():
            if below := [other for other in self.spec or () if other.startswith(f"{name}/")]:
                raise MismatchError(f"{name!r} is an array, so it cannot also hold {below[0]!r}")

    def make(self, mesh: Mesh) -> Any:
        """A tree whose leaves are all plain `jax.Array`s, which every contender can save."""
        return self._read(self.path, mesh) if self.path else self._invent(self.spec or {}, mesh)

    def _invent(self, spec: dict[str, ArraySpec], mesh: Mesh) -> dict[str, Any]:
        leaves = {
            name if array.count is None else f"{name}/{number}": array
            for name, array in spec.items()
            for number in range(array.count or 1)
        }
        with ThreadPoolExecutor() as pool:
            arrays = list(pool.map(lambda name: leaves[name].make(name, mesh, self.seed), leaves))
        tree: dict[str, Any] = {}
        for name, array in zip(leaves, arrays, strict=True):
            node = tree
            *parents, last = name.split("/")
            for key in parents:
                node = node.setdefault(key, {})
            node[last] = array
        return tree

    def _read(self, path: str, mesh: Mesh) -> Any:
        rule: Any = sharding.FSDPShardingRule(mesh.axis_names, mesh.size, min_fsdp_size=0)
        if self.sharding is not None:
            specs = [(pattern, partition_spec(axes)) for pattern, axes in self.sharding.items()]
            rule = sharding.TreePathShardingRule(*specs, strict=False)

        def plain(leaf: Any) -> jax.Array | None:
            if not isinstance(leaf, jax.Array):
                return None
            is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            return jax.random.key_data(leaf) if is_key else leaf

        tree = jax.tree.map(plain, sk.load(path, select=self.select, sharding=rule, mesh=mesh))
        if not jax.tree.leaves(tree):
            raise MismatchError(f"{path} holds no arrays")
        return tree


def nbytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def fresh_copy(tree: Any) -> Any:
    """JAX remembers an array's host value once a library has asked for it. A copy has none."""
    return jax.block_until_ready(jax.tree.map(lambda leaf: leaf.copy(), tree))


def abstract(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)
