"""Orbax's Pathways settings, for programs that name them and run on plain JAX."""

from shardkeep.orbax._pathways import (
    CheckpointingImpl as CheckpointingImpl,
    register_type_handlers as register_type_handlers,
)
