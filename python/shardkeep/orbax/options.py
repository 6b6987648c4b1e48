"""The options that checkpointers and managers share."""

from shardkeep.orbax._options import (
    AsyncOptions as AsyncOptions,
    AtomicityMode as AtomicityMode,
    AtomicityOptions as AtomicityOptions,
    FileOptions as FileOptions,
    MultiprocessingOptions as MultiprocessingOptions,
)
