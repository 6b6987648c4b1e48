"""Enums, paths and dtypes: leaves that are stored as a plain value, and get their type from `like`.

The stored value never names a class, so a checkpoint cannot make a load import or run anything.
"""

import enum
import os
import sys
from typing import Any

import numpy as np

from shardkeep._errors import UnsupportedError
from shardkeep._tree import dtypes

_PLAIN = int | float | complex | str | bytes


def is_named(leaf: object) -> bool:
    return isinstance(leaf, enum.Enum | os.PathLike) or _as_dtype(leaf) is not None


def to_plain(leaf: Any) -> Any:
    """The value that stands for `leaf`. Any other leaf is returned as it is."""
    if isinstance(leaf, enum.Enum):
        if isinstance(leaf, _PLAIN):
            return leaf
        return leaf.value if _has_plain_values(type(leaf)) else leaf.name
    if isinstance(leaf, os.PathLike):
        return os.fspath(leaf)
    dtype = _as_dtype(leaf)
    # A structured dtype has no name that gives it back, so it is refused as other objects are.
    return leaf if dtype is None or dtype.names is not None or dtype.shape else _dtype_name(dtype)


def from_plain(like: Any, value: Any) -> Any:
    """What `value` stands for, in the type of `like`. Raises `ValueError` if there is none."""
    kind = type(like)
    if isinstance(like, enum.Enum):
        if isinstance(like, _PLAIN) or _has_plain_values(kind):
            return kind(value)
        if value not in kind.__members__:
            raise ValueError(f"{value!r} is not a member of {kind.__name__}")
        return kind[value]
    if not isinstance(value, str | bytes):
        raise ValueError(f"stored {value!r}, wanted a path or a dtype")
    if isinstance(like, os.PathLike):
        return kind(os.fsdecode(value))
    try:
        dtype = dtypes.from_name(os.fsdecode(value))
    except (UnsupportedError, SyntaxError):
        raise ValueError(f"{value!r} is not a dtype") from None
    if isinstance(like, np.dtype):
        return dtype
    if issubclass(like, np.generic):
        return dtype.type
    return getattr(sys.modules["jax.numpy"], dtype.name, dtype)


def _has_plain_values(kind: type[enum.Enum]) -> bool:
    """If any member has another value, such as a function or a tuple, all are stored by name."""
    return all(isinstance(member.value, _PLAIN) for member in kind.__members__.values())


def _as_dtype(leaf: object) -> dtypes.DType | None:
    """For a `np.dtype`, and for a class such as `np.float32` or `jnp.bfloat16`."""
    if isinstance(leaf, np.dtype):
        return leaf
    if not isinstance(leaf, type):
        return None
    if issubclass(leaf, np.generic):
        return np.dtype(leaf) if leaf in np.sctypeDict.values() else None
    jnp = sys.modules.get("jax.numpy")
    return np.dtype(leaf) if jnp is not None and type(leaf) is type(jnp.float32) else None


def _dtype_name(dtype: dtypes.DType) -> str:
    return dtype.name if dtype.isnative and dtype.kind not in "SU" else dtype.str
