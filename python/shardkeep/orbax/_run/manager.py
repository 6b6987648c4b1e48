"""v0's `CheckpointManager`."""

import dataclasses
import operator
import time
from collections.abc import Mapping, Sequence
from typing import Any

from shardkeep import _engine, _jax_private
from shardkeep._errors import (
    AlreadyExistsError,
    MismatchError,
    NotFoundError,
    log,
    releasing_on_error,
)
from shardkeep._load import opening
from shardkeep._save.driver import SaveJob
from shardkeep.orbax import _entries, _options, _saving
from shardkeep.orbax._handlers.arguments import JsonSave
from shardkeep.orbax._paths import Path, PathLike, as_path, location
from shardkeep.orbax._registry import CheckpointHandlerRegistry
from shardkeep.orbax._run import listing, manager_options, preservation
from shardkeep.orbax._run.base_manager import BaseManager
from shardkeep.orbax._run.folder import RunFolder
from shardkeep.orbax._run.manager_items import METRIC_ITEM_NAME, Items
from shardkeep.orbax._run.manager_options import CheckpointManagerOptions
from shardkeep.orbax._run.names import StandardNameFormat
from shardkeep.orbax._run.records import CheckpointInfo, MissingStepError
from shardkeep.orbax._run.run import Decision, Run
from shardkeep.orbax._together import Restore
from shardkeep.orbax._trees.descriptions import RootMetadata, StepMetadata
from shardkeep.orbax._write.items import Replace


class StepAlreadyExistsError(AlreadyExistsError, ValueError):
    """A save was forced for a step that the run has."""


