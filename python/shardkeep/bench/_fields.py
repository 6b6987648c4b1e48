"""Has pydantic build dataclasses from YAML's plain values, and words its errors for a suite."""

import dataclasses
import difflib
import functools
from collections.abc import Collection
from typing import Any, TypeVar

import pydantic
from pydantic_core import ErrorDetails, SchemaValidator, core_schema

from shardkeep._errors import MismatchError

T = TypeVar("T")

# What a value should have been, by the first word of the type of pydantic's error.
_EXPECTED = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "string": "text",
    "list": "a list",
    "tuple": "a list",
    "sequence": "a list",
    "dict": "keys with values",
}


def unknown(what: str, name: object, known: Collection[str]) -> str:
    """The complaint about a misspelt name."""
    if close := difflib.get_close_matches(str(name), known, 1):
        return f"unknown {what} {name!r}. Did you mean {close[0]!r}?"
    return f"unknown {what} {name!r}. The choices are: {', '.join(known) or 'none'}."


def build(kind: type[T], given: Any, where: str) -> T:
    """An instance of the dataclass `kind`. `where` is the path of keys that leads to `given`."""
    config = pydantic.ConfigDict(arbitrary_types_allowed=True)
    # pydantic takes a config for a dataclass only if that is within another type.
    adapter = pydantic.TypeAdapter(list[kind], config=config)  # type: ignore[valid-type]
    try:
        if not adapter.pydantic_complete:
            # A field's type is imported only for type checkers, so only the keys can be checked.
            return kind(**_check_keys(kind, given))
        built: T = SchemaValidator(_for_yaml(adapter.core_schema)).validate_python([given])[0]
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = _path(where, given, first["loc"][1:])
        complaint = _complaint(first)
    except ValueError as error:
        complaint = str(error)
    else:
        return built
    raise MismatchError(f"{where}: {complaint}" if where else complaint)


def _for_yaml(schema: Any) -> Any:
    """A copy of pydantic's schema that takes no `yes` for 1, and suggests what a typo meant."""
    if isinstance(schema, list):
        return [_for_yaml(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {key: part if key == "default" else _for_yaml(part) for key, part in schema.items()}
    match schema.get("type"):
        case "bool" | "int" | "str":
            return schema | {"strict": True}
        case "is-instance":
            # YAML cannot spell an object of another class, so the dataclass gets the plain value.
            return core_schema.any_schema()
        case "float":
            # It cannot be strict, because 1e-3 is text to YAML 1.1.
            check: Any = _check_not_bool
        case "literal":
            check = functools.partial(_check_choice, schema["expected"])
        case "dataclass":
            check = functools.partial(_check_keys, schema["cls"])
        case _:
            return schema
    return core_schema.no_info_before_validator_function(check, schema, ref=schema.pop("ref", None))


def _check_not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {value!r}")
    return value


def _check_choice(choices: list[Any], value: Any) -> Any:
    if value not in choices:
        raise ValueError(unknown("value", value, list(map(str, choices))))
    return value


def _check_keys(kind: Any, given: Any) -> Any:
    if not isinstance(given, dict):
        raise ValueError(f"expected keys with values, not {given!r}")
    fields = {field.name: field for field in dataclasses.fields(kind) if field.init}
    for key in given:
        if key not in fields:
            raise ValueError(unknown("key", key, fields))
    for name, field in fields.items():
        if name not in given and field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"the key {name!r} is missing")
    return given


def _path(where: str, value: Any, location: tuple[int | str, ...]) -> str:
    """Follows an error's location, without the members of unions that pydantic puts in it."""
    for part in location:
        if isinstance(value, dict) and part in value:
            where = f"{where}.{part}".lstrip(".")
            value = value[part]
        elif isinstance(value, list) and isinstance(part, int) and part < len(value):
            where = f"{where}[{part}]"
            value = value[part]
    return where


def _complaint(error: ErrorDetails) -> str:
    value = error["input"]
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if (expected := _EXPECTED.get(error["type"].partition("_")[0])) is None:
        return f"{error['msg']}, not {value!r}"
    advice = ". Put it in quotes." if expected == "text" and isinstance(value, int | float) else ""
    return f"expected {expected}, not {value!r}{advice}"
