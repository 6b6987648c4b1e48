"""Handlers of checkpointables, and their registries."""

from shardkeep.orbax._uncovered import uncovered
from shardkeep.orbax.v1._handler_registry import (
    CheckpointableHandler,
    CheckpointableHandlerRegistry,
    StatefulCheckpointable,
    global_registry,
    local_registry,
    register_handler,
)
from shardkeep.orbax.v1._handlers import JsonHandler, PyTreeHandler

__all__ = [
    "CheckpointableHandler",
    "CheckpointableHandlerRegistry",
    "JsonHandler",
    "PyTreeHandler",
    "StatefulCheckpointable",
    "global_registry",
    "local_registry",
    "register_handler",
]

__getattr__ = uncovered(__name__)
