"""The types of `load`'s keywords, and checks of those that it shares with `convert`."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import DTypeLike

from shardkeep import _arguments
from shardkeep._errors import MismatchError, UnsupportedError
from shardkeep._load.weight_map import WeightMap
from shardkeep._records import View
from shardkeep._tree import dtypes


class TreeOptions(TypedDict, total=False):
    """The keywords that mean the same to `load` and to `Checkpointer.load`, for their overloads."""

    at: str | None
    select: str | Sequence[str] | None
    rename: Mapping[str, str] | None
    mapping: WeightMap | None
    dtype: DTypeLike | None
    sharding: object
    mesh: object
    missing: Literal["error", "keep"]
    extra: Literal["error", "ignore"]
    resize: bool | str | Sequence[str]
    init: Callable[[], Any] | None
    casting: Literal["checked", "unsafe"]
    absent_chunks: Literal["error", "fill"]
    broadcast: bool
    storage_options: Mapping[str, Any] | None


class LoadOptions(TreeOptions, total=False):
    """All keywords of `load`."""

    memory_limit: int | None
    timeout: float | None
    processes: Collection[int] | None
    progress: bool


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
    is_many = isinstance(select, Iterable) and not isinstance(select, str)
    globs = list(select) if is_many else [select]
    if not all(isinstance(glob, str) for glob in globs):
        raise MismatchError(f"select must be a glob or a list of globs, not {select!r}")
    return globs


def _renames(rename: Any) -> list[tuple[str, str]]:
    def as_text(pattern: Any) -> Any:
        if not isinstance(pattern, re.Pattern):
            return pattern
        flags = "".join(letter for letter in "imsx" if pattern.flags & getattr(re, letter.upper()))
        return f"(?{flags}){pattern.pattern}" if flags else pattern.pattern

    if isinstance(rename, Mapping | None):
        pairs = [(as_text(pattern), replacement) for pattern, replacement in (rename or {}).items()]
        if all(isinstance(part, str) for pair in pairs for part in pair):
            return pairs
    raise MismatchError(f"rename must map regular expressions to strings, and is {rename!r}")


def fills_absent_chunks(absent_chunks: Any) -> bool:
    return _arguments.choice("absent_chunks", absent_chunks, "error", "fill") == "fill"
