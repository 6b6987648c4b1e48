"""Orbax's API on Shardkeep's engine: `import shardkeep.orbax as ocp`.

It writes Orbax's own format, with checksums, and reads all that `shardkeep.load` reads.
"""

from shardkeep.orbax import (
    args,
    checkpoint_manager,
    checkpoint_managers,
    checkpoint_utils,
    checkpointers,
    experimental,
    future,
    handlers,
    metadata,
    multihost,
    options,
    path,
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
from shardkeep.orbax._futures import Future
from shardkeep.orbax._handlers.builtin import (
    ArrayCheckpointHandler,
    JsonCheckpointHandler,
    PyTreeCheckpointHandler,
    StandardCheckpointHandler,
)
from shardkeep.orbax._handlers.composite import CompositeCheckpointHandler, CompositeOptions
from shardkeep.orbax._install import install
from shardkeep.orbax._options import AsyncOptions
from shardkeep.orbax._registry import (
    AsyncCheckpointHandler,
    CheckpointHandler,
    CheckpointHandlerRegistry,
    DefaultCheckpointHandlerRegistry,
)
from shardkeep.orbax._run.manager import AbstractCheckpointManager, CheckpointManager
from shardkeep.orbax._run.manager_options import CheckpointManagerOptions
from shardkeep.orbax._trees.leaf_args import PLACEHOLDER, ArrayRestoreArgs, RestoreArgs, SaveArgs
from shardkeep.orbax._trees.transforming import Transform, apply_transformations, merge_trees
from shardkeep.orbax._uncovered import uncovered
from shardkeep.orbax.path import step

__all__ = [
    "PLACEHOLDER",
    "AbstractCheckpointManager",
    "ArrayCheckpointHandler",
    "ArrayRestoreArgs",
    "AsyncCheckpointHandler",
    "AsyncCheckpointer",
    "AsyncOptions",
    "CheckpointHandler",
    "CheckpointHandlerRegistry",
    "CheckpointManager",
    "CheckpointManagerOptions",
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
    "checkpoint_manager",
    "checkpoint_managers",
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
    "path",
    "pathways",
    "step",
    "test_utils",
    "transform_utils",
    "tree",
    "utils",
    "v1",
]

# The release of Orbax whose names and behaviour these follow, for programs that check it.
__version__ = "0.12.13"

__getattr__ = uncovered(__name__)
