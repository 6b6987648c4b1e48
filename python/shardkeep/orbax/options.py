"""The options that checkpointers and managers share."""

from shardkeep.orbax._options import (
    AsyncOptions,
    AtomicityMode,
    AtomicityOptions,
    FileOptions,
    MultiprocessingOptions,
)
from shardkeep.orbax._uncovered import uncovered

__all__ = [
    "AsyncOptions",
    "AtomicityMode",
    "AtomicityOptions",
    "FileOptions",
    "MultiprocessingOptions",
]

__getattr__ = uncovered(__name__)
