"""Arguments that a library has made with Orbax's own classes, in a program without `install()`."""

import dataclasses
import functools
import sys
from typing import Any, TypeVar

T = TypeVar("T")


def is_orbaxs(cls: type) -> bool:
    return cls.__module__.startswith("orbax.checkpoint.")


@functools.lru_cache(maxsize=256)
def _bases(cls: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in cls.__mro__ if is_orbaxs(base))


def is_like(cls: type, ours: type) -> bool:
    """Whether `cls` is Orbax's class of the same name as `ours`, or derives from that."""
    return ours.__name__ in _bases(cls)


def converted(value: Any, *classes: type[T]) -> T | Any:
    """`value` as the first of these dataclasses that it is like, or else as it is."""
    for cls in classes:
        if is_like(type(value), cls):
            names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
            return cls(**{name: getattr(value, name) for name in names if hasattr(value, name)})
    return value


def registration(cls: type) -> tuple[type, type, type] | None:
    """The classes of a handler and its arguments, if `cls` is one of them in Orbax's registry."""
    args = sys.modules.get("orbax.checkpoint.args")
    if args is None or not is_orbaxs(args.CheckpointArgs) or is_orbaxs(cls):
        return None
    try:
        is_args = issubclass(cls, args.CheckpointArgs)
        handler = args.get_registered_handler_cls(cls) if is_args else cls
        for_save, for_restore = args.get_registered_args_cls(handler)
    except ValueError:
        return None
    return None if is_orbaxs(handler) else (handler, for_save, for_restore)
