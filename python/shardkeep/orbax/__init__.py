"""Orbax's API on Shardkeep's engine: `import shardkeep.orbax as ocp`.

It writes Orbax's own format, with checksums, and reads all that `shardkeep.load` reads.
"""

from shardkeep.orbax import (
    args,
    checkpoint_utils,
    checkpointers,
    experimental,
    future,
    handlers,
    metadata,
    multihost,
    options,
    pathways,
    test_utils,
    transform_utils,
    tree,
    utils,
    v1,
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
from shardkeep.orbax._install import install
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
    "experimental",
    "future",
    "handlers",
    "install",
    "merge_trees",
    "metadata",
    "multihost",
    "options",
    "pathways",
    "test_utils",
    "transform_utils",
    "tree",
    "utils",
    "v1",
]

# The release of Orbax whose names and behaviour these follow, for programs that check it.
__version__ = "0.12.13"

__getattr__ = uncovered(__name__)
