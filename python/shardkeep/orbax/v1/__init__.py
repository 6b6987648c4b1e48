"""Orbax's v1 API: functions that save and load, with their options in a `Context`."""

from shardkeep.orbax._trees.leaf_args import PLACEHOLDER as PLACEHOLDER
from shardkeep.orbax.v1 import (
    arrays as arrays,
    errors as errors,
    handlers as handlers,
    multihost as multihost,
    options as options,
    path as path,
    training as training,
)
from shardkeep.orbax.v1._context import Context as Context
from shardkeep.orbax.v1._handler_registry import (
    CheckpointableHandler as CheckpointableHandler,
    StatefulCheckpointable as StatefulCheckpointable,
)
from shardkeep.orbax.v1._layout import is_orbax_checkpoint as is_orbax_checkpoint
from shardkeep.orbax.v1._loading import (
    load as load,
    load_async as load_async,
    load_checkpointables as load_checkpointables,
    load_checkpointables_async as load_checkpointables_async,
)
from shardkeep.orbax.v1._metadata import (
    CheckpointMetadata as CheckpointMetadata,
    checkpointables_metadata as checkpointables_metadata,
    metadata as metadata,
)
from shardkeep.orbax.v1._responses import AsyncResponse as AsyncResponse
from shardkeep.orbax.v1._saving import (
    save as save,
    save_async as save_async,
    save_checkpointables as save_checkpointables,
    save_checkpointables_async as save_checkpointables_async,
)

# The names that these calls had before.
load_pytree = load
load_pytree_async = load_async
pytree_metadata = metadata
save_pytree = save
save_pytree_async = save_async
