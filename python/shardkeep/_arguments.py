"""Checks of the arguments that several public functions share."""

import dataclasses
import math
import numbers
import operator
import os
from collections.abc import Mapping
from typing import Any, Self, TypeAlias

from shardkeep import _engine
from shardkeep._errors import MismatchError

Path: TypeAlias = str | os.PathLike[str]


class Location(str):
    """An absolute path or URL, with storage options that the engine reads and nothing shows."""

    options: list[tuple[str, str]]

    def __new__(cls, path: str, options: list[tuple[str, str]] | None = None) -> "Location":
        self = super().__new__(cls, path)
        self.options = options or []
        return self

    @property
    def is_local(self) -> bool:
        return os.path.isabs(self)

    def child(self, name: str) -> "Location":
        return Location(f"{self.rstrip('/')}/{name}", self.options)


def location(path: Path, storage_options: Mapping[str, Any] | None = None) -> Location:
    """The absolute path, fixed now so that a later `chdir` cannot move it."""
    if isinstance(path, Location):
        return path
    if not isinstance(storage_options, Mapping | None):
        raise MismatchError("storage_options must be a dict")
    options = [
        (str(name), str(value).lower() if isinstance(value, bool) else str(value))
        for name, value in (storage_options or {}).items()
        if value is not None
    ]
    given = Location(os.path.expanduser(os.fsdecode(path)), options)
    return Location(_engine.resolve(given), options)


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


@dataclasses.dataclass(frozen=True)
class Keywords:
    """The base of a dataclass whose fields are keywords of public functions."""

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """Picks the fields out of the arguments of such a function, as `locals()` gives them."""
        names = (field.name for field in dataclasses.fields(cls))
        return cls(**{name: arguments[name] for name in names if name in arguments})
