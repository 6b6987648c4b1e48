"""The groups of options in a v1 `Context`.

Options that only tune Orbax's own machinery are accepted, and have no effect. `Context` refuses
those that would change a result and are not honoured.
"""

import contextvars
import dataclasses
import enum
import pathlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from shardkeep.orbax import _options as v0
from shardkeep.orbax._options import AtomicityMode
from shardkeep.orbax._pathways import CheckpointingImpl
from shardkeep.orbax.v1._handler_registry import CheckpointableHandlerRegistry, local_registry

# The contexts that the running code has entered, the innermost last.
ENTERED: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("entered", default=())


class Group:
    """Options that can be set, except while their context is entered."""

    def __setattr__(self, name: str, value: object) -> None:
        if any(context._holds(self) for context in ENTERED.get()):
            raise RuntimeError(
                f"`{name}` cannot be set inside `with` of its context. Set it before, or on a "
                "copy: `Context(context)`."
            )
        if dataclasses.is_dataclass(self) and name not in self.__dataclass_fields__:
            known = ", ".join(self.__dataclass_fields__)
            raise AttributeError(f"there is no option `{name}` in this group, which has {known}")
        super().__setattr__(name, value)

    def _holds(self, group: "Group") -> bool:
        parts = (part for part in vars(self).values() if isinstance(part, Group))
        return group is self or any(part._holds(group) for part in parts)


def copied(option: Any) -> Any:
    """A copy that can be changed alone. Users' callbacks, and all that they hold, stay shared."""
    if isinstance(option, Group) and dataclasses.is_dataclass(option):
        parts = {name: copied(part) for name, part in vars(option).items()}
        return dataclasses.replace(option, **parts)
    if isinstance(option, CheckpointableHandlerRegistry):
        return local_registry(option, include_global_registry=False)
    return set(option) if isinstance(option, set) else option


@dataclass(kw_only=True)
class AsyncOptions(Group):
    """How long to wait for other processes, and what the primary one calls after a commit."""

    timeout_secs: int = 1200
    post_finalization_callback: Callable[[], None] | None = None
    create_directories_asynchronously: bool = True

    def v0(self) -> v0.AsyncOptions:
        return v0.AsyncOptions(**vars(self))


@dataclass(kw_only=True)
class AtomicityOptions(Group):
    """How a save is committed."""

    mode: AtomicityMode = AtomicityMode.AUTO
    allow_legacy_atomic_rename: bool = False

    def v0(self) -> v0.AtomicityOptions:
        return v0.AtomicityOptions(**vars(self))


@dataclass(kw_only=True)
class MultiprocessingOptions(Group):
    """The processes that take part. The primary one must be the lowest of them."""

    primary_host: int | None = 0
    active_processes: set[int] | None = None
    barrier_sync_key_prefix: str | None = None

    def v0(self) -> v0.MultiprocessingOptions:
        return v0.MultiprocessingOptions(**vars(self))


@dataclass(kw_only=True)
class FileOptions(Group):
    """The permissions of new folders."""

    path_permission_mode: int | None = None
    path_class: type[Any] = pathlib.Path
    skip_sync_file_validations: bool = False

    def v0(self) -> v0.FileOptions:
        return v0.FileOptions(
            path_permission_mode=self.path_permission_mode,
            skip_sync_file_validations=self.skip_sync_file_validations,
        )


@dataclass
class _TreeMetadataOptions(Group):
    support_rich_types: bool = False


@dataclass(kw_only=True)
class PyTreeOptions(Group):
    """Options for whole trees. With `loading.partial_load`, a target may leave out leaves."""

    @dataclass(kw_only=True)
    class Saving(Group):
        pytree_metadata_options: Any = field(default_factory=_TreeMetadataOptions)

    @dataclass(kw_only=True)
    class Loading(Group):
        partial_load: bool = False

    saving: Saving = field(default_factory=Saving)
    loading: Loading = field(default_factory=Loading)


@dataclass(kw_only=True)
class ArrayOptions(Group):
    """How arrays are stored, and whether they are padded or cropped to a target's shape."""

    @dataclass(kw_only=True)
    class Saving(Group):
        @dataclass(kw_only=True)
        class StorageOptions(Group):
            dtype: Any = None
            chunk_byte_size: int | None = None
            shard_axes: tuple[int, ...] | None = None

        storage_options: StorageOptions = field(default_factory=StorageOptions)
        use_ocdbt: bool = True
        use_zarr3: bool = True
        use_compression: bool = True
        ocdbt_target_data_file_size: int | None = None
        enable_pinned_host_transfer: bool | None = None
        enable_post_merge_validation: bool = True
        use_replica_parallel: bool | None = None
        min_slice_bytes_for_replica_parallel: int | None = None
        max_replicas_for_replica_parallel: int | None = None
        enable_replica_parallel_separate_folder: bool = False
        enable_write_sharding_file: bool = True
        array_metadata_store: Any = None
        scoped_storage_options_creator: Callable[[Any, Any], StorageOptions | None] | None = None

    @dataclass(kw_only=True)
    class Loading(Group):
        @dataclass(kw_only=True)
        class LoadAndBroadcastOptions(Group):
            replica_axis_index: int | None = 0
            primary_replica_id: int | None = 0
            broadcast_memory_limit_bytes: int | None = None
            broadcast_memory_scaling_factor: float | None = 0.75

        enable_padding_and_truncation: bool = False
        raise_array_data_missing_error: bool = True
        use_load_and_broadcast: bool = False
        load_and_broadcast_options: LoadAndBroadcastOptions = field(
            default_factory=LoadAndBroadcastOptions
        )

    saving: Saving = field(default_factory=Saving)
    loading: Loading = field(default_factory=Loading)


@dataclass(kw_only=True)
class CheckpointablesOptions(Group):
    """The handlers. By default, those that were registered when the context was made."""

    registry: CheckpointableHandlerRegistry = field(default_factory=local_registry)


@dataclass(kw_only=True)
class PathwaysOptions(Group):
    """Only None and `NO_DISPATCHER`, which mean plain JAX, are supported."""

    checkpointing_impl: CheckpointingImpl | None = None


@dataclass(kw_only=True)
class DeletionOptions(Group):
    """Where `training.Checkpointer` would move steps in place of deleting them."""

    @dataclass(kw_only=True)
    class GcsDeletionOptions(Group):
        todelete_full_path: str | None = None

    gcs_deletion_options: GcsDeletionOptions = field(default_factory=GcsDeletionOptions)


@dataclass(kw_only=True)
class MemoryOptions(Group):
    """Limits in bytes on the working memory of saves and loads, and where a save copies first."""

    write_concurrent_bytes: int | None = None
    read_concurrent_bytes: int | None = None
    transfer_concurrent_bytes: int | None = None
    regulator_options: Any = None
    expected_surge_bytes: int | float | None = None
    is_prioritized_key_fn: Callable[..., bool] | None = None
    serialization_status_callback: Any = None
    deepcopy_host_arrays: bool = True
    copy_device_arrays_for_async_transfer: bool = False


@dataclass(kw_only=True)
class SafetensorsOptions(Group):
    """The sizes of Orbax's reads. Shardkeep plans its own."""

    max_over_read_ratio: float | None = None
    read_chunk_bytes: int | None = None


class CheckpointLayout(enum.Enum):
    """The format that a load expects."""

    ORBAX = "orbax"
    SAFETENSORS = "safetensors"
    AUTO = "auto"
