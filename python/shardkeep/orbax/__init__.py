"""Orbax's API on Shardkeep's engine: `import shardkeep.orbax as ocp`.

It writes Orbax's own format, with checksums, and reads all that `shardkeep.load` reads.
"""

from shardkeep.orbax import (
    args,
    checkpoint_utils,
    checkpointers,
    future,
    handlers,
    metadata,
    options,
    transform_utils,
    tree,
)
from shardkeep.orbax._checkpointers import (
    AsyncCheckpointer,
    Checkpointer,
    PyTreeCheckpointer,
    StandardCheckpointer,
)
from shardkeep.orbax._composite import CompositeCheckpointHandler, CompositeOptions
from shardkeep.orbax._futures import Future
from shardkeep.orbax._handlers import (
    ArrayCheckpointHandler,
    JsonCheckpointHandler,
    PyTreeCheckpointHandler,
    StandardCheckpointHandler,
)
from shardkeep.orbax._leaf_args import PLACEHOLDER, ArrayRestoreArgs, RestoreArgs, SaveArgs
from shardkeep.orbax._options import AsyncOptions
from shardkeep.orbax._registry import (
    AsyncCheckpointHandler,
    CheckpointHandler,
    CheckpointHandlerRegistry,
    DefaultCheckpointHandlerRegistry,
)
from shardkeep.orbax._transforms import Transform, apply_transformations, merge_trees
from shardkeep.orbax._uncovered import uncovered

__all__ = [
    "PLACEHOLDER",
    "ArrayCheckpointHandler",
    "ArrayRestoreArgs",
    "AsyncCheckpointHandler",
    "AsyncCheckpointer",
    "AsyncOptions",
    "CheckpointHandler",
    "CheckpointHandlerRegistry",
    "Checkpointer",
    "CompositeCheckpointHandler",
    "CompositeOptions",
    "DefaultCheckpointHandlerRegistry",
    "Future",
    "JsonCheckpointHandler",
    "PyTreeCheckpointHandler",
    "PyTreeCheckpointer",
    "RestoreArgs",
    "SaveArgs",
    "StandardCheckpointHandler",
    "StandardCheckpointer",
    "Transform",
    "apply_transformations",
    "args",
    "checkpoint_utils",
    "checkpointers",
    "future",
    "handlers",
    "merge_trees",
    "metadata",
    "options",
    "transform_utils",
    "tree",
]

__getattr__ = uncovered(__name__)
