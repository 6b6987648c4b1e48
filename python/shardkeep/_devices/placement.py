"""Where a sharding puts the shards of an array: on which devices, and in which processes."""

import dataclasses
import functools
import math
from typing import Any

from shardkeep._devices import platforms
from shardkeep._devices.boxes import Box


@dataclasses.dataclass(frozen=True, eq=False)
class Placement:
    """Shards are numbered in row-major order. Arrays of many shapes share one placement."""

    # Shards along each leading axis.
    grid: tuple[int, ...]
    # For each shard, the devices that have it, and the processes.
    devices: tuple[tuple[Any, ...], ...]
    holders: tuple[tuple[int, ...], ...]
    # The shard on each of this process's devices, in the order in which JAX keeps their buffers.
    local: dict[Any, int]
    # Whether the devices' memory is their own process's.
    on_host: bool

    @functools.cached_property
    def local_holders(self) -> dict[int, list[Any]]:
        """For each shard that this process has, those of its devices that have it."""
        holders: dict[int, list[Any]] = {}
        for device, number in self.local.items():
            holders.setdefault(number, []).append(device)
        return holders

    @functools.cached_property
    def positions(self) -> dict[int, int]:
        """For each shard that this process has, the position in `local` of one of its copies."""
        return {number: position for position, number in enumerate(self.local.values())}

    @functools.cached_property
    def has_all_shards(self) -> bool:
        """Whether this process has every shard."""
        return len(self.positions) == len(self.devices)


@functools.lru_cache(maxsize=4096)
def place(sharding: Any, shape: tuple[int, ...]) -> tuple[Placement, dict[int, Box]]:
    """The placement of an array, and the box of each shard that this process has."""
    shard = sharding.shard_shape(shape)
    # An array with as many rows as devices shows the cuts even where `shape` has an empty axis.
    count = len(sharding.device_set)
    cuts_per_axis = tuple(count // n for n in sharding.shard_shape((count,) * len(shape)))
    placement = _place_grid(sharding, cuts_per_axis)
    boxes = {}
    for number in placement.local.values():
        start = [0] * len(shape)
        rest = number
        for axis, cuts in reversed(list(enumerate(placement.grid))):
            rest, position = divmod(rest, cuts)
            start[axis] = position * shard[axis]
        boxes[number] = Box(tuple(start), shard)
    return placement, boxes


@functools.lru_cache(maxsize=256)
def _place_grid(sharding: Any, grid: tuple[int, ...]) -> Placement:
    """The walk over all devices, done once for a sharding and not once for each shape."""
    devices: list[list[Any]] = [[] for _ in range(math.prod(grid))]
    local = {}
    addressable = sharding.addressable_devices
    for device, index in sharding.devices_indices_map(grid).items():
        number = 0
        for part, cuts in zip(index, grid, strict=True):
            number = number * cuts + (part.start or 0)
        devices[number].append(device)
        if device in addressable:
            local[device] = number
    while grid[-1:] == (1,):
        grid = grid[:-1]
    return Placement(
        grid,
        tuple(map(tuple, devices)),
        tuple(tuple(sorted({device.process_index for device in group})) for group in devices),
        local,
        platforms.is_host(devices[0][0]),
    )
