"""The policies that say which steps stay."""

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
    PreserveAll as PreserveAll,
)
