"""The options of v0's `CheckpointManager`, and the policies that they stand for."""

import dataclasses
import datetime
from collections.abc import Callable, Container
from typing import Any

from shardkeep._errors import MismatchError
from shardkeep.orbax._options import (
    AsyncOptions,
    AtomicityOptions,
    FileOptions,
    MultiprocessingOptions,
)
from shardkeep.orbax._run import decisions, preservation
from shardkeep.orbax._run.decisions import SaveDecisionPolicy
from shardkeep.orbax._run.names import NameFormat
from shardkeep.orbax._run.preservation import PreservationPolicy

_WHEN_READ_ONLY = {
    "cleanup_tmp_directories": False,
    "create": False,
    "keep_period": None,
    "keep_time_interval": None,
    "max_to_keep": None,
    "save_interval_steps": 0,
    "save_on_steps": None,
    "should_save_fn": None,
    "todelete_full_path": None,
    "todelete_subdir": None,
}


@dataclasses.dataclass
class CheckpointManagerOptions:
    """When a `CheckpointManager` saves, how it names steps, and which of them it keeps.

    Attributes:
        save_interval_steps: Multiples of this are saved. So is the first step of a run, and the
            step at which a preempted job is to save.
        max_to_keep: How many of the latest steps stay, or with `best_fn` of the best. None for all.
        keep_time_interval: A step also stays if it is this much later than the last such step.
        keep_period: Multiples of this also stay.
        best_fn: Takes a step's metrics to a number. Metrics are stored only if this is set.
        best_mode: "max" if higher numbers are better, or else "min".
        keep_checkpoints_without_metrics: Whether, with `best_fn`, steps without metrics stay.
        step_prefix: Comes before the number in a step's name, with an underscore between them.
        step_format_fixed_length: That number is padded with zeros to this length.
        step_name_format: Takes the place of those two.
        create: Whether to make the run's folder at once.
        cleanup_tmp_directories: Whether to remove the folders of unfinished saves at the start.
        save_on_steps: These steps are saved too.
        single_host_load_and_broadcast: Has no effect. Only the primary lists the run at the start.
        todelete_subdir: Steps move to this folder in the run's, in place of being deleted. As in
            Orbax, that does not apply to Google Cloud Storage.
        todelete_full_path: In a bucket, they move to this path from the bucket's root.
        enable_background_delete: Whether a save may begin while old steps are being deleted.
        num_deletion_threads: Has no effect on what is deleted.
        read_only: Turns off the options that would write or delete anything.
        enable_async_checkpointing: Whether `save` returns before the step is committed.
        async_options: The timeout, and a function to call after each commit.
        multiprocessing_options: The processes that share the manager.
        should_save_fn: Takes the step and the latest step or None, and decides in place of
            `save_interval_steps` and `save_on_steps`. It must answer alike in all processes.
        file_options: The permissions of new folders.
        atomicity_options: Has no effect: every save satisfies all of its modes.
        save_root_metadata: Whether to store the manager's `metadata`.
        temporary_path_class: Only Orbax's own classes are accepted, and have no effect.
        save_decision_policy: Decides on saves in place of the options above.
        preservation_policy: Chooses the steps that stay in place of the options above.
        prevent_write_metrics: Whether to keep metrics in memory alone.
        enable_should_save_is_saving_in_progress_check: If False, policies are told that no save
            is under way.
        enable_per_process_directory_creation: Needs `primary_host=None`, and so a single process.
        lightweight_initialize: Whether the steps that exist at the start count as having no
            metrics, until `reload`. They keep their times, by which a policy may spare them.

    Raises:
        ValueError: An option is out of range, or two contradict each other.
    """

    save_interval_steps: int = 1
    max_to_keep: int | None = None
    keep_time_interval: datetime.timedelta | None = None
    keep_period: int | None = None
    best_fn: Callable[[Any], float] | None = None
    best_mode: str = "max"
    keep_checkpoints_without_metrics: bool = True
    step_prefix: str | None = None
    step_format_fixed_length: int | None = None
    step_name_format: NameFormat[Any] | None = None
    create: bool = True
    cleanup_tmp_directories: bool = False
    save_on_steps: Container[int] | None = None
    single_host_load_and_broadcast: bool = False
    todelete_subdir: str | None = None
    todelete_full_path: str | None = None
    enable_background_delete: bool = False
    num_deletion_threads: int | None = None
    read_only: bool = False
    enable_async_checkpointing: bool = True
    async_options: AsyncOptions | None = None
    multiprocessing_options: MultiprocessingOptions = dataclasses.field(
        default_factory=MultiprocessingOptions
    )
    should_save_fn: Callable[[int, int | None], bool] | None = None
    file_options: FileOptions = dataclasses.field(default_factory=FileOptions)
    atomicity_options: AtomicityOptions | None = None
    save_root_metadata: bool = True
    temporary_path_class: type | None = None
    save_decision_policy: SaveDecisionPolicy | None = None
    preservation_policy: PreservationPolicy | None = None
    prevent_write_metrics: bool = False
    enable_should_save_is_saving_in_progress_check: bool = True
    enable_per_process_directory_creation: bool = False
    lightweight_initialize: bool = False

    def __post_init__(self) -> None:
        check_best_mode(self.best_mode)
        if self.preservation_policy is None and (self.max_to_keep or 0) < 0:
            raise MismatchError(f"max_to_keep must be None or at least 0, not {self.max_to_keep}")
        broadcasts = bool(getattr(self.step_name_format, "single_host_load_and_broadcast", False))
        if self.step_name_format and broadcasts != bool(self.single_host_load_and_broadcast):
            raise MismatchError(
                "single_host_load_and_broadcast must be the same here and in step_name_format"
            )
        if self.read_only:
            vars(self).update(_WHEN_READ_ONLY)
        if self.todelete_subdir is not None and self.todelete_full_path is not None:
            raise MismatchError("set either todelete_subdir or todelete_full_path, but not both")
        has_primary = self.multiprocessing_options.primary_host is not None
        if self.enable_per_process_directory_creation and has_primary:
            raise MismatchError("enable_per_process_directory_creation needs primary_host=None")
        steps: Any = self.save_on_steps
        self.save_on_steps = frozenset(() if steps is None else steps)


