"""Orbax's v1 API: functions that save and load, with their options in a `Context`."""

from shardkeep.orbax._trees.leaf_args import PLACEHOLDER
from shardkeep.orbax._uncovered import uncovered
from shardkeep.orbax.v1 import arrays, errors, handlers, multihost, options, path, training
from shardkeep.orbax.v1._context import Context
from shardkeep.orbax.v1._handler_registry import CheckpointableHandler, StatefulCheckpointable
from shardkeep.orbax.v1._layout import is_orbax_checkpoint
from shardkeep.orbax.v1._loading import (
    load,
    load_async,
    load_checkpointables,
    load_checkpointables_async,
)
from shardkeep.orbax.v1._metadata import CheckpointMetadata, checkpointables_metadata, metadata
from shardkeep.orbax.v1._responses import AsyncResponse
from shardkeep.orbax.v1._saving import (
    save,
    save_async,
    save_checkpointables,
    save_checkpointables_async,
)

# The names that these calls had before.
load_pytree = load
load_pytree_async = load_async
pytree_metadata = metadata
save_pytree = save
save_pytree_async = save_async

__all__ = [
    "PLACEHOLDER",
    "AsyncResponse",
    "CheckpointMetadata",
    "CheckpointableHandler",
    "Context",
    "StatefulCheckpointable",
    "arrays",
    "checkpointables_metadata",
    "errors",
    "handlers",
    "is_orbax_checkpoint",
    "load",
    "load_async",
    "load_checkpointables",
    "load_checkpointables_async",
    "load_pytree",
    "load_pytree_async",
    "metadata",
    "multihost",
    "options",
    "path",
    "pytree_metadata",
    "save",
    "save_async",
    "save_checkpointables",
    "save_checkpointables_async",
    "save_pytree",
    "save_pytree_async",
    "training",
]

__getattr__ = uncovered(__name__)
