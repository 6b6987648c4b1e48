"""What tests need of JAX, under one name for all its supported releases, and what some lack."""

import importlib

import jax
import jax.experimental.layout as layouts
import pytest
from jax._src import monitoring

Format = getattr(layouts, "Format", None) or layouts.Layout
Layout = getattr(layouts, "DeviceLocalLayout", None) or layouts.Layout
set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh
enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64
on_one_device = (
    getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
)
shard_map = (
    getattr(jax, "shard_map", None)
    or importlib.import_module("jax.experimental.shard_map").shard_map
)
unregister_duration_listener = (
    getattr(jax.monitoring, "unregister_event_duration_listener", None)
    or monitoring._unregister_event_duration_listener_by_callback
)


def major_to_minor(array):
    found = array.format if hasattr(array, "format") else array.layout
    return (getattr(found, "device_local_layout", None) or found.layout).major_to_minor


def has_pinned_memory():
    return "pinned_host" in [memory.kind for memory in jax.devices()[0].addressable_memories()]


def need_pinned_memory():
    if not has_pinned_memory():
        pytest.skip("this JAX's CPU devices have no pinned_host memory")
