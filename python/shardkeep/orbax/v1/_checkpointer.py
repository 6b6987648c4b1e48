"""v1's `training.Checkpointer`."""

import operator
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from shardkeep import _engine, _jax_private, _threads
from shardkeep._errors import MismatchError, releasing_on_error
from shardkeep._save.driver import SaveJob
from shardkeep.orbax import _entries
from shardkeep.orbax._paths import Path, PathLike
from shardkeep.orbax._run import decisions, preservation
from shardkeep.orbax._run.base_manager import BaseManager
from shardkeep.orbax._run.decisions import SaveDecisionPolicy
from shardkeep.orbax._run.folder import RunFolder
from shardkeep.orbax._run.names import NameFormat, StandardNameFormat
from shardkeep.orbax._run.preservation import PreservationPolicy
from shardkeep.orbax._run.records import CheckpointInfo
from shardkeep.orbax._run.run import Decision, Run, Save
from shardkeep.orbax._uncovered import refuse
from shardkeep.orbax._write.items import Replace
from shardkeep.orbax.v1 import _loading, _metadata, _saving
from shardkeep.orbax.v1._context import Context, current_context, job_options
from shardkeep.orbax.v1._handlers import check_state
from shardkeep.orbax.v1._layout import AUTO, STATE, find
from shardkeep.orbax.v1._responses import AsyncResponse, FutureResponse
from shardkeep.orbax.v1._steps import (
    CheckpointMetadata,
    DescribingNameFormat,
    RootMetadata,
    StepAlreadyExistsError,
    StepNotFoundError,
)

T = TypeVar("T")


