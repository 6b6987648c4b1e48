"""Orbax's calls on the processes of a job, where they differ from `shardkeep.multihost`'s."""

import time
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np
from jax.extend import backend

from shardkeep import _jax_private, multihost
from shardkeep.orbax._uncovered import refuse

BARRIER_EVENT = "/jax/checkpoint/sync_global_devices_duration_sec"
_TIMEOUT = 1200


def is_jax_distributed_client_initialized() -> bool:
    """Returns whether this process has joined a `jax.distributed` job."""
    return _jax_private.distributed_state() is not None


def is_pathways_backend() -> bool:
    """Returns whether JAX runs on Pathways, which Shardkeep does not support."""
    return "pathways" in backend.get_backend().runtime_type


def sync_global_processes(
    name: str,
    *,
    timeout: int | None = None,
    processes: Collection[int] | None = None,
    barrier_sync_fn: Callable[..., None] | None = None,
    record_event_name: str = BARRIER_EVENT,
) -> None:
    """Returns once all processes have made this call.

    Args:
        name: The barrier's name, which must be the same in all of them.
        timeout: Seconds to wait, by default 1200.
        processes: The indices of the processes that take part. By default, all.
        barrier_sync_fn: Not supported: the barrier is Shardkeep's, which notices a dead process.
        record_event_name: The `jax.monitoring` event under which the wait is recorded.

    Raises:
        PeerError: Another process died, or did not come in time.
    """
    if barrier_sync_fn is not None:
        refuse("`barrier_sync_fn`", "Barriers go through JAX's coordinator.")
    began = time.monotonic()
    multihost.sync_global_processes(name, processes, timeout=timeout or _TIMEOUT)
    if record_event_name != BARRIER_EVENT:
        jax.monitoring.record_event_duration_secs(record_event_name, time.monotonic() - began)


def broadcast_one_to_all(in_tree: Any, is_source: bool | None = None) -> Any:
    """Sends a tree from one process to all.

    Args:
        in_tree: Arrays and numbers, of the same structure in every process.
        is_source: Whether this process sends. By default, process 0 does.

    Returns:
        The source's tree, as NumPy arrays.
    """
    return jax.tree.map(np.asarray, multihost.broadcast_one_to_all(in_tree, is_source))


def fully_replicated_host_local_array_to_global_array(arr: jax.Array) -> jax.Array:
    """Joins the equal copies of an array on every process's devices into one global array.

    Args:
        arr: An array with a whole copy on each local device, or such a result of `jax.pmap`.

    Returns:
        The value, without `pmap`'s leading axis, replicated on all devices of the job.

    Raises:
        ValueError: Some local device has no copy.
    """
    copies = [shard.data for shard in arr.addressable_shards]
    if copies[0].shape != arr.shape:
        copies = [copy.reshape(arr.shape[1:]) for copy in copies]
    shape = copies[0].shape
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    sharding = jax.NamedSharding(
        mesh, jax.sharding.PartitionSpec(None) if shape else jax.sharding.PartitionSpec()
    )
    return jax.make_array_from_single_device_arrays(shape, sharding, copies)
