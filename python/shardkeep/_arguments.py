"""Checks of the arguments that several public functions share."""

import math
import numbers
import operator
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from shardkeep import _engine
from shardkeep._errors import MismatchError, UnsupportedError

Path: TypeAlias = str | os.PathLike[str]


def location(path: Path, storage_options: Mapping[str, Any] | None = None) -> str:
    """The absolute path, fixed now so that a later `chdir` cannot move it."""
    resolved = _engine.resolve(os.path.expanduser(os.fsdecode(path)))
    if storage_options:
        raise UnsupportedError("storage_options are for object stores, and this path is local")
    return resolved


def choice(name: str, value: str, *allowed: str) -> str:
    if value not in allowed:
        raise MismatchError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    return value


def positive(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not value > 0:
        raise MismatchError(f"{name} must be a positive number, not {value!r}")
    return value


def whole(name: str, value: int, least: int) -> int:
    """`value` as an `int`. NumPy's and JAX's integer scalars will do."""
    try:
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    except TypeError:
        pass
    raise MismatchError(f"{name} must be a whole number from {least} up, not {value!r}")


def byte_limit(value: int | None) -> int | None:
    return None if value is None else math.ceil(min(positive("memory_limit", value), 1 << 60))


def seconds(timeout: float | None) -> float:
    return math.inf if timeout is None else positive("timeout", timeout)
