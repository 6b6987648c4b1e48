"""v1's `Context`: the options of the saves and loads that run inside it."""

from typing import Any, Generic, Self, TypeVar

from shardkeep.orbax._options import processes, storage
from shardkeep.orbax._pathways import check_plain_jax
from shardkeep.orbax._uncovered import refuse
from shardkeep.orbax.v1 import _options as options

G = TypeVar("G", bound=options.Group)


class _Part(property, Generic[G]):
    """A group of options, which may be changed but not replaced. Most have two names."""

    def __init__(self, kind: type[G]) -> None:
        super().__init__(lambda context: vars(context)[kind.__name__], doc=kind.__doc__)

    def __get__(self, context: Any, owner: type | None = None, /) -> G:  # type: ignore[override]
        group: G = super().__get__(context, owner)
        return group


class Context(options.Group):
    """Options for the v1 calls inside a `with` block, or for one `training.Checkpointer`.

    Args:
        context: One whose options to copy. A new context does not inherit from an entered one.
        pytree_options: Like all the keywords, a whole group of options, which is copied.

    Example:
        >>> context = Context()
        >>> context.pytree.loading.partial_load = True
        >>> with context:
        ...     params = load(path, {"params": abstract_params})
    """

    array = array_options = _Part(options.ArrayOptions)
    asynchronous = async_options = _Part(options.AsyncOptions)
    atomicity = _Part(options.AtomicityOptions)
    checkpointables = checkpointables_options = _Part(options.CheckpointablesOptions)
    deletion = deletion_options = _Part(options.DeletionOptions)
    file = file_options = _Part(options.FileOptions)
    memory = memory_options = _Part(options.MemoryOptions)
    multiprocessing = multiprocessing_options = _Part(options.MultiprocessingOptions)
    pathways = pathways_options = _Part(options.PathwaysOptions)
    pytree = pytree_options = _Part(options.PyTreeOptions)
    safetensors = safetensors_options = _Part(options.SafetensorsOptions)

    def __init__(
        self,
        context: "Context | None" = None,
        *,
        pytree_options: options.PyTreeOptions | None = None,
        array_options: options.ArrayOptions | None = None,
        async_options: options.AsyncOptions | None = None,
        multiprocessing_options: options.MultiprocessingOptions | None = None,
        file_options: options.FileOptions | None = None,
        checkpointables_options: options.CheckpointablesOptions | None = None,
        pathways_options: options.PathwaysOptions | None = None,
        checkpoint_layout: options.CheckpointLayout | str | None = None,
        deletion_options: options.DeletionOptions | None = None,
        memory_options: options.MemoryOptions | None = None,
        safetensors_options: options.SafetensorsOptions | None = None,
        atomicity_options: options.AtomicityOptions | None = None,
    ) -> None:
        given = {
            options.PyTreeOptions: pytree_options,
            options.ArrayOptions: array_options,
            options.AsyncOptions: async_options,
            options.MultiprocessingOptions: multiprocessing_options,
            options.FileOptions: file_options,
            options.CheckpointablesOptions: checkpointables_options,
            options.PathwaysOptions: pathways_options,
            options.DeletionOptions: deletion_options,
            options.MemoryOptions: memory_options,
            options.SafetensorsOptions: safetensors_options,
            options.AtomicityOptions: atomicity_options,
        }
        inherited = vars(context) if context else {}
        for kind, group in given.items():
            source = group or inherited.get(kind.__name__)
            vars(self)[kind.__name__] = options.copied(source) if source else kind()
        self._layout = options.CheckpointLayout(
            checkpoint_layout or inherited.get("_layout", "orbax")
        )

    @property
    def checkpoint_layout(self) -> options.CheckpointLayout:
        """The format that a load expects. It can be set, also to a string."""
        return self._layout

    @checkpoint_layout.setter
    def checkpoint_layout(self, value: options.CheckpointLayout | str) -> None:
        self._layout = options.CheckpointLayout(value)

    def __enter__(self) -> Self:
        options.ENTERED.set((*options.ENTERED.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        options.ENTERED.set(options.ENTERED.get()[:-1])


def current_context(default: Context | None = None) -> Context:
    """The innermost context that has been entered, or else `default`, or else a new one."""
    entered = options.ENTERED.get()
    return entered[-1] if entered else default or Context()


def context_for_save() -> Context:
    """The current context, if a save honours all of its options that matter."""
    context = _checked_context()
    if context.checkpoint_layout is options.CheckpointLayout.SAFETENSORS:
        refuse("Saving in the safetensors layout", 'Use `shardkeep.convert(to="safetensors")`.')
    if context.pytree.saving.pytree_metadata_options.support_rich_types:
        refuse("`support_rich_types`", "Load with a target, which gives the containers' types.")
    if not context.array.saving.enable_write_sharding_file:
        refuse("`enable_write_sharding_file=False`", "Shardings are always recorded.")
    if context.array.saving.array_metadata_store is not None:
        refuse("`array_metadata_store`", "Arrays' metadata is always stored in the checkpoint.")
    if context.memory.regulator_options is not None:
        refuse("`regulator_options`", "Set `memory.write_concurrent_bytes`.")
    if context.memory.serialization_status_callback is not None:
        refuse("`serialization_status_callback`", "Use the response's `on_complete`.")
    return context


def context_for_load() -> Context:
    """The current context, if a load honours all of its options that matter."""
    context = _checked_context()
    if not context.array.loading.raise_array_data_missing_error:
        refuse("`raise_array_data_missing_error=False`", "Missing data is never made up.")
    return context


def _checked_context() -> Context:
    context = current_context()
    if context.pathways.checkpointing_impl is not None:
        check_plain_jax(context.pathways.checkpointing_impl)
    path_module = context.file.path_class.__module__
    if not path_module.startswith(("pathlib", "etils.epath", "shardkeep")):
        refuse("`path_class`", "Files are read and written by Shardkeep's engine.")
    return context


def active_processes(context: Context) -> list[int] | None:
    return processes(context.multiprocessing.v0())


def job_options(context: Context) -> dict[str, Any]:
    """The options of the save job that `context` stands for."""
    shared = storage(context.multiprocessing.v0(), context.file.v0(), context.asynchronous.v0())
    limits = [context.memory.write_concurrent_bytes, context.memory.transfer_concurrent_bytes]
    return shared | {
        "memory_limit": min(filter(None, limits), default=None),
        "snapshot": "device" if context.memory.copy_device_arrays_for_async_transfer else "host",
    }