class Checkpointer(BaseManager):
    """Saves, loads and deletes the steps of a run. Every process of the job makes its calls.

    The steps are in Orbax's format. It also loads and deletes those of `shardkeep.Checkpointer`.
    Wherever a call takes a step, that may be one of `checkpoints`, and None means the latest.

    Args:
        directory: The run's folder, or its URL in a bucket.
        context: The options of calls that are not made inside another context. By default, those
            of the context in which this is made.
        save_decision_policy: Says which steps are saved. By default, any while no save is running.
        preservation_policy: Says which steps stay. By default all do, unless saves have
            `target_interval_steps`: then its multiples stay, and the latest two steps.
        step_name_format: Names the steps' folders. By default they are plain numbers.
        custom_metadata: JSON values that describe the run. Those of an earlier job stay.
        cleanup_tmp_directories: Whether to remove the folders of unfinished saves at the start.
        lightweight_initialize: Whether the steps that exist at the start count as having no
            metrics, until `reload`.
        logger: Its `log_entry` gets a dict of timings for each save and load.

    Example:
        ```python
        with ocp.v1.training.Checkpointer("run") as checkpointer:
            if checkpointer.latest is not None:
                state = checkpointer.load(None, state)
            for step in range(1000):
                checkpointer.save_async(step, state)
        ```
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        context: Context | None = None,
        save_decision_policy: SaveDecisionPolicy | None = None,
        preservation_policy: PreservationPolicy | None = None,
        step_name_format: NameFormat[Any] | None = None,
        custom_metadata: Any = None,
        cleanup_tmp_directories: bool = False,
        lightweight_initialize: bool = False,
        logger: Any = None,
    ) -> None:
        self._context = Context(context or current_context())
        self._logger = logger
        save_policy = save_decision_policy or decisions.ContinuousCheckpointingPolicy()
        default_preservation = _default_preservation(save_policy)
        if isinstance(step_name_format, DescribingNameFormat):
            step_name_format = step_name_format.plain
        options = job_options(self._context)
        self._processes = options["processes"]
        self._run = Run(
            RunFolder(
                directory,
                step_name_format or StandardNameFormat(),
                trash_in_bucket=self._context.deletion.gcs_deletion_options.todelete_full_path,
            ),
            save_policy,
            preservation_policy or default_preservation,
            multiprocessing=self._context.multiprocessing.v0(),
            timeout=options["timeout"],
        )
        self._run.open(
            create=True,
            mode=options["mode"],
            root_metadata=custom_metadata,
            remove_unfinished=cleanup_tmp_directories,
            with_metrics=not lightweight_initialize,
        )

    @property
    def checkpoints(self) -> Sequence[CheckpointMetadata[None]]:
        """The steps, ascending, as they will be once the pending save is committed."""
        return [self._listed(info) for info in sorted(self._run.checkpoints, key=_number)]

    @property
    def latest(self) -> CheckpointMetadata[None] | None:
        """The last of `checkpoints`, or None if there is none."""
        info = max(self._run.checkpoints, key=_number, default=None)
        return None if info is None else self._listed(info)

    def _listed(self, info: CheckpointInfo) -> CheckpointMetadata[None]:
        return CheckpointMetadata(
            info.step,
            self._run.folder.path_of(info.step),
            metadata=None,
            metrics=info.metrics,
            commit_timestamp_nsecs=int(info.time.timestamp() * 1e9),
        )

    def should_save(self, step: int) -> bool:
        """Returns whether the policy would have this step saved."""
        with current_context(self._context):
            return self._decide(_number(step), replacing=False).should_save

    def _decide(self, step: int, *, replacing: bool) -> Decision:
        is_preempted = _jax_private.reached_preemption(step)
        return self._run.decide(step, is_preempted=is_preempted, replacing=replacing)

    @releasing_on_error
    def save(
        self,
        step: int,
        state: Any,
        *,
        checkpointable_name: str = STATE,
        force: bool = False,
        overwrite: bool = False,
        metrics: Any = None,
        custom_metadata: Any = None,
    ) -> bool:
        """As `save_checkpointables`, for one tree."""
        check_state(state)
        named = {checkpointable_name: state}
        return _saved(self._save(step, named, force, overwrite, metrics, custom_metadata))

    @releasing_on_error
    def save_async(
        self,
        step: int,
        state: Any,
        *,
        checkpointable_name: str = STATE,
        force: bool = False,
        overwrite: bool = False,
        metrics: Any = None,
        custom_metadata: Any = None,
    ) -> AsyncResponse[bool] | None:
        """As `save_checkpointables_async`, for one tree."""
        check_state(state)
        named = {checkpointable_name: state}
        return self._save(step, named, force, overwrite, metrics, custom_metadata)

    @releasing_on_error
    def save_checkpointables(
        self,
        step: int,
        checkpointables: dict[str, Any],
        *,
        force: bool = False,
        overwrite: bool = False,
        metrics: Any = None,
        custom_metadata: Any = None,
    ) -> bool:
        """Saves a step if it is due. It first waits for the previous save, and raises its error.

        Args:
            step: The step's number.
            checkpointables: As for `v1.save_checkpointables`.
            force: Save it even if it is not due.
            overwrite: Replace the step if it exists.
            metrics: JSON values for the preservation policy, which are stored with the step.
            custom_metadata: JSON values that describe the step.

        Returns:
            Whether it was saved. Without `force` a step below the latest is not.

        Raises:
            StepAlreadyExistsError: The step exists, and `overwrite` is not set.
        """
        return _saved(self._save(step, checkpointables, force, overwrite, metrics, custom_metadata))

    @releasing_on_error
    def save_checkpointables_async(
        self,
        step: int,
        checkpointables: dict[str, Any],
        *,
        force: bool = False,
        overwrite: bool = False,
        metrics: Any = None,
        custom_metadata: Any = None,
    ) -> AsyncResponse[bool] | None:
        """As `save_checkpointables`, but returns as soon as what is saved may be changed.

        Returns:
            None if the step is not due. Otherwise a response whose `result()` waits for the save,
            and is True, or False if the save was cancelled.
        """
        return self._save(step, checkpointables, force, overwrite, metrics, custom_metadata)

    def _save(
        self,
        step: int,
        checkpointables: dict[str, Any],
        force: bool,
        overwrite: bool,
        metrics: Any,
        custom_metadata: Any,
    ) -> AsyncResponse[bool] | None:
        began = time.time()
        step = _number(step)
        _saving.check_checkpointables(checkpointables)
        if step in self._run.steps and not overwrite:
            # If that step's save fails, its error is the one to raise.
            self._run.make_room()
            raise StepAlreadyExistsError(f"step {step} exists. To replace it, pass overwrite=True.")

        def job_at(path: Path, waited: float) -> SaveJob:
            return _saving.job_for(
                path,
                checkpointables,
                metrics=metrics,
                replace=Replace.CHECKPOINT if overwrite else Replace.UNFINISHED,
                custom_metadata=custom_metadata,
                processes=self._processes,
                waited=waited,
            )

        with current_context(self._context):
            decision = Decision(True) if force else self._decide(step, replacing=overwrite)
            if not decision.should_save:
                return None
            save = self._run.save(
                step, metrics, job_at, decision=decision, called_at=began, background=True
            )
        self._log_save(save, began, synchronous=False)
        return _SaveResponse(self._run, save)

    def load(
        self,
        step: int | CheckpointMetadata[Any] | None = None,
        abstract_state: Any = None,
        *,
        checkpointable_name: str = STATE,
    ) -> Any:
        """As `load_checkpointables`, for one tree. `abstract_state` is as for `v1.load`."""
        _loading.check_abstract_state(abstract_state)
        name = checkpointable_name
        target = _loading.unwrapped(abstract_state)

        def load(path: Path) -> Any:
            if name == STATE and _native_tree_name(path) is None:
                return _loading.load(path, target)
            return _loading.load_checkpointables(path, {name: target})[name]

        return self._load(step, load)

    def load_checkpointables(
        self,
        step: int | CheckpointMetadata[Any] | None = None,
        abstract_checkpointables: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Loads a step as `v1.load_checkpointables` does. If it is being saved, this waits.

        Raises:
            StepNotFoundError: It is not among `checkpoints`.
            KeyError: A name is not stored, or its target does not fit what is.
        """
        return self._load(
            step, lambda at: _loading.load_checkpointables(at, abstract_checkpointables)
        )

    def _load(self, step: Any, load: Callable[[Path], T]) -> T:
        began = time.time()
        found = self._find(step)
        with current_context(self._context):
            loaded = load(found.path)
        self._log_restore(found.step, self.directory, began)
        return loaded

    def load_async(self, step: Any = None, abstract_state: Any = None) -> NoReturn:
        """Raises `NotImplementedError`, as Orbax's does."""
        refuse("`Checkpointer.load_async`", "Use `v1.load_async(checkpointer.latest.path)`.")

    def load_checkpointables_async(
        self, step: Any = None, abstract_checkpointables: Any = None
    ) -> NoReturn:
        """Raises `NotImplementedError`, as Orbax's does."""
        refuse(
            "`Checkpointer.load_checkpointables_async`",
            "Use `v1.load_checkpointables_async(checkpointer.latest.path)`.",
        )

    def _find(self, step: Any) -> CheckpointMetadata[None]:
        """A listed step, once it is committed. If its save fails, this raises that error."""
        number = max(self._run.steps, default=None) if step is None else _number(step)
        if number is None:
            raise StepNotFoundError(f"{_engine.printable(self._run.folder.name)} has no steps")
        self._run.await_commit(number)
        if (info := next((at for at in self._run.checkpoints if at.step == number), None)) is None:
            raise StepNotFoundError(f"there is no step {number}. Call reload() to see new ones.")
        return self._listed(info)

    def metadata(
        self, step: int | CheckpointMetadata[Any] | None = None
    ) -> CheckpointMetadata[Any]:
        """Describes a step's tree as `v1.metadata` does, or raises `StepNotFoundError`."""
        return self._describe(step, lambda path: _metadata.metadata(path, _native_tree_name(path)))

    def checkpointables_metadata(
        self, step: int | CheckpointMetadata[Any] | None = None
    ) -> CheckpointMetadata[dict[str, Any]]:
        """Describes a step as `v1.checkpointables_metadata` does, or raises `StepNotFoundError`."""
        return self._describe(step, _metadata.checkpointables_metadata)

    def _describe(
        self, step: Any, describe: Callable[[Path], _metadata.CheckpointMetadata[Any]]
    ) -> CheckpointMetadata[Any]:
        found = self._find(step)
        with current_context(self._context):
            fields = vars(describe(found.path))
        return CheckpointMetadata(found.step, **fields, metrics=found.metrics)

    def root_metadata(self) -> RootMetadata:
        """Returns the description of the run."""
        stored = self._run.folder.read_root_metadata()
        custom = {} if stored is None else stored.custom_metadata
        return RootMetadata(directory=self.directory, custom_metadata=custom)

    def delete(
        self,
        step: int | CheckpointMetadata[Any],
        *,
        checkpointable_name: str | None = None,
        missing_ok: bool = False,
    ) -> bool:
        """Waits for the pending save, and deletes a step. A kill leaves it whole or unlisted.

        Args:
            step: The step.
            checkpointable_name: Must be None, since a committed step never changes.
            missing_ok: Whether a step that is not there is no error.

        Returns:
            Whether the step was there.

        Raises:
            StepNotFoundError: There is no such step.
        """
        if checkpointable_name is not None:
            refuse("Deleting one checkpointable", "Save the others with `overwrite=True`.")
        if isinstance(step, bool) or not isinstance(missing_ok, bool):
            raise TypeError("step must be a whole number, and missing_ok a bool")
        if (number := _number(step)) < 0:
            raise MismatchError(f"the step to delete must not be negative, but is {number}")
        self._run.wait()
        existed = self._run.delete(number)
        if not existed and not missing_ok:
            raise StepNotFoundError(f"there is no step {number} to delete")
        return existed

    def delete_async(
        self,
        step: int | CheckpointMetadata[Any],
        *,
        checkpointable_name: str | None = None,
        missing_ok: bool = False,
    ) -> AsyncResponse[bool]:
        """As `delete`, with its result as a response. The step is gone when this returns."""
        done = _threads.Future[bool]()
        done.set_result(
            self.delete(step, checkpointable_name=checkpointable_name, missing_ok=missing_ok)
        )
        return FutureResponse(done, bool)

    def cancel(self, step: int | CheckpointMetadata[Any] | None = None) -> None:
        """Gives up the pending save, unless it is committed. Then deletes `step`, if it exists."""
        number = None if step is None else _number(step)
        self._run.cancel()
        if number is not None and number in self._run.steps:
            self._run.delete(number)

    def wait(self) -> None:
        """Waits for the pending save and its deletions, and raises the error of either once."""
        self._run.wait()

    # The names that these calls had before.
    load_pytree = load
    load_pytree_async = load_async
    pytree_metadata = metadata
    save_pytree = save
    save_pytree_async = save_async


