"""The checkpointers, which save and restore whole folders."""

from shardkeep.orbax._checkpointers import (
    AsyncCheckpointer as AsyncCheckpointer,
    Checkpointer as Checkpointer,
    PyTreeCheckpointer as PyTreeCheckpointer,
    StandardCheckpointer as StandardCheckpointer,
)
from shardkeep.orbax._uncovered import uncovered

__getattr__ = uncovered(__name__)
