"""Orbax's Pathways settings, for programs that name them and run on plain JAX."""

from shardkeep.orbax._pathways import (
    CheckpointingImpl as CheckpointingImpl,
    register_type_handlers as register_type_handlers,
)
from shardkeep.orbax._uncovered import uncovered

__getattr__ = uncovered(__name__)
