"""Helpers for programs that restore checkpoints."""

from shardkeep.orbax._leaf_args import construct_restore_args
from shardkeep.orbax._uncovered import uncovered

__all__ = [
    "construct_restore_args",
]

__getattr__ = uncovered(__name__)
