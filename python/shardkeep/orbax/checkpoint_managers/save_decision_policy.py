"""The policies that say which steps are saved."""

from shardkeep.orbax._run.decisions import (
    AnySavePolicy as AnySavePolicy,
    ContinuousCheckpointingPolicy as ContinuousCheckpointingPolicy,
    DecisionContext as DecisionContext,
    FixedIntervalPolicy as FixedIntervalPolicy,
    InitialSavePolicy as InitialSavePolicy,
    PreemptionCheckpointingPolicy as PreemptionCheckpointingPolicy,
    SaveDecisionPolicy as SaveDecisionPolicy,
    SpecificStepsPolicy as SpecificStepsPolicy,
)
