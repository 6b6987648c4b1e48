"""The names that the package itself offers."""

from shardkeep.orbax import (
    _aliases,
    args as args,
    checkpoint_manager as checkpoint_manager,
    checkpoint_managers as checkpoint_managers,
    checkpoint_utils as checkpoint_utils,
    checkpointers as checkpointers,
    experimental as experimental,
    future as future,
    handlers as handlers,
    metadata as metadata,
    multihost as multihost,
    options as options,
    path as path,
    pathways as pathways,
    test_utils as test_utils,
    transform_utils as transform_utils,
    tree as tree,
    utils as utils,
    v1 as v1,
)
from shardkeep.orbax._checkpointers import (
    AsyncCheckpointer as AsyncCheckpointer,
    Checkpointer as Checkpointer,
    PyTreeCheckpointer as PyTreeCheckpointer,
    StandardCheckpointer as StandardCheckpointer,
)
from shardkeep.orbax._futures import Future as Future
from shardkeep.orbax._handlers.builtin import (
    ArrayCheckpointHandler as ArrayCheckpointHandler,
    JsonCheckpointHandler as JsonCheckpointHandler,
    PyTreeCheckpointHandler as PyTreeCheckpointHandler,
    StandardCheckpointHandler as StandardCheckpointHandler,
)
from shardkeep.orbax._handlers.composite import (
    CompositeCheckpointHandler as CompositeCheckpointHandler,
    CompositeOptions as CompositeOptions,
)
from shardkeep.orbax._options import AsyncOptions as AsyncOptions
from shardkeep.orbax._registry import (
    AsyncCheckpointHandler as AsyncCheckpointHandler,
    CheckpointHandler as CheckpointHandler,
    CheckpointHandlerRegistry as CheckpointHandlerRegistry,
    DefaultCheckpointHandlerRegistry as DefaultCheckpointHandlerRegistry,
)
from shardkeep.orbax._run.manager import (
    AbstractCheckpointManager as AbstractCheckpointManager,
    CheckpointManager as CheckpointManager,
)
from shardkeep.orbax._run.manager_options import (
    CheckpointManagerOptions as CheckpointManagerOptions,
)
from shardkeep.orbax._trees.leaf_args import (
    PLACEHOLDER as PLACEHOLDER,
    ArrayRestoreArgs as ArrayRestoreArgs,
    RestoreArgs as RestoreArgs,
    SaveArgs as SaveArgs,
)
from shardkeep.orbax._trees.transforming import (
    Transform as Transform,
    apply_transformations as apply_transformations,
    merge_trees as merge_trees,
)
from shardkeep.orbax.path import step as step

_aliases.publish(globals())
