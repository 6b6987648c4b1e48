"""NumPy's dtypes and the engine's names for them."""

import functools
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from shardkeep import _engine
from shardkeep._errors import UnsupportedError

DType: TypeAlias = np.dtype[Any]

_IS_FLOAT = dict(_engine.dtype_names())


@functools.lru_cache(maxsize=256)
def name_of(dtype: DType) -> str:
    """`dtype.name`, which NumPy computes anew each time."""
    return dtype.name


@functools.cache
def from_name(name: str) -> DType:
    try:
        return np.dtype(getattr(ml_dtypes, name, name))
    except TypeError:
        raise UnsupportedError(f"the dtype {name} needs a newer ml_dtypes") from None


def is_storable(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and name_of(dtype) in _IS_FLOAT


def is_float(dtype: DType) -> bool:
    return _IS_FLOAT.get(name_of(dtype), False)
