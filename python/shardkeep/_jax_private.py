"""Every use of a private JAX name. Each is looked up when needed, so that `import` cannot break."""

import functools
import importlib
import os
import sys
from typing import Any

# In a forked child: its parent's connection to the coordinator, which is not its own to use.
_inherited: Any = None
# In a forked child: whether JAX's devices, and the job that they belong to, are its parent's.
_has_inherited_backends = False


def distributed_state() -> Any:
    """The state of `jax.distributed`, or None outside a job. It does not start JAX's backends."""
    module = sys.modules.get("jax._src.distributed")
    client = module and module.global_state.client
    return module.global_state if module and client not in (None, _inherited) else None


def _leave_the_job() -> None:
    global _inherited, _has_inherited_backends
    _has_inherited_backends = has_started_backends()
    if state := distributed_state():
        _inherited = state.client


os.register_at_fork(after_in_child=_leave_the_job)


def has_started_backends() -> bool:
    """Whether JAX has looked for its devices, which it does before it compiles anything."""
    # `backends_are_initialized` takes a lock, which a thread of a forked child's parent may hold.
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


def has_own_backends() -> bool:
    """Whether this process, and not one that it was forked from, has started JAX's backends."""
    return has_started_backends() and not _has_inherited_backends


def reached_preemption(step: int) -> bool:
    """As `multihost_utils.reached_preemption_sync_point`, but False where no notice can come."""
    state = distributed_state()
    manager = state and state.preemption_sync_manager
    return manager is not None and bool(manager.reached_sync_point(step))


def has_preemption_notice() -> bool:
    """Whether any process has told JAX's preemption service to stop the job. It takes a request."""
    state = distributed_state()
    try:
        return bool(state and state.client.key_value_try_get_bytes("RECEIVED_PREEMPTION_NOTICE"))
    except RuntimeError:
        return False


def is_recoverable() -> bool:
    """Whether the job goes on when one of its processes dies."""
    jax = sys.modules.get("jax")
    return jax is not None and bool(jax.config.values.get("jax_enable_recoverability"))


def weakly_typed(array: Any) -> Any:
    """The same buffers, weakly typed."""
    aval = array.aval.update(weak_type=True)
    return type(array)(aval, array.sharding, array._arrays, committed=array.committed)


def fresh_shards(array: Any) -> list[Any] | None:
    """New single-device arrays on the buffers of `array`, or None if this JAX has no such way.

    `addressable_shards` takes twice as long, and leaves 3 KiB for each shard on the user's array.
    """
    try:
        shards: list[Any] = array._rewrap_with_aval_and_sharding(array.aval, array.sharding)._arrays
    except (AttributeError, TypeError):
        return None
    return shards


def dlpack_capsules(shards: list[Any]) -> list[Any] | None:
    """A capsule for each single-device array once it is ready, or None if this JAX has no such way.

    `np.asarray` takes a little longer, and six times as long for a dtype such as bfloat16.
    """
    try:
        capsules = list(map(sys.modules["jaxlib._jax"].buffer_to_dlpack_managed_tensor, shards))
    except (AttributeError, KeyError, TypeError, RuntimeError):
        return None
    # DLPack's versioned capsules have another name and another layout.
    return capsules if capsules and '"dltensor"' in repr(capsules[0]) else None


def put_shards(
    buffers: list[Any], devices: list[Any], shape: tuple[int, ...], dtype: Any, sharding: Any
) -> Any:
    """The array with a buffer on each local device, or None if this JAX has no such way.

    It is the last step of `jax.make_array_from_callback`, without the checks of each shard.
    """
    try:
        put = sys.modules["jax._src.lib"].xla_client.batched_device_put
        return put(_abstract_value(shape, dtype, sharding), sharding, buffers, devices, True)
    except (AttributeError, KeyError, TypeError):
        return None


@functools.lru_cache(maxsize=4096)
def _abstract_value(shape: tuple[int, ...], dtype: Any, sharding: Any) -> Any:
    core = sys.modules["jax._src.core"]
    return core.update_aval_with_sharding(core.ShapedArray(shape, dtype), sharding)


def key_implementation(dtype: Any) -> tuple[Any, str, tuple[int, ...]]:
    """For a PRNG key dtype: what `wrap_key_data` takes, its name, and the shape of a key's data."""
    return dtype._impl, dtype._impl.name, tuple(dtype._impl.key_shape)


def concrete_mesh() -> Any:
    """The mesh of `jax.set_mesh`, or None."""
    from jax._src.mesh import get_concrete_mesh

    mesh = get_concrete_mesh()
    return None if mesh.empty else mesh


def bind_collectives_to_loopback() -> None:
    """Starts the backends. JAX would bind CPU collectives to the address of the host's name."""
    from jax._src import xla_bridge

    jaxlib: Any = importlib.import_module("jaxlib._jax")
    make = jaxlib.make_gloo_tcp_collectives
    jaxlib.make_gloo_tcp_collectives = lambda **options: make(**options | {"hostname": "127.0.0.1"})
    xla_bridge.backends()
