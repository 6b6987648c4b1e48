"""The checkpointers, which save and restore whole folders."""

from shardkeep.orbax._checkpointers import (
    AsyncCheckpointer,
    Checkpointer,
    PyTreeCheckpointer,
    StandardCheckpointer,
)
from shardkeep.orbax._uncovered import uncovered

__all__ = [
    "AsyncCheckpointer",
    "Checkpointer",
    "PyTreeCheckpointer",
    "StandardCheckpointer",
]

__getattr__ = uncovered(__name__)
