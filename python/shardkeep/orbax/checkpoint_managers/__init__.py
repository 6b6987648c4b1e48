"""v0's manager, and its policies for saving and for keeping steps."""

from shardkeep.orbax._run.manager import (
    AbstractCheckpointManager as AbstractCheckpointManager,
    CheckpointManager as CheckpointManager,
)
from shardkeep.orbax._run.manager_options import (
    CheckpointManagerOptions as CheckpointManagerOptions,
    continuous_checkpointing_options as continuous_checkpointing_options,
)
from shardkeep.orbax._run.preservation import (
    AnyPreservationPolicy as AnyPreservationPolicy,
    BestN as BestN,
    CustomSteps as CustomSteps,
    EveryNSeconds as EveryNSeconds,
    EveryNSteps as EveryNSteps,
    EveryNStepsClosest as EveryNStepsClosest,
    LatestDuration as LatestDuration,
    LatestN as LatestN,
    PreservationContext as PreservationContext,
    PreservationPolicy as PreservationPolicy,
)
from shardkeep.orbax._run.records import PolicyCheckpointInfo as PolicyCheckpointInfo
from shardkeep.orbax.checkpoint_managers import (
    preservation_policy as preservation_policy,
    save_decision_policy as save_decision_policy,
)
from shardkeep.orbax.checkpoint_managers.save_decision_policy import *  # noqa: F403
