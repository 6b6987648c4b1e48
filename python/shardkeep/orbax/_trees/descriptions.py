"""The classes that describe a leaf, a tree, a step and a run."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import jax
from jax import tree_util

from shardkeep.orbax._paths import Path


@dataclasses.dataclass
class Metadata:
    """Describes a leaf. Two compare equal whatever their names and folders.

    Attributes:
        name: The leaf's keys, joined by dots.
        directory: The folder of its tree.
    """

    name: str = dataclasses.field(compare=False)
    directory: Path | None = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class StorageMetadata:
    """The shape of an array's stored chunks, and that of the parts in which it was written."""

    chunk_shape: tuple[int, ...] | None
    write_shape: tuple[int, ...] | None = None


@dataclasses.dataclass
class ArrayMetadata(Metadata):
    """Describes an array. `sharding` is None for one that was not a `jax.Array`."""

    shape: tuple[int, ...]
    sharding: Any
    dtype: Any
    storage: StorageMetadata | None = None

    @classmethod
    def from_shape_dtype_struct(
        cls, s: jax.ShapeDtypeStruct, name: str | None = None, directory: Path | None = None
    ) -> Self:
        """Describes the array that `s` stands for."""
        return cls(name or "", directory, s.shape, s.sharding, s.dtype)


@dataclasses.dataclass
class ScalarMetadata(ArrayMetadata):
    """Describes a number."""

    shape: tuple[int, ...] = ()
    sharding: Any = None
    dtype: Any = None


@dataclasses.dataclass
class StringMetadata(Metadata):
    """Describes a string."""


class _Indexable:
    """Older versions of Orbax returned a plain container, which programs still index."""

    def _container(self) -> Any:
        raise NotImplementedError

    def __getitem__(self, key: str | int) -> Any:
        return self._container()[key]

    def __contains__(self, key: object) -> bool:
        return key in self._container()

    def __len__(self) -> int:
        return len(self._container())

    def __iter__(self) -> Iterator[Any]:
        yield from self._container()

    def __bool__(self) -> bool:
        return True

    def get(self, key: str | int, default: Any = None) -> Any:
        try:
            return self[key]
        except LookupError:
            return default

    def keys(self) -> Any:
        return self._container().keys()

    def values(self) -> Any:
        return self._container().values()

    def items(self) -> Any:
        return self._container().items()


def _top_level(tree: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """The children of a tree's root with their keys. A lone leaf is its own only child."""
    pairs, structure = tree_util.tree_flatten_with_path(tree, is_leaf=lambda x: x is not tree)
    return [(path[0] if path else tree_util.GetAttrKey("tree"), x) for path, x in pairs], structure


@tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(kw_only=True)
class TreeMetadata(_Indexable):
    """Describes a tree. It can be indexed and mapped over as if it were `tree`.

    Attributes:
        tree: Dicts and lists with a `Metadata` for each leaf.
        custom_metadata: What was saved with the tree.
        use_zarr3: Whether the arrays are stored in version 3 of zarr.
    """

    tree: Any
    custom_metadata: Any = None
    use_zarr3: bool = False

    def _container(self) -> Any:
        return self.tree

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        children, structure = _top_level(self.tree)
        return children, (structure, self.custom_metadata, self.use_zarr3)

    @classmethod
    def tree_unflatten(cls, rest: Any, children: Any) -> Self:
        structure, custom, use_zarr3 = rest
        return cls(tree=structure.unflatten(children), custom_metadata=custom, use_zarr3=use_zarr3)


@dataclasses.dataclass
class SaveStepStatistics:
    """The times that Orbax may note about a save. Shardkeep's saves note none."""

    step: int | None = None
    event_type: str | None = "save"
    directory: str | None = None
    reached_preemption: bool | None = False
    preemption_received_at: float | None = None
    synchronous: bool | None = False
    wait_for_prev_start_time: float | None = None
    wait_for_prev_duration_secs: float | None = None
    time_between_consecutive_saves_sec: float | None = None
    checkpointer_blocking_start_time: float | None = None
    checkpointer_blocking_duration_secs: float | None = None
    get_old_steps_start_time: float | None = None
    get_old_steps_duration_secs: float | None = None
    checkpoint_manager_blocking_start_time: float | None = None
    checkpoint_manager_blocking_duration_secs: float | None = None


@dataclasses.dataclass
class StepMetadata(_Indexable):
    """Describes a checkpoint. It can be indexed as if it were `item_metadata`, but is no pytree.

    Attributes:
        item_handlers: The type string of its handler, or of each item's.
        item_metadata: What the handler says of its item, or a `Composite` of that for each.
        metrics: Those that a manager saved with it.
        performance_metrics: What Orbax noted about the save, if anything.
        init_timestamp_nsecs: When the save began.
        commit_timestamp_nsecs: When it was committed.
        custom_metadata: What was saved with it.
    """

    item_handlers: Any = None
    item_metadata: Any = None
    metrics: Any = dataclasses.field(default_factory=dict)
    performance_metrics: SaveStepStatistics = dataclasses.field(default_factory=SaveStepStatistics)
    init_timestamp_nsecs: int | None = None
    commit_timestamp_nsecs: int | None = None
    custom_metadata: Any = dataclasses.field(default_factory=dict)

    def _container(self) -> Any:
        return {} if self.item_metadata is None else self.item_metadata


@dataclasses.dataclass
class RootMetadata(_Indexable):
    """Describes a run. It can be indexed as if it were `custom_metadata`."""

    internal_metadata: dict[str, Any] | None = dataclasses.field(default_factory=dict)
    custom_metadata: dict[str, Any] | None = dataclasses.field(default_factory=dict)

    def _container(self) -> Any:
        return self.custom_metadata or {}


def bare(tree: Any) -> Any:
    """The tree inside a description, such as one that a program has mapped over."""
    if isinstance(tree, StepMetadata):
        tree = tree.item_metadata
    return tree.tree if isinstance(tree, TreeMetadata) else tree
