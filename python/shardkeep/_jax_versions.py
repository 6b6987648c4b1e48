"""What differs between the releases of JAX that Shardkeep supports.

Where one spelling works in all of them, such as `jax.sharding.PartitionSpec`, the package uses
that and needs nothing from here.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from shardkeep import _jax_private
from shardkeep._errors import UnsupportedError

OLDEST = (0, 5, 3)
# Before this release, `jax.set_mesh` is missing or may refuse None.
_UNSETS_MESH = (0, 10, 2)

Setting: TypeAlias = contextlib.AbstractContextManager[Any]


@functools.cache
def supported_jax() -> Any:
    """Imports JAX, and raises if it is too old. Programs with only NumPy arrays never call this."""
    jax = importlib.import_module("jax")
    if jax.__version_info__ < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        raise UnsupportedError(
            f"Shardkeep needs JAX {oldest} or later, and this is JAX {jax.__version__}."
            f" Run pip install 'jax>={oldest}'."
        )
    return jax


def set_mesh(mesh: Any) -> Setting:
    """A context in which `mesh` is this thread's mesh. With None it has none."""
    jax = supported_jax()
    is_public = jax.__version_info__ >= _UNSETS_MESH
    setting: Setting = jax.set_mesh(mesh) if is_public else _jax_private.set_mesh(mesh)
    return setting


def enable_x64(is_enabled: bool) -> Setting:
    """As `jax.enable_x64`."""
    jax = supported_jax()
    home = jax if hasattr(jax, "enable_x64") else importlib.import_module("jax.experimental")
    setting: Setting = home.enable_x64(is_enabled)
    return setting


def make_cache_key() -> Callable[[Hashable], Setting]:
    """As `jax.make_user_context`: makes contexts on whose value JAX keys its caches."""
    jax = supported_jax()
    if not hasattr(jax, "make_user_context"):
        return _jax_private.key_caches_on
    setting: Callable[[Hashable], Setting] = jax.make_user_context(None)
    return setting


def unchecked_shard_map(function: Any, mesh: Any, in_specs: Any, out_specs: Any) -> Any:
    """A `shard_map` that does not try to prove that its results are replicated."""
    jax = supported_jax()
    options = {"mesh": mesh, "in_specs": in_specs, "out_specs": out_specs}
    if hasattr(jax, "shard_map"):
        return jax.shard_map(function, check_vma=False, **options)
    experimental = importlib.import_module("jax.experimental.shard_map")
    return experimental.shard_map(function, check_rep=False, **options)


def sharded_like(tracer: Any, other: Any) -> Any:
    """`tracer`, cut as `other` is along the explicit axes of this thread's mesh, if it has any."""
    module = supported_jax().sharding
    if module.AxisType.Explicit not in module.get_abstract_mesh().axis_types:
        return tracer
    home = (
        module if hasattr(module, "reshard") else importlib.import_module("jax.experimental.shard")
    )
    return home.reshard(tracer, other.aval.sharding.spec)


def single_device_sharding(device: Any, memory_kind: str | None = None) -> Any:
    module = supported_jax().sharding
    make = getattr(module, "make_single_device_sharding", None) or module.SingleDeviceSharding
    return make(device, memory_kind=memory_kind)


def memory_kind(sharding: Any) -> str | None:
    """The sharding's kind of memory. Older releases call a CPU device's own "unpinned_host"."""
    kind: str | None = getattr(sharding, "memory_kind", None)
    if kind != "unpinned_host":
        return kind
    if isinstance(getattr(sharding, "mesh", None), supported_jax().sharding.AbstractMesh):
        return kind
    device = next(iter(sharding.addressable_devices), None)
    return "device" if device is not None and device.default_memory().kind == kind else kind


def make_format(layout: Any, sharding: Any) -> Any:
    """A `Format`. Older releases call it a `Layout`, and a layout a `DeviceLocalLayout`."""
    module = importlib.import_module("jax.experimental.layout")
    return (getattr(module, "Format", None) or module.Layout)(layout, sharding)


def format_of(array: Any) -> Any:
    """The `Format` of an array, which may be abstract, or None for anything else."""
    for name in ("format", "layout"):
        if hasattr(found := getattr(array, name, None), "sharding"):
            return found
    return None


def layout_in(array_format: Any) -> Any:
    """The layout in a `Format`, or None for anything else."""
    for name in ("layout", "device_local_layout"):
        found = getattr(array_format, name, None)
        # In older releases, an array's `layout` is its `Format`.
        if found is not None and not hasattr(found, "sharding"):
            return found
    return None


def layout_of(array: Any) -> Any:
    """The layout of an array, which may be abstract, or None if it has none."""
    return layout_in(format_of(array))


def has_counters(client: Any) -> bool:
    """Whether the coordinator's client can add to a number."""
    return hasattr(client, "key_value_increment")
