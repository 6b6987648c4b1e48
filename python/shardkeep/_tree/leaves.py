"""How each kind of leaf is stored, and why some cannot be."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkeep import _jax_private, _jax_versions
from shardkeep._errors import CorruptError, UnsupportedError
from shardkeep._records import Entry, KeyRole, NodeKind, Role
from shardkeep._tree import dtypes, named, pytrees, stateful
from shardkeep._tree.pytrees import Flattened, KeyPath

# Longer strings and byte strings are stored as arrays, to keep the root small.
_LONGEST_INLINE = 4096


class Refusal(Exception):
    """Why one leaf cannot be stored."""


def stored_form(path: KeyPath, node: Any) -> Any:
    """What a save stores in place of `node`: an object's state, or an enum's value, or itself."""
    if pytrees.is_ordinary(node):
        return node
    if (methods := stateful.accessors(node)) is not None:
        node = stateful.state_of(path, node, methods)
    return named.to_plain(node)


def as_data(leaf: Any) -> tuple[Any, Role | KeyRole] | None:
    """The array that stores `leaf` and its role, or None for a leaf that is not stored as one."""
    if pytrees.is_jax_array(leaf):
        return _jax_data(leaf)
    if isinstance(leaf, str):
        if len(leaf) <= _LONGEST_INLINE and pytrees.is_storable_key(leaf):
            return None
        return np.frombuffer(leaf.encode("utf-8", "surrogatepass"), np.uint8), Role.TEXT
    if isinstance(leaf, bytes):
        return (np.frombuffer(leaf, np.uint8), Role.BYTES) if len(leaf) > _LONGEST_INLINE else None
    if isinstance(leaf, np.ndarray | np.generic):
        if not dtypes.is_storable(leaf.dtype):
            raise Refusal(f"the dtype {leaf.dtype} cannot be stored")
        if hasattr(leaf, "mask"):
            raise Refusal("a masked array would lose its mask")
        return np.asarray(leaf), Role.ARRAY if isinstance(leaf, np.ndarray) else Role.SCALAR
    if leaf is None or isinstance(leaf, int | float | complex) or is_placeholder(leaf):
        return None
    raise Refusal(
        f"a {type(leaf).__name__} is not an array, a number, a string or a pytree, and has no"
        " get_state and set_state"
    )


def from_data(data: NDArray[Any], role: Role | KeyRole) -> Any:
    """The host leaf that `as_data` turned into `data`."""
    if role is Role.TEXT:
        try:
            return str(data.data, "utf-8", "surrogatepass")
        except UnicodeDecodeError as error:
            raise CorruptError(f"the checkpoint has a string that is not UTF-8: {error}") from None
    if role is Role.BYTES:
        return data.tobytes()
    return data[()] if role is Role.SCALAR else data


def _jax_data(array: Any) -> tuple[Any, Role | KeyRole]:
    jax = _jax_versions.supported_jax()
    if isinstance(array, jax.core.Tracer):
        raise Refusal("it is a tracer: save outside jit")
    if array.is_deleted():
        raise Refusal("it has been deleted or donated")
    if getattr(getattr(array.sharding, "spec", None), "unreduced", None):
        raise Refusal("it holds partial sums: reduce it first")
    if dtypes.is_storable(array.dtype):
        return array, Role.WEAK if array.weak_type else Role.ARRAY
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(array), KeyRole(_jax_private.key_implementation(array.dtype)[1])
    raise Refusal(f"the dtype {array.dtype} cannot be stored")


def is_placeholder(leaf: Any) -> bool:
    """Whether `leaf` is no data and comes from `like`: code, or Equinox's mark of a tied leaf.

    A callable is only code if `HiddenArrays` finds nothing in it, which the caller must check.
    """
    if callable(leaf):
        return True
    return type(leaf).__name__ == "SharedNode" and type(leaf).__module__.startswith("equinox.")


def plain_value(path: KeyPath, leaf: Any) -> Any:
    """A leaf of `metadata` or `metrics` as a Python value."""
    leaf = named.to_plain(leaf)
    if isinstance(leaf, np.ndarray | np.generic) or pytrees.is_jax_array(leaf):
        if leaf.ndim == 0 and (dtypes.is_storable(leaf.dtype) or isinstance(leaf, str | bytes)):
            # A transfer guard forbids `item` on an accelerator, and allows `device_get`.
            is_jax = pytrees.is_jax_array(leaf)
            leaf = (sys.modules["jax"].device_get(leaf) if is_jax else leaf).item()
        else:
            raise UnsupportedError(f"{pytrees.name(path)} is not a scalar: put arrays in the tree")
    if isinstance(leaf, tuple) or not pytrees.is_storable_key(leaf):
        raise UnsupportedError(
            f"{pytrees.name(path)} is a {type(leaf).__name__} that cannot be stored:"
            " use numbers, strings, bytes and None"
        )
    return leaf


def metadata_entries(metadata: Mapping[Any, Any] | None) -> list[Entry]:
    if isinstance(metadata, Mapping | None):
        metadata = dict(metadata or {})
    return Flattened(metadata).entries(
        lambda path, x: (NodeKind.VALUE, plain_value(("metadata", *path), x))
    )


def metric_values(metrics: Mapping[str, Any] | None) -> dict[str, Any]:
    metrics = {} if metrics is None else metrics
    if not isinstance(metrics, Mapping) or not all(isinstance(key, str) for key in metrics):
        raise UnsupportedError("metrics must be a mapping from names to scalars")
    return {key: plain_value(("metrics", key), value) for key, value in metrics.items()}
