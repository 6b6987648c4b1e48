"""NumPy's dtypes and the engine's names for them."""

import functools
import importlib
import re
from typing import Any, TypeAlias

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
    if name not in np.sctypeDict:
        # Importing it teaches NumPy its names. It can take a second, so it waits until here.
        importlib.import_module("ml_dtypes")
    try:
        return np.dtype(name)
    except TypeError:
        raise UnsupportedError(f"the dtype {name} needs a newer ml_dtypes") from None


def is_storable(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and name_of(dtype) in _IS_FLOAT


def is_float(dtype: DType) -> bool:
    return _IS_FLOAT.get(name_of(dtype), False)


@functools.lru_cache(maxsize=256)
def fills_bytes(dtype: DType) -> bool:
    """Whether an element takes whole bytes in XLA too, which may pack narrower ones."""
    return re.fullmatch(r"u?int[124]|float[46]_.*", name_of(dtype)) is None


def carrier(dtype: DType) -> DType:
    """The dtype in which devices move `dtype` unchanged.

    XLA may widen a narrow float even just to move it, and that loses the payloads of NaNs.
    """
    is_narrow = name_of(dtype).startswith(("float8", "float16", "bfloat16"))
    return np.dtype(f"uint{8 * dtype.itemsize}") if is_narrow else dtype


def as_integers(dtype: DType) -> DType | None:
    """The dtype in which collectives move `dtype` unchanged, or None if there is none.

    A compiler may turn a gather into a sum, which changes negative zeros and denormals. Devices
    pack elements of less than a byte, and have no integers as wide as every complex number.
    """
    if not fills_bytes(dtype) or dtype.kind == "c":
        return None
    return np.dtype(f"uint{8 * dtype.itemsize}") if is_float(dtype) else dtype
