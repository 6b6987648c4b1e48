"""Orbax's Pathways settings, for programs that name them and run on plain JAX."""

from shardkeep.orbax._pathways import CheckpointingImpl, register_type_handlers
from shardkeep.orbax._uncovered import uncovered

__all__ = ["CheckpointingImpl", "register_type_handlers"]

__getattr__ = uncovered(__name__)
