"""v0's manager, and its policies for saving and for keeping steps."""

from shardkeep.orbax._run.decisions import (
    AnySavePolicy,
    ContinuousCheckpointingPolicy,
    DecisionContext,
    FixedIntervalPolicy,
    InitialSavePolicy,
    PreemptionCheckpointingPolicy,
    SaveDecisionPolicy,
    SpecificStepsPolicy,
)
from shardkeep.orbax._run.manager import AbstractCheckpointManager, CheckpointManager
from shardkeep.orbax._run.manager_options import (
    CheckpointManagerOptions,
    continuous_checkpointing_options,
)
from shardkeep.orbax._run.preservation import (
    AnyPreservationPolicy,
    BestN,
    CustomSteps,
    EveryNSeconds,
    EveryNSteps,
    EveryNStepsClosest,
    LatestDuration,
    LatestN,
    PreservationContext,
    PreservationPolicy,
)
from shardkeep.orbax._run.records import PolicyCheckpointInfo
from shardkeep.orbax._uncovered import uncovered
from shardkeep.orbax.checkpoint_managers import preservation_policy, save_decision_policy

__all__ = [
    "AbstractCheckpointManager",
    "AnyPreservationPolicy",
    "AnySavePolicy",
    "BestN",
    "CheckpointManager",
    "CheckpointManagerOptions",
    "ContinuousCheckpointingPolicy",
    "CustomSteps",
    "DecisionContext",
    "EveryNSeconds",
    "EveryNSteps",
    "EveryNStepsClosest",
    "FixedIntervalPolicy",
    "InitialSavePolicy",
    "LatestDuration",
    "LatestN",
    "PolicyCheckpointInfo",
    "PreemptionCheckpointingPolicy",
    "PreservationContext",
    "PreservationPolicy",
    "SaveDecisionPolicy",
    "SpecificStepsPolicy",
    "continuous_checkpointing_options",
    "preservation_policy",
    "save_decision_policy",
]

__getattr__ = uncovered(__name__)