class CheckpointManager(BaseManager):
    """Saves, restores and deletes the steps of a run. Every process of the job makes its calls.

    The steps are in Orbax's format. It also restores and deletes those of `shardkeep.Checkpointer`.

    Args:
        directory: The run's folder, or its URL in a bucket.
        checkpointers: The legacy form: a `Checkpointer` for a single item, or a dict of them by
            name. Saves are in the background if any of them is.
        options: When to save, and which steps to keep.
        metadata: JSON values that describe the run. Those of an earlier job stay.
        item_names: The only items that steps may have.
        item_handlers: A handler for a single item, or a dict of them by name.
        logger: Its `log_entry` gets a dict of timings for each save and restore.
        handler_registry: The handlers by item and by class of arguments.

    Raises:
        ValueError: The arguments contradict each other.
        UnsupportedError: An option cannot be honoured.

    Example:
        ```python
        options = ocp.CheckpointManagerOptions(save_interval_steps=100, max_to_keep=3)
        with ocp.CheckpointManager("run", options=options) as manager:
            for step in range(1000):
                manager.save(step, args=ocp.args.StandardSave(state))
            state = manager.restore(None, args=ocp.args.StandardRestore(state))
        ```
    """

    def __init__(
        self,
        directory: PathLike,
        checkpointers: Any = None,
        options: CheckpointManagerOptions | None = None,
        metadata: Mapping[str, Any] | None = None,
        item_names: Sequence[str] | None = None,
        item_handlers: Any = None,
        logger: Any = None,
        handler_registry: CheckpointHandlerRegistry | None = None,
    ) -> None:
        self._options = options = options or CheckpointManagerOptions()
        manager_options.check_best_mode(options.best_mode)
        _options.check_storage(temporary_path_class=options.temporary_path_class)
        self._logger = logger
        self._items = Items(
            options,
            checkpointers=checkpointers,
            names=item_names,
            handlers=item_handlers,
            registry=handler_registry,
        )
        self._is_async = options.enable_async_checkpointing
        async_options = options.async_options
        if checkpointers is not None:
            timeouts = self._items.async_timeouts
            self._is_async = bool(timeouts)
            if timeouts and async_options is None:
                async_options = _options.AsyncOptions(timeout_secs=max(timeouts))
        self._job_options = _options.storage(
            options.multiprocessing_options, options.file_options, async_options
        )
        if self._job_options["on_commit"] is not None and not self._is_async:
            raise MismatchError("post_finalization_callback needs saves in the background")
        self._run = self._open(directory, metadata)
        self._root_metadata: RootMetadata | None = None
        self._unwritten_metadata = dict(metadata or {}) if options.read_only else {}

    def _open(self, directory: PathLike, metadata: Mapping[str, Any] | None) -> Run:
        options = self._options
        folder = RunFolder(
            directory,
            options.step_name_format
            or StandardNameFormat(options.step_prefix, options.step_format_fixed_length),
            trash_folder=options.todelete_subdir,
            trash_in_bucket=options.todelete_full_path,
        )
        run = Run(
            folder,
            manager_options.save_policy(options),
            manager_options.preservation_policy(options),
            multiprocessing=options.multiprocessing_options,
            timeout=self._job_options["timeout"],
            deletes_in_background=options.enable_background_delete,
        )
        stores_metadata = options.save_root_metadata and not options.read_only
        run.open(
            create=options.create,
            mode=self._job_options["mode"],
            root_metadata=metadata if stores_metadata else None,
            remove_unfinished=options.cleanup_tmp_directories,
            with_metrics=not options.lightweight_initialize,
            # In Orbax these are the two options for which processes wait for each other.
            together=options.create or options.save_root_metadata,
        )
        return run

    @property
    def _checkpoints(self) -> list[CheckpointInfo]:
        """Subclasses that were written for Orbax read this, and `_options`."""
        return self._run.checkpoints

    def all_steps(self, read: bool = False) -> Sequence[int]:
        """Returns the steps as they will be once the pending save is committed, without waiting.

        Args:
            read: Whether to `reload` first. Otherwise other jobs' changes do not show.
        """
        if read:
            self._run.reload()
        return self._run.steps

    def latest_step(self) -> int | None:
        """Returns the last of `all_steps`, or None if there is none."""
        return self._checkpoints[-1].step if self._checkpoints else None

    def best_step(self) -> int | None:
        """Returns the best step by `best_fn`, or without that option the latest. None if none."""
        best_fn = self._options.best_fn
        if best_fn is None:
            return self.latest_step()
        checkpoints = self._checkpoints
        ranked = preservation.ranking(
            checkpoints, best_fn, reverse=self._options.best_mode == "min"
        )
        return checkpoints[ranked[-1]].step if ranked else None

    def reached_preemption(self, step: int) -> bool:
        """Returns whether a preempted job is to save at this step. All processes get one answer."""
        return _jax_private.reached_preemption(operator.index(step))

    def should_save(self, step: int) -> bool:
        """Returns whether `save` would save this step without `force`."""
        return self._decide(operator.index(step)).should_save

    def _decide(self, step: int) -> Decision:
        # JAX must be asked at every step, or it cannot pick one.
        is_preempted = self.reached_preemption(step)
        if self._options.read_only:
            return Decision(should_save=False)
        sees_pending = self._options.enable_should_save_is_saving_in_progress_check
        return self._run.decide(step, is_preempted=is_preempted, sees_pending=sees_pending)

    @releasing_on_error
    def save(
        self,
        step: int,
        items: Any = None,
        save_kwargs: Mapping[str, Any] | None = None,
        metrics: Any = None,
        force: bool | None = False,
        args: Any = None,
        custom_metadata: dict[str, Any] | None = None,
    ) -> bool:
        """Saves a step if it is due. It first waits for the previous save, and raises its error.

        Args:
            step: The step's number.
            items: The legacy form of `args`: the single item, or a dict of items by name.
            save_kwargs: For `items`, more arguments of the handler, or a dict of such by name.
            metrics: JSON values for `best_fn` or the preservation policy.
            force: Save it even if it is not due.
            args: What to save, such as `StandardSave(tree)`, or a `Composite` of such.
            custom_metadata: JSON values that describe the step.

        Returns:
            Whether it is being saved. Without `force` a step at or below the latest is not.

        Raises:
            StepAlreadyExistsError: The save is forced, and the step exists.
            ValueError: The arguments do not fit the manager's items.
        """
        began = time.time()
        step = operator.index(step)
        self._items.check_save(items, args)
        decision = Decision(should_save=True) if force else self._decide(step)
        if not decision.should_save:
            return False

        def job_at(path: Path, waited: float) -> SaveJob:
            if step in self.all_steps():
                raise StepAlreadyExistsError(f"step {step} exists. To replace it, delete it first.")
            named = self._items.save_args(items, save_kwargs, args)
            stores_metrics = self._options.best_fn and not self._options.prevent_write_metrics
            if metrics is not None and stores_metrics:
                named |= {METRIC_ITEM_NAME: JsonSave(metrics)}
            return _saving.job_for(
                path,
                self._items.handler,
                named,
                background=self._is_async,
                replace=Replace.UNFINISHED,
                custom_metadata=custom_metadata,
                waited=waited,
                **self._job_options,
            )

        save = self._run.save(
            step, metrics, job_at, decision=decision, called_at=began, background=self._is_async
        )
        if not self._is_async:
            self._run.make_room()
        is_preempted = self.reached_preemption(step)
        self._log_save(save, began, synchronous=not self._is_async, reached_preemption=is_preempted)
        return True

    def restore(
        self,
        step: int | None,
        items: Any = None,
        restore_kwargs: Mapping[str, Any] | None = None,
        directory: PathLike | None = None,
        args: Any = None,
    ) -> Any:
        """Restores a step. If it is being saved, this waits for that save, and raises its error.

        Args:
            step: The step, or None for the latest.
            items: The legacy form of `args`: the single item's target, or a dict of such by name.
            restore_kwargs: For `items`, more arguments of the handler, or a dict of such by name.
            directory: Another run's folder to restore from.
            args: Such as `StandardRestore(target)`, or a `Composite` of such for some of the items.
                By default all items are restored as they were saved.

        Returns:
            The single item, or a `Composite` of the named ones.

        Raises:
            FileNotFoundError: There is no such step.
            KeyError: The step lacks one of the items.
            ValueError: The arguments do not fit the step.
        """
        began = time.time()
        run = self.directory if directory is None else as_path(directory)
        if step is None and directory is None:
            step = self.latest_step()
        elif step is None:
            step = max(listing.checkpoint_steps(run), default=None)
        if step is None:
            raise NotFoundError(f"{_engine.printable(str(run))} has no steps")
        step = _step_number(step)
        path = self._path_when_saved(step, run)

        def restore_once() -> Any:
            _check_finished(step, path)
            return self._items.restore(path, items, restore_kwargs, args)

        options = self._job_options
        restored = Restore(path, options["processes"], options["timeout"]).run(restore_once)
        self._log_restore(step, run, began)
        return restored

    def _path_when_saved(self, step: int, directory: Path | None = None) -> Path:
        self._run.await_commit(step)
        self._run.await_step(step)
        return self._run.folder.path_to_read(step, directory)

    def metadata(self, step: int | None = None) -> Any:
        """Describes a step, or the run.

        Args:
            step: The step, or None for the run.

        Returns:
            A `StepMetadata`, or a `RootMetadata`. The latter can also be indexed as a dict.

        Raises:
            FileNotFoundError: There is no such step.
        """
        if step is not None:
            return self._step_metadata(_step_number(step))
        if self._root_metadata is None:
            self._root_metadata = self._run.folder.read_root_metadata()
        if self._root_metadata is None:
            return RootMetadata(custom_metadata=self._unwritten_metadata)
        return self._root_metadata

    def _step_metadata(self, step: int) -> StepMetadata:
        path = self._path_when_saved(step)

        def describe_once() -> StepMetadata:
            _check_finished(step, path)
            found = self._items.metadata(path)
            metrics = self.metrics(step)
            return found if metrics is None else dataclasses.replace(found, metrics=metrics)

        return opening.from_one_save(location(path), describe_once)

    def item_metadata(self, step: int) -> Any:
        """Returns the `item_metadata` of `metadata(step)`: the single item's, or a `Composite`."""
        if step is None:
            raise MismatchError("item_metadata needs a step: the run itself has no items")
        return self.metadata(step).item_metadata

    def metrics(self, step: int) -> Any:
        """Returns the metrics that are stored with a step, or None."""
        self._run.await_step(step := _step_number(step))
        return listing.read_notes([self._run.folder.path_to_read(step)])[0].metrics

    def delete(self, step: int) -> None:
        """Deletes a step, unless the manager is `read_only`. A kill leaves it whole or unlisted.

        Raises:
            FileNotFoundError: It is not among `all_steps`.
        """
        if self._options.read_only:
            log.warning("Step %s is not deleted, since the manager is read_only.", step)
        elif step in self.all_steps():
            self._run.delete(operator.index(step))
        else:
            raise NotFoundError(f"there is no step {step} to delete")

    def wait_until_finished(self) -> None:
        """Waits for the pending save and its deletions, and raises the error of either once."""
        self._run.wait()

    def check_for_errors(self) -> None:
        """Raises the error of the pending save, once, if it has failed by now."""
        self._run.check_for_errors()

    def cancel(self) -> None:
        """Gives up the pending save, unless it is committed, and returns once it has ended."""
        self._run.cancel()

    def close(self) -> None:
        """As `wait_until_finished`, and then closes the handlers."""
        try:
            self._run.wait()
        finally:
            self._items.handler.close()


def _step_number(step: int | str) -> int:
    """Orbax also reads a step that is given as text, as it comes from a command line."""
    if not isinstance(step, str):
        return operator.index(step)
    try:
        return int(step)
    except ValueError:
        raise MissingStepError(f"there is no step {step!r}: a step is a whole number") from None


def _check_finished(step: int, path: Path) -> None:
    try:
        _entries.check_finished(path)
    except FileNotFoundError as error:
        raise MissingStepError(f"there is no step {step}: {error}") from None


# Programs use this name in annotations.
AbstractCheckpointManager = CheckpointManager
