"""Every use of a private JAX name. Each is looked up when needed, so that `import` cannot break."""

import contextlib
import functools
import os
import sys
from collections.abc import Hashable, Iterator
from typing import Any

# In a forked child: its parent's connection to the coordinator, which is not its own to use.
_inherited: Any = None
# In a forked child: whether JAX's devices, and the job that they belong to, are its parent's.
_has_inherited_backends = False


def _extension() -> Any:
    """jaxlib's compiled module, which has had two names. JAX must have been imported."""
    return sys.modules.get("jaxlib._jax") or sys.modules["jaxlib.xla_extension"]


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
        capsules = list(map(_extension().buffer_to_dlpack_managed_tensor, shards))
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
    if not devices:
        # Older releases allow an array with no local shard only on request, and check that later.
        return None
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
    return None if mesh is None or mesh.empty else mesh


@contextlib.contextmanager
def _set_in_thread(name: str, value: Any) -> Iterator[None]:
    setting = getattr(sys.modules["jax._src.config"], name)
    before = setting.swap_local(value)
    try:
        yield
    finally:
        setting.set_local(before)


@contextlib.contextmanager
def set_mesh(mesh: Any) -> Iterator[None]:
    """For a JAX with no public way: sets this thread's mesh, which may be None."""
    from jax._src.mesh import empty_abstract_mesh

    abstract = empty_abstract_mesh if mesh is None else mesh.abstract_mesh
    with (
        _set_in_thread("abstract_mesh_context_manager", abstract),
        _set_in_thread("device_context", mesh),
    ):
        yield


class _KeyedMetadata(dict[str, Any]):
    """The metadata that JAX attaches to operations, with a key that only comparisons see.

    It stands for JAX's `XlaMetadata`, and for the dict in that, which a nested context copies.
    """

    def __init__(self, metadata: dict[str, Any], key: Hashable) -> None:
        super().__init__(metadata)
        self._key = key

    @property
    def val(self) -> "_KeyedMetadata":
        return self

    def __bool__(self) -> bool:
        """JAX fails on metadata that is neither None nor true."""
        return True

    def copy(self) -> "_KeyedMetadata":
        return _KeyedMetadata(self, self._key)

    def __eq__(self, other: object) -> bool:
        is_same_key = isinstance(other, _KeyedMetadata) and self._key == other._key
        return is_same_key and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self._key)


def key_caches_on(key: Hashable) -> contextlib.AbstractContextManager[None]:
    """For a JAX with no public way: a context in which `key` is part of the keys of its caches.

    Those keys include the metadata for operations. The key itself reaches no compiled program.
    """
    name = "xla_metadata_context_manager"
    current = getattr(sys.modules["jax._src.config"], name).value
    return _set_in_thread(name, _KeyedMetadata({} if current is None else current.val, key))


def bind_collectives_to_loopback() -> None:
    """Starts the backends. JAX would bind CPU collectives to the address of the host's name."""
    from jax._src import xla_bridge

    jaxlib = _extension()
    make = jaxlib.make_gloo_tcp_collectives
    jaxlib.make_gloo_tcp_collectives = lambda **options: make(**options | {"hostname": "127.0.0.1"})
    xla_bridge.backends()
