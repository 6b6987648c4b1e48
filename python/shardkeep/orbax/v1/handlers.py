"""Handlers of checkpointables, and their registries."""

from shardkeep.orbax.v1._handler_registry import (
    CheckpointableHandler as CheckpointableHandler,
    CheckpointableHandlerRegistry as CheckpointableHandlerRegistry,
    StatefulCheckpointable as StatefulCheckpointable,
    global_registry as global_registry,
    local_registry as local_registry,
    register_handler as register_handler,
)
from shardkeep.orbax.v1._handlers import JsonHandler as JsonHandler, PyTreeHandler as PyTreeHandler