def check_best_mode(mode: str) -> None:
    if mode not in ("min", "max"):
        raise MismatchError(f"best_mode must be 'min' or 'max', not {mode!r}")


def save_policy(options: CheckpointManagerOptions) -> SaveDecisionPolicy:
    if options.save_decision_policy:
        return options.save_decision_policy
    policies: list[SaveDecisionPolicy] = []
    if options.should_save_fn is not None:
        policies.append(decisions.FunctionPolicy(options.should_save_fn))
    else:
        if options.save_interval_steps is not None:
            policies.append(decisions.FixedIntervalPolicy(options.save_interval_steps))
        policies.append(decisions.SpecificStepsPolicy(options.save_on_steps or ()))
        policies.append(decisions.InitialSavePolicy())
    return decisions.AnySavePolicy([*policies, decisions.PreemptionCheckpointingPolicy()])


def preservation_policy(options: CheckpointManagerOptions) -> PreservationPolicy:
    if options.preservation_policy:
        if options.max_to_keep or options.keep_period or options.keep_time_interval:
            raise MismatchError(
                "preservation_policy takes the place of max_to_keep, keep_period and"
                " keep_time_interval, so leave those out"
            )
        return preservation.PreserveAll() if options.read_only else options.preservation_policy
    policies: list[PreservationPolicy] = []
    if options.best_fn is None:
        policies.append(preservation.LatestN(options.max_to_keep))
    else:
        best = preservation.BestN(
            get_metric_fn=options.best_fn,
            reverse=options.best_mode == "min",
            n=options.max_to_keep,
            keep_checkpoints_without_metrics=options.keep_checkpoints_without_metrics,
        )
        policies.append(best)
    if options.keep_period is not None:
        policies.append(preservation.EveryNSteps(options.keep_period))
    if options.keep_time_interval is not None:
        policies.append(preservation.EveryNSeconds(int(options.keep_time_interval.total_seconds())))
    return preservation.AnyPreservationPolicy(policies)


def continuous_checkpointing_options(
    *,
    target_interval_steps: int,
    minimum_interval_secs: int | None = None,
    max_to_keep: int | None = None,
    deferral_window_steps: int | None = None,
) -> CheckpointManagerOptions:
    """Makes the options of a run that saves whenever it can.

    Args:
        target_interval_steps: Multiples of this are always saved, and stay longer.
        minimum_interval_secs: As in `ContinuousCheckpointingPolicy`.
        max_to_keep: How many of the latest steps stay, and how many of the latest multiples.
        deferral_window_steps: As in `ContinuousCheckpointingPolicy`.

    Returns:
        The options.
    """
    continuous = decisions.ContinuousCheckpointingPolicy(
        minimum_interval_secs=minimum_interval_secs,
        target_interval_steps=target_interval_steps,
        deferral_window_steps=deferral_window_steps,
    )
    multiples = preservation.EveryNSteps(target_interval_steps, max_to_keep=max_to_keep)
    return CheckpointManagerOptions(
        save_decision_policy=decisions.AnySavePolicy([decisions.InitialSavePolicy(), continuous]),
        preservation_policy=preservation.AnyPreservationPolicy(
            [preservation.LatestN(max_to_keep), multiples]
        ),
    )
