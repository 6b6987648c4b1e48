"""One process's tree in the engine's terms: its nodes, its arrays, and their layouts."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkeep._devices import partition_specs
from shardkeep._devices.boxes import Box
from shardkeep._devices.placement import Placement, place
from shardkeep._distributed.group import ProcessGroup, name_processes
from shardkeep._errors import MismatchError, UnsupportedError, abridge
from shardkeep._records import (
    ArraySpec,
    KeyRole,
    Layout,
    NodeKind,
    Objects,
    Role,
    SavedSharding,
)
from shardkeep._tree import child_names, dtypes, pytrees, sharing
from shardkeep._tree.hidden_arrays import IN_CALLABLE, HiddenArrays
from shardkeep._tree.leaves import Refusal, as_data, is_placeholder, stored_form
from shardkeep._tree.pytrees import Flattened, KeyPath, is_under, per_process_paths


@dataclasses.dataclass(slots=True)
class DeviceArray:
    """A JAX array to save, with its position in the specs and the region of each shard."""

    number: int
    array: Any
    placement: Placement
    boxes: dict[int, Box]
    # Whether other processes may write some of the shards that this one has.
    is_shared: bool


class _OutsideGroup(Exception):
    """An array has shards in processes that take no part in the save."""


class Contents:
    """What a save needs of a tree. Raises, naming the leaves, if some cannot be stored."""

    def __init__(self, tree: Any, group: ProcessGroup) -> None:
        self.specs: list[ArraySpec] = []
        self.layouts: list[Layout] = []
        self.host_arrays: list[tuple[int, NDArray[Any]]] = []
        self.device_arrays: list[DeviceArray] = []
        self._group = group
        self._layout_numbers: dict[Any, int] = {}
        self._refused: list[str] = []
        self._outside: list[str] = []
        flat = Flattened(tree, stored_form)
        self._private = per_process_paths(flat)
        self._hidden = HiddenArrays(flat)
        self.entries = flat.entries(self._store)
        self._refused += [f"{pytrees.name(path)}: {why}" for path, why in self._hidden.refusals()]
        if self._refused:
            raise UnsupportedError("\n  ".join(["cannot save the tree:", *abridge(self._refused)]))
        if self._outside:
            heading = "cannot save arrays that have shards outside `processes`:"
            raise MismatchError("\n  ".join([heading, *abridge(self._outside)]))
        self.objects = Objects(sharing.shared_names(flat), child_names.collect(flat))

    def _store(self, path: KeyPath, leaf: Any) -> tuple[NodeKind, Any]:
        try:
            if data := as_data(leaf):
                self._add(*data, is_under(path, self._private))
                return NodeKind.ARRAY, len(self.specs) - 1
            if callable(leaf) and self._hidden.are_in(leaf):
                raise Refusal(IN_CALLABLE)
        except _OutsideGroup as outside:
            self._outside.append(f"{pytrees.name(path)}: {outside}")
        except Refusal as refusal:
            self._refused.append(f"{pytrees.name(path)}: {refusal}")
        return (NodeKind.PLACEHOLDER, None) if is_placeholder(leaf) else (NodeKind.VALUE, leaf)

    def _add(self, array: Any, role: Role | KeyRole, private: bool) -> None:
        number = len(self.specs)
        owners = (self._group.position,) if private else range(self._group.size)
        if isinstance(array, np.ndarray):
            self.host_arrays.append((number, array))
            is_local = True
            layout = self._layout(None, None, owners)
        else:
            sharding = array.sharding
            is_local = array.is_fully_addressable
            if private and not is_local:
                raise Refusal("it spans processes, so it cannot be PerProcess")
            placement, boxes = place(sharding, array.shape)
            layout = self._layout(sharding, placement, owners if is_local else None)
            self.device_arrays.append(DeviceArray(number, array, placement, boxes, not is_local))
        dtype = dtypes.name_of(array.dtype)
        self.specs.append(ArraySpec(array.shape, dtype, role, layout, is_local and not private))

    def _layout(self, sharding: Any, placement: Placement | None, owners: Any) -> int:
        """The number of a layout. Each of `owners` has every shard. If None, `placement` says."""
        if (number := self._layout_numbers.get((placement, owners))) is None:
            groups = placement.holders if placement else ((),)
            if placement and owners is None:
                self._check_numbering(placement)
            groups = self._positions(groups) if owners is None else (tuple(owners),) * len(groups)
            number = self._layout_numbers[placement, owners] = len(self.layouts)
            # Every shard needs the same number of holders, so short lists repeat theirs.
            most = max(map(len, groups))
            holders = tuple(group[i * len(group) // most] for group in groups for i in range(most))
            grid = placement.grid if placement else ()
            self.layouts.append(Layout(grid, holders, _describe(sharding)))
        return number

    def _check_numbering(self, placement: Placement) -> None:
        """On a TPU pod, CPU devices may number the processes otherwise than the TPUs do."""
        for device, shard in placement.local.items():
            if self._group.rank not in placement.holders[shard]:
                raise Refusal(
                    f"its {device.platform} devices take this for process {device.process_index},"
                    f" but jax.process_index() is {self._group.rank}. Put it on the default"
                    ' devices, with memory_kind="pinned_host" to keep it in host memory.'
                )

    def _positions(self, holders: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
        """The holders of each shard, as the checkpoint numbers them."""
        if outsiders := self._group.outsiders(holders):
            raise _OutsideGroup(f"it has shards in {name_processes(outsiders)}")
        if self._group.is_whole_job:
            return holders
        return tuple(tuple(map(self._group.position_of, ranks)) for ranks in holders)


def _describe(sharding: Any) -> SavedSharding | None:
    if not hasattr(sharding, "spec"):
        return None
    axes = partition_specs.axes(sharding.spec)
    mesh = tuple((str(axis), size) for axis, size in sharding.mesh.shape.items())
    return SavedSharding(mesh, tuple(tuple(map(str, names)) for names in axes))