class _SaveResponse:
    """It is done once the save has ended, and the steps that it made expire are gone."""

    def __init__(self, run: Run, save: Save) -> None:
        self._run = run
        self._save = save

    def result(self, timeout: float | None = None) -> bool:
        if not self._save.tidied.wait(timeout):
            raise TimeoutError(f"step {self._save.info.step} is still being saved")
        return self._run.wait_for(self._save)

    def on_complete(self, callback: Callable[[bool], None]) -> None:
        def if_saved(_: object) -> None:
            if self._save.committed.error() is None:
                callback(True)

        self._save.tidied.add_done_callback(if_saved)


def _saved(response: AsyncResponse[bool] | None) -> bool:
    return response is not None and response.result()


def _number(step: Any) -> int:
    is_record = isinstance(step, CheckpointMetadata | CheckpointInfo)
    return operator.index(step.step if is_record else step)


def _native_tree_name(path: Path) -> str | None:
    """A step of `shardkeep.Checkpointer` is itself the tree, unless it has the key "state"."""
    if not _entries.is_native_step(path):
        return AUTO
    return STATE if STATE in find(path, current_context()).top_keys() else None


def _default_preservation(policy: SaveDecisionPolicy) -> PreservationPolicy:
    targets = [
        one.target_interval_steps
        for one in (policy.policies if isinstance(policy, decisions.AnySavePolicy) else [policy])
        if isinstance(one, decisions.ContinuousCheckpointingPolicy)
        and one.target_interval_steps is not None
    ]
    if len(targets) > 1:
        raise MismatchError(f"only one policy may have target_interval_steps, not all of {targets}")
    if not targets:
        return preservation.PreserveAll()
    return preservation.AnyPreservationPolicy(
        [preservation.LatestN(2), preservation.EveryNSteps(targets[0])]
    )
