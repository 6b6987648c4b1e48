"""Sorts a tree's leaves into what the engine stores, and refuses those that it cannot."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkeep import _dtypes, _jax_private, _trees
from shardkeep._boxes import Box
from shardkeep._errors import UnsupportedError, abridge
from shardkeep._placement import Placement, place
from shardkeep._trees import Branch, Entry, Flattened, KeyPath

# Longer strings and byte strings are stored as arrays, to keep the root small.
_LONGEST_INLINE = 4096


class Refusal(Exception):
    """Why one leaf cannot be stored."""


@dataclasses.dataclass(slots=True)
class DeviceArray:
    number: int
    array: Any
    placement: Placement
    boxes: dict[int, Box]
    # Whether other processes may write some of the shards that this one has.
    is_shared: bool


def as_data(leaf: Any) -> tuple[Any, str] | None:
    """The array that stores `leaf` and its role, or None for a leaf that is not stored as one."""
    if _trees.is_jax_array(leaf):
        return _jax_data(leaf)
    if isinstance(leaf, str):
        if len(leaf) <= _LONGEST_INLINE and _trees.is_storable_key(leaf):
            return None
        return np.frombuffer(leaf.encode("utf-8", "surrogatepass"), np.uint8), "text"
    if isinstance(leaf, bytes):
        return (np.frombuffer(leaf, np.uint8), "bytes") if len(leaf) > _LONGEST_INLINE else None
    if isinstance(leaf, np.ndarray | np.generic):
        if not _dtypes.is_storable(leaf.dtype):
            raise Refusal(f"the dtype {leaf.dtype} cannot be stored")
        if hasattr(leaf, "mask"):
            raise Refusal("a masked array would lose its mask")
        return np.asarray(leaf), "array" if isinstance(leaf, np.ndarray) else "scalar"
    if leaf is None or isinstance(leaf, int | float | complex) or callable(leaf):
        return None
    raise Refusal(f"a {type(leaf).__name__} is not an array, a number, a string or a pytree")


def from_data(data: NDArray[Any], role: str) -> Any:
    """The host leaf that `as_data` turned into `data`."""
    if role == "text":
        return str(data.data, "utf-8", "surrogatepass")
    if role == "bytes":
        return data.tobytes()
    return data[()] if role == "scalar" else data


def _jax_data(array: Any) -> tuple[Any, str]:
    jax = sys.modules["jax"]
    if isinstance(array, jax.core.Tracer):
        raise Refusal("it is a tracer: save outside jit")
    if array.is_deleted():
        raise Refusal("it has been deleted or donated")
    if getattr(getattr(array.sharding, "spec", None), "unreduced", None):
        raise Refusal("it holds partial sums: reduce it first")
    if _dtypes.is_storable(array.dtype):
        return array, "weak" if array.weak_type else "array"
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(array), f"key:{_jax_private.key_implementation(array.dtype)[1]}"
    raise Refusal(f"the dtype {array.dtype} cannot be stored")


class Contents:
    """One process's tree, in the engine's terms."""

    def __init__(self, tree: Any, rank: int, processes: int) -> None:
        self.specs: list[tuple[tuple[int, ...], str, str, int, bool]] = []
        self.layouts: list[Any] = []
        self.host_arrays: list[tuple[int, NDArray[Any]]] = []
        self.device_arrays: list[DeviceArray] = []
        self._rank, self._processes = rank, processes
        self._layout_numbers: dict[Any, int] = {}
        self._refused: list[str] = []
        flat = Flattened(tree)
        self._private = per_process_paths(flat)
        self.entries = flat.entries(self._store)
        if self._refused:
            raise UnsupportedError("\n  ".join(["cannot save the tree:", *abridge(self._refused)]))

    def _store(self, path: KeyPath, leaf: Any) -> tuple[str, Any]:
        try:
            if data := as_data(leaf):
                self._add(*data, is_under(path, self._private))
                return "array", len(self.specs) - 1
        except Refusal as refusal:
            self._refused.append(f"{_trees.name(path)}: {refusal}")
        return ("placeholder", None) if callable(leaf) else ("value", leaf)

    def _add(self, array: Any, role: str, private: bool) -> None:
        number, owners = len(self.specs), (self._rank,) if private else range(self._processes)
        if isinstance(array, np.ndarray):
            self.host_arrays.append((number, array))
            layout, is_local = self._layout(None, None, owners), True
        else:
            sharding, is_local = array.sharding, array.is_fully_addressable
            if private and not is_local:
                raise Refusal("it spans processes, so it cannot be PerProcess")
            placement, boxes = place(sharding, array.shape)
            layout = self._layout(sharding, placement, owners if is_local else None)

            self.device_arrays.append(DeviceArray(number, array, placement, boxes, not is_local))
        dtype = _dtypes.name_of(array.dtype)
        self.specs.append((array.shape, dtype, role, layout, is_local and not private))

    def _layout(self, sharding: Any, placement: Placement | None, owners: Any) -> int:
        """The number of a layout. `owners` hold every shard, unless that is None."""
        number = self._layout_numbers.setdefault((placement, owners), len(self.layouts))
        if number == len(self.layouts):
            groups = placement.holders if placement else ((),)
            groups = groups if owners is None else (tuple(owners),) * len(groups)
            # Every shard needs the same number of holders, so short lists repeat theirs.
            most = max(map(len, groups))
            holders = tuple(group[i * len(group) // most] for group in groups for i in range(most))
            self.layouts.append((placement.grid if placement else (), holders, _spell(sharding)))
        return number


def _spell(sharding: Any) -> Any:
    if not hasattr(sharding, "spec"):
        return None
    axes = (() if p is None else p if isinstance(p, tuple) else (p,) for p in sharding.spec)
    mesh = tuple((str(axis), size) for axis, size in sharding.mesh.shape.items())
    return mesh, tuple(tuple(map(str, names)) for names in axes)


def per_process_paths(flat: Flattened) -> list[KeyPath]:
    found: list[KeyPath] = []
    for path, node in flat.nodes:
        if type(node) is Branch and node.kind == "per_process":
            if is_under(path, found):
                raise UnsupportedError(f"{_trees.name(path)} is a PerProcess inside a PerProcess")
            found.append(path)
    return found


def is_under(path: KeyPath, parents: list[KeyPath]) -> bool:
    return bool(parents) and any(path[: len(parent)] == parent for parent in parents)


def plain_value(path: KeyPath, leaf: Any) -> Any:
    """A leaf of `metadata` or `metrics` as a Python value."""
    if isinstance(leaf, np.ndarray | np.generic) or _trees.is_jax_array(leaf):
        if leaf.ndim == 0 and (_dtypes.is_storable(leaf.dtype) or isinstance(leaf, str | bytes)):
            leaf = leaf.item()
        else:
            raise UnsupportedError(f"{_trees.name(path)} is not a scalar: put arrays in the tree")
    if isinstance(leaf, tuple) or not _trees.is_storable_key(leaf):
        raise UnsupportedError(
            f"{_trees.name(path)} is a {type(leaf).__name__} that cannot be stored:"
            " use numbers, strings, bytes and None"
        )
    return leaf


def metadata_entries(metadata: Mapping[Any, Any] | None) -> list[Entry]:
    if isinstance(metadata, Mapping | None):
        metadata = dict(metadata or {})
    return Flattened(metadata).entries(
        lambda path, x: ("value", plain_value(("metadata", *path), x))
    )


def metric_values(metrics: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(metrics, Mapping | None) or not all(
        isinstance(k, str) for k in metrics or {}
    ):
        raise UnsupportedError("metrics must be a mapping from names to scalars")
    return {key: plain_value(("metrics", key), value) for key, value in (metrics or {}).items()}
