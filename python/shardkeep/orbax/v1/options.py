"""The groups of options in a `Context`."""

from shardkeep.orbax._options import AtomicityMode as AtomicityMode
from shardkeep.orbax.v1._options import (
    ArrayOptions as ArrayOptions,
    AsyncOptions as AsyncOptions,
    AtomicityOptions as AtomicityOptions,
    CheckpointablesOptions as CheckpointablesOptions,
    CheckpointLayout as CheckpointLayout,
    DeletionOptions as DeletionOptions,
    FileOptions as FileOptions,
    MemoryOptions as MemoryOptions,
    MultiprocessingOptions as MultiprocessingOptions,
    PathwaysOptions as PathwaysOptions,
    PyTreeOptions as PyTreeOptions,
    SafetensorsOptions as SafetensorsOptions,
)
