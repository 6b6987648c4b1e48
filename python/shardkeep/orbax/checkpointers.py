"""The checkpointers, which save and restore whole folders."""

from shardkeep.orbax._checkpointers import (
    AsyncCheckpointer as AsyncCheckpointer,
    Checkpointer as Checkpointer,
    PyTreeCheckpointer as PyTreeCheckpointer,
    StandardCheckpointer as StandardCheckpointer,
)
