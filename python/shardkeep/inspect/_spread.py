"""Which devices hold which shards of an array, also while it is traced or has no devices."""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from shardkeep import _jax_versions
from shardkeep._devices import partition_specs
from shardkeep._devices.placement import place
from shardkeep._display import tables
from shardkeep._tree import pytrees

# Longer lists of devices are written as ranges.
_MOST_LISTED = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Spread:
    # The number of shards along each axis.
    cuts: tuple[int, ...]
    # "CPU", or "device" on an abstract mesh, whose devices are numbered by position.
    platform: str
    # The devices of each shard, in row-major order.
    ids: tuple[tuple[int, ...], ...]

    @property
    def is_cut(self) -> bool:
        return len(self.ids) > 1

    @property
    def is_replicated(self) -> bool:
        return not self.is_cut and len(self.ids[0]) > 1

    def holders(self, position: tuple[int, ...]) -> str:
        ids = self.ids[np.ravel_multi_index(position, self.cuts)]
        listed = ",".join(map(str, ids)) if len(ids) <= _MOST_LISTED else shorten(ids)
        return f"{self.platform} {listed}"


def shorten(ids: Collection[int]) -> str:
    parts = tables.runs(ids).split(",")
    if len(parts) > _MOST_LISTED:
        return f"{parts[0]},{parts[1]},…,{parts[-1]} ({len(ids)} in all)"
    return ",".join(parts)


@functools.lru_cache(maxsize=256)
def spread(sharding: Any, rank: int) -> Spread:
    """How `sharding` spreads any array of this rank, even one that the compiler has to pad."""
    jax = _jax_versions.supported_jax()
    if isinstance(mesh := getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        cuts = partition_specs.cuts(sharding.spec, mesh.shape, rank)
        axes = partition_specs.axes(sharding.spec)
        used = [mesh.axis_names.index(name) for names in axes for name in names]
        numbers = np.arange(mesh.size).reshape(mesh.axis_sizes)
        table = np.moveaxis(numbers, used, range(len(used))).reshape(math.prod(cuts), -1)
        return Spread(cuts, "device", tuple(map(tuple, table.tolist())))
    placement, _ = place(sharding, (sharding.num_devices,) * rank)
    return Spread(
        (*placement.grid, *[1] * rank)[:rank],
        placement.devices[0][0].platform.upper(),
        tuple(tuple(sorted(device.id for device in group)) for group in placement.devices),
    )


def span(length: int, parts: int, index: int) -> str:
    """The slice of an axis that one shard has."""
    step = -(-length // parts)
    return f"{min(index * step, length)}:{min((index + 1) * step, length)}"


def is_tracer(array: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(array, jax.core.Tracer)


def is_concrete(array: Any) -> bool:
    return pytrees.is_jax_array(array) and not is_tracer(array)


def is_numpy(array: Any) -> bool:
    return isinstance(array, np.ndarray | np.generic)


def is_key(array: Any) -> bool:
    import jax

    return jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key)


def known_sharding(array: Any) -> Any:
    """The sharding as far as it is known with no compiler, or None."""
    if is_tracer(array):
        import jax

        concrete = array.to_concrete_value()
        array = concrete if isinstance(concrete, jax.Array) else jax.typeof(array)
    sharding = getattr(array, "sharding", None)
    if (mesh := getattr(sharding, "mesh", None)) is None:
        return sharding if hasattr(sharding, "device_set") else None
    # The type of an array says nothing about the axes that are left to the compiler.
    is_type = type(array).__name__ == "ShapedArray"
    return None if mesh.empty or (is_type and not _axes_of_type(mesh, "Explicit")) else sharding


def manual_axes(array: Any) -> tuple[Any, ...]:
    """The mesh axes of the `shard_map` that `array` is in."""
    if not is_tracer(array):
        return ()
    import jax

    return _axes_of_type(jax.sharding.get_abstract_mesh(), "Manual")


def _axes_of_type(mesh: Any, name: str) -> tuple[Any, ...]:
    pairs = zip(mesh.axis_names, mesh.axis_types, strict=True)
    return tuple(axis for axis, kind in pairs if kind.name == name)


def when_known(array: Any, report: Callable[[tuple[int, ...], Any], None]) -> None:
    """Calls `report(shape, sharding)`: now, or for a traced array once the compiler has chosen.

    Under `vmap` the shape has the batch axes in front, since the sharding has them too.
    """
    if not is_tracer(array) or manual_axes(array) or array.to_concrete_value() is not None:
        report(tuple(array.shape), known_sharding(array))
    else:
        _ask_compiler(array, report)


def _ask_compiler(array: Any, report: Callable[[tuple[int, ...], Any], None]) -> None:
    import jax

    @jax.custom_batching.custom_vmap
    def probe(value: Any) -> None:
        jax.debug.inspect_array_sharding(value, callback=functools.partial(report, value.shape))

    @probe.def_vmap
    def probe_batch(_size: int, _is_batched: Any, batch: Any) -> Any:
        _ask_compiler(batch, report)
        return None, None

    probe(jax.lax.stop_gradient(array))
