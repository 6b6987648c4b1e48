"""The handlers, each of which saves and restores one kind of item."""

from shardkeep.orbax._handlers.builtin import (
    ArrayCheckpointHandler as ArrayCheckpointHandler,
    JsonCheckpointHandler as JsonCheckpointHandler,
    PyTreeCheckpointHandler as PyTreeCheckpointHandler,
    StandardCheckpointHandler as StandardCheckpointHandler,
)
from shardkeep.orbax._handlers.composite import (
    CompositeCheckpointHandler as CompositeCheckpointHandler,
)
from shardkeep.orbax._registry import (
    AsyncCheckpointHandler as AsyncCheckpointHandler,
    CheckpointHandler as CheckpointHandler,
    CheckpointHandlerRegistry as CheckpointHandlerRegistry,
    DefaultCheckpointHandlerRegistry as DefaultCheckpointHandlerRegistry,
    create_default_handler_registry as create_default_handler_registry,
)
