"""The handlers, each of which saves and restores one kind of item."""

from shardkeep.orbax._handlers.builtin import (
    ArrayCheckpointHandler,
    JsonCheckpointHandler,
    PyTreeCheckpointHandler,
    StandardCheckpointHandler,
)
from shardkeep.orbax._handlers.composite import CompositeCheckpointHandler
from shardkeep.orbax._registry import (
    AsyncCheckpointHandler,
    CheckpointHandler,
    CheckpointHandlerRegistry,
    DefaultCheckpointHandlerRegistry,
    create_default_handler_registry,
)
from shardkeep.orbax._uncovered import uncovered

__all__ = [
    "ArrayCheckpointHandler",
    "AsyncCheckpointHandler",
    "CheckpointHandler",
    "CheckpointHandlerRegistry",
    "CompositeCheckpointHandler",
    "DefaultCheckpointHandlerRegistry",
    "JsonCheckpointHandler",
    "PyTreeCheckpointHandler",
    "StandardCheckpointHandler",
    "create_default_handler_registry",
]

__getattr__ = uncovered(__name__)
