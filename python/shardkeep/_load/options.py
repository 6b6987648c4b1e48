"""Checks of the options that `load` and `convert` share."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from shardkeep import _arguments
from shardkeep._errors import MismatchError, UnsupportedError
from shardkeep._load.weight_map import WeightMap
from shardkeep._records import View
from shardkeep._tree import dtypes


def float_dtype(dtype: Any) -> dtypes.DType:
    try:
        found = dtypes.from_name(dtype) if isinstance(dtype, str) else np.dtype(dtype)
        if dtypes.is_float(found):
            return dtypes.from_name(found.name)
    except (TypeError, ValueError, UnsupportedError):
        pass
    raise MismatchError(f"dtype must be a floating-point dtype, not {dtype!r}")


def view_of(*, at: Any = None, select: Any = None, rename: Any = None, mapping: Any = None) -> View:
    if not isinstance(at, str | None):
        raise MismatchError(f'at must be the name of a subtree, such as "params", not {at!r}')
    if not isinstance(mapping, WeightMap | None):
        raise MismatchError(f"mapping must be a WeightMap, not {mapping!r}")
    text = None if mapping is None else mapping.to_json()
    return View(at, _globs(select), _renames(rename), text)


def _globs(select: Any) -> list[str] | None:
    if select is None:
        return None
    globs = (
        list(select) if isinstance(select, Iterable) and not isinstance(select, str) else [select]
    )
    if not all(isinstance(glob, str) for glob in globs):
        raise MismatchError(f"select must be a glob or a list of globs, not {select!r}")
    return globs


def _renames(rename: Any) -> list[tuple[str, str]]:
    def spell(pattern: Any) -> Any:
        if not isinstance(pattern, re.Pattern):
            return pattern
        flags = "".join(letter for letter in "imsx" if pattern.flags & getattr(re, letter.upper()))
        return f"(?{flags}){pattern.pattern}" if flags else pattern.pattern

    if isinstance(rename, Mapping | None):
        pairs = [(spell(pattern), replacement) for pattern, replacement in (rename or {}).items()]
        if all(isinstance(part, str) for pair in pairs for part in pair):
            return pairs
    raise MismatchError(f"rename must map regular expressions to strings, and is {rename!r}")


def fills_absent_chunks(absent_chunks: Any) -> bool:
    return _arguments.choice("absent_chunks", absent_chunks, "error", "fill") == "fill"
