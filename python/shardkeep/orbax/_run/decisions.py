"""The policies that say which steps are saved. They do no I/O, and talk to no other process."""

import dataclasses
from collections.abc import Callable, Container, Sequence
from typing import Protocol, runtime_checkable

from shardkeep._errors import MismatchError
from shardkeep.orbax._options import MultiprocessingOptions
from shardkeep.orbax._run.preservation import Checkpoints
from shardkeep.orbax._run.records import PolicyCheckpointInfo


@dataclasses.dataclass(kw_only=True)
class DecisionContext:
    """What a policy is told besides the steps.

    Attributes:
        is_saving_in_progress: Whether an earlier save is still under way.
        in_progress_step: The step of that save, if there is one.
        reached_preemption: Whether this is the step at which a preempted job is to save.
        multiprocessing_options: The manager's.
        cancel_in_progress_save: Asks that the earlier save be given up if this step is saved.
    """

    is_saving_in_progress: bool
    in_progress_step: int | None
    reached_preemption: bool
    multiprocessing_options: MultiprocessingOptions
    cancel_in_progress_save: Callable[[], None]


@runtime_checkable
class SaveDecisionPolicy(Protocol):
    """Says which steps are saved. Every process asks it, and the primary's answer counts."""

    def should_save(
        self, step: PolicyCheckpointInfo, previous_steps: Checkpoints, *, context: DecisionContext
    ) -> bool:
        """Decides on one step.

        Args:
            step: The step in question, with the present time and no metrics.
            previous_steps: The run's steps, oldest first.
            context: The state of the manager and the job.

        Returns:
            Whether to save it.
        """


@dataclasses.dataclass
class FixedIntervalPolicy(SaveDecisionPolicy):
    """Saves the steps that are multiples of `interval`."""

    interval: int

    def should_save(
        self, step: PolicyCheckpointInfo, previous_steps: Checkpoints, *, context: DecisionContext
    ) -> bool:
        return step.step % self.interval == 0


@dataclasses.dataclass
class SpecificStepsPolicy(SaveDecisionPolicy):
    """Saves the steps that are in `steps`."""

    steps: Container[int]

    def should_save(
        self, step: PolicyCheckpointInfo, previous_steps: Checkpoints, *, context: DecisionContext
    ) -> bool:
        return step.step in self.steps


@dataclasses.dataclass(kw_only=True)
class ContinuousCheckpointingPolicy(SaveDecisionPolicy):
    """Saves whenever no save is under way.

    Attributes:
        minimum_interval_secs: The least time from one save to the next.
        target_interval_steps: Multiples of this are always saved. A save of another step that is
            still under way is given up for them.
        deferral_window_steps: No other save begins within so many steps before such a multiple.
    """

    minimum_interval_secs: int | None = None
    target_interval_steps: int | None = None
    deferral_window_steps: int | None = None

    def __post_init__(self) -> None:
        least = {"minimum_interval_secs": 0, "target_interval_steps": 1, "deferral_window_steps": 0}
        for name, bound in least.items():
            if (value := getattr(self, name)) is not None and value < bound:
                raise MismatchError(f"{name} must be None or at least {bound}, not {value}")

    def should_save(
        self, step: PolicyCheckpointInfo, previous_steps: Checkpoints, *, context: DecisionContext
    ) -> bool:
        target = self.target_interval_steps
        is_deferred = False
        if target is not None:
            steps_to_go = -step.step % target
            if steps_to_go == 0:
                if (context.in_progress_step or 0) % target != 0:
                    context.cancel_in_progress_save()
                return True
            is_deferred = steps_to_go <= (self.deferral_window_steps or 0)
        if context.is_saving_in_progress or not previous_steps:
            return not context.is_saving_in_progress
        elapsed = step.time - previous_steps[-1].time
        least = self.minimum_interval_secs
        return not is_deferred and (least is None or elapsed.total_seconds() >= least)


class PreemptionCheckpointingPolicy(SaveDecisionPolicy):
    """Saves the step on which JAX's processes agree once one of them is being preempted."""

    def should_save(
        self, step: PolicyCheckpointInfo, previous_steps: Checkpoints, *, context: DecisionContext
    ) -> bool:
        return context.reached_preemption


class InitialSavePolicy(SaveDecisionPolicy):
    """Saves any step while the run has none."""

    def should_save(
        self, step: PolicyCheckpointInfo, previous_steps: Checkpoints, *, context: DecisionContext
    ) -> bool:
        return not previous_steps


@dataclasses.dataclass
class AnySavePolicy(SaveDecisionPolicy):
    """Saves a step if any of `policies` does. They are asked in order, until one says so."""

    policies: Sequence[SaveDecisionPolicy]

    def should_save(
        self, step: PolicyCheckpointInfo, previous_steps: Checkpoints, *, context: DecisionContext
    ) -> bool:
        return any(
            policy.should_save(step, previous_steps=previous_steps, context=context)
            for policy in self.policies
        )


@dataclasses.dataclass
class FunctionPolicy(SaveDecisionPolicy):
    """Asks the option `should_save_fn`, with the step and the latest step or None."""

    function: Callable[[int, int | None], bool]

    def should_save(
        self, step: PolicyCheckpointInfo, previous_steps: Checkpoints, *, context: DecisionContext
    ) -> bool:
        return self.function(step.step, previous_steps[-1].step if previous_steps else None)


_BY_STEP_ALONE = (
    FixedIntervalPolicy,
    FunctionPolicy,
    InitialSavePolicy,
    PreemptionCheckpointingPolicy,
    SpecificStepsPolicy,
)


def needs_agreement(policy: SaveDecisionPolicy) -> bool:
    """Whether two processes may get different answers, as they do from their clocks."""
    if type(policy) is AnySavePolicy:
        return any(map(needs_agreement, policy.policies))
    return type(policy) not in _BY_STEP_ALONE
