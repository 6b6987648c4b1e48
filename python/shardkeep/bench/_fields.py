"""Builds dataclasses from YAML's plain values, with errors that say which key is wrong."""

import collections.abc
import contextlib
import dataclasses
import difflib
import enum
import pathlib
import types
import typing
from collections.abc import Collection
from typing import Any, Literal, TypeVar

from shardkeep._errors import MismatchError

T = TypeVar("T")

_NOUNS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    type(None): "null",
}


def unknown(what: str, name: object, known: Collection[str]) -> str:
    """The complaint about a misspelt name."""
    if close := difflib.get_close_matches(str(name), known, 1):
        return f"unknown {what} {name!r}. Did you mean {close[0]!r}?"
    return f"unknown {what} {name!r}. The choices are: {', '.join(known) or 'none'}."


def build(kind: type[T], given: Any, where: str) -> T:
    """An instance of the dataclass `kind`. `where` is the path of keys that leads to `given`."""
    prefix = f"{where}: " if where else ""
    if not isinstance(given, dict):
        raise MismatchError(f"{prefix}expected keys with values, not {given!r}")
    fields = {f.name: f for f in dataclasses.fields(typing.cast(Any, kind)) if f.init}
    for key in given:
        if key not in fields:
            raise MismatchError(prefix + unknown("key", key, fields))
    for name, field in fields.items():
        if name not in given and field.default is field.default_factory is dataclasses.MISSING:
            raise MismatchError(f"{prefix}the key {name!r} is missing")
    try:
        hints = typing.get_type_hints(kind)
    except NameError:
        # A name that is imported only for type checkers.
        hints = {}
    values = {
        key: _convert(value, hints.get(key, Any), f"{where}.{key}".lstrip("."))
        for key, value in given.items()
    }
    try:
        return kind(**values)
    except ValueError as error:
        raise MismatchError(f"{prefix}{error}") from None


def _convert(value: Any, hint: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return _convert_to_any(value, arguments, where)
    if origin is Literal:
        if value not in arguments:
            raise MismatchError(f"{where}: {unknown('value', value, list(map(str, arguments)))}")
    elif origin in (list, tuple, collections.abc.Sequence):
        if not isinstance(value, list):
            raise MismatchError(f"{where}: expected a list, not {value!r}")
        is_uniform = len(arguments) == 1 or arguments[1:] == (...,)
        items = [
            _convert(item, arguments[0] if is_uniform else Any, f"{where}[{index}]")
            for index, item in enumerate(value)
        ]
        return tuple(items) if origin is tuple else items
    elif origin in (dict, collections.abc.Mapping):
        if not isinstance(value, dict):
            raise MismatchError(f"{where}: expected keys with values, not {value!r}")
        of_key, of_item = arguments or (Any, Any)
        return {
            _convert(key, of_key, where): _convert(item, of_item, f"{where}.{key}")
            for key, item in value.items()
        }
    elif origin in _NOUNS:
        return _scalar(value, origin, where)
    elif isinstance(origin, type) and dataclasses.is_dataclass(origin):
        return build(origin, value, where)
    elif isinstance(origin, type) and issubclass(origin, enum.Enum | pathlib.PurePath):
        try:
            return origin(value)
        except (TypeError, ValueError) as error:
            raise MismatchError(f"{where}: {error}") from None
    return value


def _convert_to_any(value: Any, hints: tuple[Any, ...], where: str) -> Any:
    if type(value) in hints:
        return value
    errors = []
    for hint in hints:
        try:
            return _convert(value, hint, where)
        except MismatchError as error:
            errors.append(error)
    raise errors[0]


def _scalar(value: Any, kind: type, where: str) -> Any:
    if type(value) is kind:
        return value
    if kind is float and type(value) in (int, str):
        # To YAML 1.1, 1e-3 is text.
        with contextlib.suppress(ValueError):
            return float(value)
    advice = ". Put it in quotes." if kind is str and isinstance(value, int | float) else ""
    raise MismatchError(f"{where}: expected {_NOUNS[kind]}, not {value!r}{advice}")
