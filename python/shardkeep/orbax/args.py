"""The arguments of each handler, and the means to add classes of your own."""

from shardkeep.orbax._handlers.arguments import (
    ArrayRestore as ArrayRestore,
    ArraySave as ArraySave,
    JsonRestore as JsonRestore,
    JsonSave as JsonSave,
    PyTreeRestore as PyTreeRestore,
    PyTreeSave as PyTreeSave,
    StandardRestore as StandardRestore,
    StandardSave as StandardSave,
)
from shardkeep.orbax._handlers.composite import Composite as Composite
from shardkeep.orbax._registry import (
    CheckpointArgs as CheckpointArgs,
    get_registered_args_cls as get_registered_args_cls,
    get_registered_handler_cls as get_registered_handler_cls,
    has_registered_args as has_registered_args,
    register_with_handler as register_with_handler,
)
