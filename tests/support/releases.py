"""What tests need of JAX, under one name for all its supported releases, and what some lack."""

import contextlib
import importlib

import jax
import jax.experimental.layout as layouts
import numpy as np
import pytest
from jax._src import config, monitoring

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
reshard = (
    getattr(jax.sharding, "reshard", None)
    or importlib.import_module("jax.experimental.shard").reshard
)
unregister_duration_listener = (
    getattr(jax.monitoring, "unregister_event_duration_listener", None)
    or monitoring._unregister_event_duration_listener_by_callback
)


def major_to_minor(array):
    found = array.format if hasattr(array, "format") else array.layout
    return (getattr(found, "device_local_layout", None) or found.layout).major_to_minor


def arrays_without_local_shards():
    """A context that allows them, which older releases do only on request."""
    allow = getattr(config, "enable_empty_arrays", None)
    return contextlib.nullcontext() if allow is None else allow(True)


def has_pinned_memory():
    return "pinned_host" in [memory.kind for memory in jax.devices()[0].addressable_memories()]


def offloaded(sharding):
    """`sharding` in host memory. In older releases, a CPU device has no other kind."""
    return sharding.with_memory_kind("pinned_host") if has_pinned_memory() else sharding


def need_recoverability():
    if "jax_enable_recoverability" not in jax.config.values:
        pytest.skip("this JAX has no jax_enable_recoverability")


def need_nnx_pytrees():
    from flax import nnx

    if jax.tree_util.all_leaves([nnx.Linear(1, 1, rngs=nnx.Rngs(0))]):
        pytest.skip("this Flax's modules and variables are not pytrees")


def need_dtypes(*names):
    if lacking := [name for name in names if name not in np.sctypeDict]:
        pytest.skip(f"this ml_dtypes has no {lacking[0]}")


def need_pinned_memory():
    if not has_pinned_memory():
        pytest.skip("this JAX's CPU devices have no pinned_host memory")
