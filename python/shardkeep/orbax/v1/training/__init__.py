"""v1's manager of a run's steps, and its policies."""

from shardkeep.orbax._uncovered import uncovered
from shardkeep.orbax.v1._checkpointer import Checkpointer
from shardkeep.orbax.v1._steps import CheckpointMetadata, RootMetadata
from shardkeep.orbax.v1.training import errors, preservation_policies, save_decision_policies

__all__ = [
    "CheckpointMetadata",
    "Checkpointer",
    "RootMetadata",
    "errors",
    "preservation_policies",
    "save_decision_policies",
]

__getattr__ = uncovered(__name__)
