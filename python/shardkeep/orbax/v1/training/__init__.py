"""v1's manager of a run's steps, and its policies."""

from shardkeep.orbax.v1._checkpointer import Checkpointer as Checkpointer
from shardkeep.orbax.v1._steps import (
    CheckpointMetadata as CheckpointMetadata,
    RootMetadata as RootMetadata,
)
from shardkeep.orbax.v1.training import (
    errors as errors,
    preservation_policies as preservation_policies,
    save_decision_policies as save_decision_policies,
)
