"""The checkpointers, each of which saves and restores whole folders through one handler."""

import contextlib
import dataclasses
from typing import Any, Self

from shardkeep._errors import releasing_on_error
from shardkeep._load import opening
from shardkeep._save.driver import SaveJob
from shardkeep._save.queue import SaveQueue
from shardkeep.orbax import _entries, _options, _paths, _registry, _saving
from shardkeep.orbax._handlers.arguments import StandardRestore, StandardSave
from shardkeep.orbax._handlers.builtin import PyTreeCheckpointHandler, StandardCheckpointHandler
from shardkeep.orbax._handlers.composite import (
    CompositeCheckpointHandler,
    check_before,
    check_has_all_items,
)
from shardkeep.orbax._options import (
    AsyncOptions,
    AtomicityOptions,
    FileOptions,
    MultiprocessingOptions,
)
from shardkeep.orbax._paths import PathLike
from shardkeep.orbax._registry import Handler, Purpose
from shardkeep.orbax._together import Restore
from shardkeep.orbax._trees import describing
from shardkeep.orbax._trees.descriptions import StepMetadata
from shardkeep.orbax._write.items import Replace


class Checkpointer:
    """Saves and restores checkpoints through `handler`. Its `save` returns once it has committed.

    In a `jax.distributed` job, all active processes must make each `save` and `restore`.

    Args:
        handler: A built-in handler, or one of your own.
        multiprocessing_options: The processes that take part.
        file_options: The permissions of new folders.
        atomicity_options: Has no effect: see `AtomicityOptions`.
        checkpoint_metadata_store: Is refused.
        temporary_path_class: Is refused if it is a class of your own.

    Example:
        ```python
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
            items = {"state": ocp.args.StandardSave(state), "config": ocp.args.JsonSave(config)}
            checkpointer.save("run/final", ocp.args.Composite(**items))
        ```
    """

    _saves_in_background = False

    def __init__(
        self,
        handler: Handler,
        *,
        multiprocessing_options: MultiprocessingOptions | None = None,
        file_options: FileOptions | None = None,
        atomicity_options: AtomicityOptions | None = None,
        checkpoint_metadata_store: Any = None,
        temporary_path_class: Any = None,
    ) -> None:
        _options.check_storage(
            temporary_path_class=temporary_path_class,
            checkpoint_metadata_store=checkpoint_metadata_store,
        )
        # Flax reads this attribute.
        self._handler = _registry.with_args(handler)
        self._multiprocessing_options = multiprocessing_options
        self._file_options = file_options
        self._async_options = AsyncOptions()

    @property
    def handler(self) -> Handler:
        """The handler."""
        return self._handler

    @releasing_on_error
    def save(
        self,
        directory: PathLike,
        *args: Any,
        force: bool = False,
        custom_metadata: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """Saves a checkpoint atomically, durably and with checksums.

        Args:
            directory: The checkpoint's folder, local or in a bucket.
            *args: The handler's `CheckpointArgs`, or their fields.
            force: Replace what is there. It stays whole until the new checkpoint is.
            custom_metadata: JSON to keep with the checkpoint.
            **kwargs: As `args`.

        Raises:
            ValueError: The folder exists and `force` is not set, or the item cannot be stored.
            StorageError: The storage failed.
            PeerError: Another process failed, died or did not come.
        """
        options = _options.storage(
            self._multiprocessing_options, self._file_options, self._async_options
        )
        options |= {"replace": Replace.if_forced(force), "custom_metadata": custom_metadata}
        with _saving.declining(options["processes"]):
            given = _registry.make_args(self._handler, Purpose.SAVE, *args, **kwargs)
        options["background"] = self._saves_in_background
        self._start(_saving.job_for(directory, self._handler, given, **options))

    def _start(self, job: SaveJob) -> None:
        job.run(background=False).result()

    def restore(self, directory: PathLike, *args: Any, **kwargs: Any) -> Any:
        """Restores a checkpoint, once this process's own saves to its folder have ended.

        Args:
            directory: A checkpoint of Orbax's, or of any other format that `sk.load` reads.
            *args: The handler's `CheckpointArgs`, or their fields.
            **kwargs: As `args`.

        Returns:
            What the handler restores.

        Raises:
            FileNotFoundError: There is no checkpoint in `directory`.
            ValueError: Its save has not finished, or it does not fit the arguments.
            CorruptError: A file is damaged or missing.
            PeerError: Another process failed, died or did not come.
        """
        processes = _options.processes(self._multiprocessing_options)
        restore = Restore(directory, processes, self._async_options.timeout_secs)
        return restore.run(lambda: self._restore_once(directory, args, kwargs))

    def _restore_once(self, directory: PathLike, args: Any, kwargs: Any) -> Any:
        _entries.check_finished(directory)
        given = _registry.make_args(self._handler, Purpose.RESTORE, *args, **kwargs)
        if isinstance(self._handler, CompositeCheckpointHandler) and not given:
            check_has_all_items(directory)
        check_before(self._handler, directory)
        return self._handler.restore(_paths.as_path(directory), args=given)

    def metadata(self, directory: PathLike) -> StepMetadata:
        """Describes a checkpoint without reading its arrays.

        Args:
            directory: The checkpoint's folder.

        Returns:
            Its description. `item_metadata` is None if the handler finds nothing of its own there.
        """
        folder = _paths.as_path(directory)
        return opening.from_one_save(_paths.location(folder), lambda: self._describe_once(folder))

    def _describe_once(self, folder: _paths.Path) -> StepMetadata:
        if isinstance(self._handler, CompositeCheckpointHandler):
            return self._handler.metadata(folder)
        step = describing.read_step(folder)
        with contextlib.suppress(FileNotFoundError, NotImplementedError):
            step.item_metadata = _registry.call_if_defined(self._handler, "metadata", folder)
        return step

    def close(self) -> None:
        """Closes the handler."""
        _registry.call_if_defined(self._handler, "close")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncCheckpointer(Checkpointer):
    """A `Checkpointer` whose `save` returns once the values are safe from donation and mutation.

    One save runs at a time. Its error is raised once, by the next call that waits for it.

    Args:
        handler: A built-in handler, or one of your own.
        timeout_secs: Takes the place of that in `async_options`.
        async_options: The timeout, and a function to call after each commit.

    The other arguments are those of `Checkpointer`.
    """

    _saves_in_background = True

    def __init__(
        self,
        handler: Handler,
        timeout_secs: int | None = None,
        *,
        async_options: AsyncOptions | None = None,
        multiprocessing_options: MultiprocessingOptions | None = None,
        file_options: FileOptions | None = None,
        atomicity_options: AtomicityOptions | None = None,
        checkpoint_metadata_store: Any = None,
        temporary_path_class: Any = None,
    ) -> None:
        super().__init__(
            handler,
            multiprocessing_options=multiprocessing_options,
            file_options=file_options,
            checkpoint_metadata_store=checkpoint_metadata_store,
            temporary_path_class=temporary_path_class,
        )
        options = async_options or AsyncOptions()
        self._async_options = dataclasses.replace(
            options, timeout_secs=timeout_secs or options.timeout_secs
        )
        self._pending = SaveQueue()

    @releasing_on_error
    def save(
        self,
        directory: PathLike,
        *args: Any,
        force: bool = False,
        custom_metadata: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """Waits for the last save, and starts this one. See `Checkpointer.save`."""
        self.wait_until_finished()
        super().save(directory, *args, force=force, custom_metadata=custom_metadata, **kwargs)

    def _start(self, job: SaveJob) -> None:
        self._pending.start(job)

    def restore(self, directory: PathLike, *args: Any, **kwargs: Any) -> Any:
        """Waits for the last save, and restores. See `Checkpointer.restore`."""
        self.wait_until_finished()
        return super().restore(directory, *args, **kwargs)

    def check_for_errors(self) -> None:
        """Raises the error of the last save, if that has failed by now."""
        if not self._pending.is_running:
            self._pending.settle()

    def wait_until_finished(self) -> None:
        """Waits for the last save, and raises its error if it failed."""
        self._pending.outcome()
        self.check_for_errors()

    def close(self) -> None:
        """Waits for the last save, and closes the handler."""
        try:
            self.wait_until_finished()
        finally:
            super().close()


class PyTreeCheckpointer(Checkpointer):
    """A `Checkpointer` with a `PyTreeCheckpointHandler`, whose arguments these are.

    Example:
        ```python
        ocp.PyTreeCheckpointer().save("run/final", {"params": params, "name": "small"})
        params = ocp.PyTreeCheckpointer().restore("run/final")["params"]
        ```
    """

    def __init__(
        self,
        primary_host: int | None = 0,
        use_ocdbt: bool = True,
        use_zarr3: bool | None = None,
        use_compression: bool = True,
    ) -> None:
        handler = PyTreeCheckpointHandler(
            use_ocdbt=use_ocdbt, use_zarr3=use_zarr3, use_compression=use_compression
        )
        super().__init__(handler, multiprocessing_options=MultiprocessingOptions(primary_host))


class StandardCheckpointer(AsyncCheckpointer):
    """An `AsyncCheckpointer` with a `StandardCheckpointHandler`, which gets the `kwargs`.

    Example:
        ```python
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save("run/final", state)
            state = checkpointer.restore("run/final", jax.eval_shape(make_state))
        ```
    """

    def __init__(
        self,
        *,
        async_options: AsyncOptions | None = None,
        multiprocessing_options: MultiprocessingOptions | None = None,
        file_options: FileOptions | None = None,
        atomicity_options: AtomicityOptions | None = None,
        checkpoint_metadata_store: Any = None,
        temporary_path_class: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            StandardCheckpointHandler(multiprocessing_options=multiprocessing_options, **kwargs),
            async_options=async_options,
            multiprocessing_options=multiprocessing_options,
            file_options=file_options,
            checkpoint_metadata_store=checkpoint_metadata_store,
            temporary_path_class=temporary_path_class,
        )

    @releasing_on_error
    def save(  # type: ignore[override]
        self,
        directory: PathLike,
        state: Any,
        *,
        save_args: Any = None,
        force: bool = False,
        custom_metadata: dict[str, Any] | None = None,
    ) -> None:
        """Starts to save the tree `state`. See `Checkpointer.save` and `args.StandardSave`."""
        args = StandardSave(state, save_args)
        super().save(directory, args=args, force=force, custom_metadata=custom_metadata)

    def restore(self, directory: PathLike, target: Any = None, *, strict: bool = True) -> Any:
        """Restores a tree like `target`. See `Checkpointer.restore` and `args.StandardRestore`."""
        return super().restore(directory, args=StandardRestore(target, strict=strict))
