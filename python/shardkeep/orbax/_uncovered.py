"""Errors for the names and options of Orbax that this package lacks, which say what to use."""

import dis
import inspect
import re
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any, NoReturn

from shardkeep._errors import UnsupportedError

PACKAGE = "shardkeep.orbax"

# The first pattern that is found in a dotted name gives the advice.
_ADVICE = {
    r"^_src\b|\._src\b": "Orbax's private modules have no counterpart. Use the public name.",
    r"emergency|multi_tier": "Use `shardkeep.Checkpointer`, which can keep steps on hosts' disks.",
    r"model_surgery|RestoreTransform": (
        "Use `shardkeep.load` with `select`, `rename`, `mapping` or `missing`."
    ),
    r"SingleReplica": "Use `shardkeep.load(..., broadcast=True)`.",
    r"type_handlers|[Ll]eaf_?[Hh]andler|TypeHandler": (
        "Turn such leaves into arrays before saving, or give the item a handler of its own."
    ),
    r"^serialization\b": "Use `shardkeep.serialization`, or `shardkeep.open`.",
    r"^logging\b": "Use Python's logger `shardkeep`.",
    r"RandomKey": "Save the key as a leaf of a tree.",
    r"Proto": "Save the message's text as JSON, or write a handler for it.",
    r"msgpack|aggregate": "`shardkeep.load` reads msgpack checkpoints.",
    r"\bv1\.partial\b": "Save the whole tree. `shardkeep.save(base=...)` writes only what changed.",
    r"\bv1\.delete|Deletion": "Use `training.Checkpointer.delete`, or the command `shardkeep rm`.",
    r"multihost\.": "See `shardkeep.multihost`.",
    r"": "Use Shardkeep's own API for it, or Orbax itself, which opens the same files.",
}


class UnsupportedOptionError(UnsupportedError, NotImplementedError):
    """An option would change a result, and is not honoured."""


def refuse(what: str, advice: str) -> NoReturn:
    raise UnsupportedOptionError(f"{what} is not covered by {PACKAGE}. {advice}")


def not_covered(name: str) -> str:
    """The message for `name`, which is dotted and relative to the package."""
    advice = next(text for pattern, text in _ADVICE.items() if re.search(pattern, name))
    return (
        f"`orbax.checkpoint.{name}` is not covered by {PACKAGE}. {advice} "
        'The page "Switching from Orbax" lists what is covered.'
    )


def uncovered(module: str) -> Callable[[str], Any]:
    """Returns the `__getattr__` for the public module of that name.

    It also gives the module an `__all__`, so that the module lists each name only once. Type
    checkers know the public names by their form, `from ... import name as name`.
    """

    def __getattr__(name: str) -> Any:
        if name == "__all__":
            return _public_names(sys.modules[module])
        if name.startswith("__"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        message = not_covered(f"{module}.{name}".removeprefix(f"{PACKAGE}."))
        frame = inspect.currentframe()
        # In `from module import name`, Python would put its own words in place of an
        # AttributeError's. No exception can be both, and `hasattr` needs an AttributeError.
        if frame and _is_importing(frame.f_back):
            raise ImportError(message, name=module)
        raise AttributeError(message)

    return __getattr__


def _public_names(module: ModuleType) -> list[str]:
    """All of its names but the private ones, and the libraries that it imports."""

    def is_library(thing: object) -> bool:
        return isinstance(thing, ModuleType) and not thing.__name__.startswith(PACKAGE)

    return sorted(
        name for name, thing in vars(module).items() if name[0] != "_" and not is_library(thing)
    )


def _is_importing(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_code.co_code[frame.f_lasti] == dis.opmap["IMPORT_FROM"]
