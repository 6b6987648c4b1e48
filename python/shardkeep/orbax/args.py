"""The arguments of each handler, and the means to add classes of your own."""

from shardkeep.orbax._handlers.arguments import (
    ArrayRestore,
    ArraySave,
    JsonRestore,
    JsonSave,
    PyTreeRestore,
    PyTreeSave,
    StandardRestore,
    StandardSave,
)
from shardkeep.orbax._handlers.composite import Composite
from shardkeep.orbax._registry import (
    CheckpointArgs,
    get_registered_args_cls,
    get_registered_handler_cls,
    has_registered_args,
    register_with_handler,
)
from shardkeep.orbax._uncovered import uncovered

__all__ = [
    "ArrayRestore",
    "ArraySave",
    "CheckpointArgs",
    "Composite",
    "JsonRestore",
    "JsonSave",
    "PyTreeRestore",
    "PyTreeSave",
    "StandardRestore",
    "StandardSave",
    "get_registered_args_cls",
    "get_registered_handler_cls",
    "has_registered_args",
    "register_with_handler",
]

__getattr__ = uncovered(__name__)
