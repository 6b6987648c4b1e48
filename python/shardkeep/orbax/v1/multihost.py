"""The processes of a job, under the names of Orbax's v1."""

import asyncio
import functools
import time
from collections.abc import Collection

import jax

from shardkeep import _jax_private
from shardkeep.multihost import is_primary_host, process_count, process_index
from shardkeep.orbax._multihost import BARRIER_EVENT, is_pathways_backend

__all__ = [
    "is_pathways_backend",
    "is_primary_host",
    "process_count",
    "process_index",
    "sync_global_processes",
]


async def sync_global_processes(
    key: str,
    *,
    operation_id: str,
    timeout: int | None = None,
    processes: Collection[int] | None = None,
    record_event_name: str = BARRIER_EVENT,
) -> None:
    """Returns once all processes have reached the barrier of this name.

    Barriers are told apart by name and not by order, so a handler may use one in the background.

    Args:
        key: The barrier's name.
        operation_id: What sets this use of the name apart from others.
        timeout: Seconds to wait, by default 300.
        processes: The indices of the processes that take part. By default, all.
        record_event_name: The `jax.monitoring` event under which the wait is recorded.

    Raises:
        ValueError: This process is not among `processes`.
    """
    state = _jax_private.distributed_state()
    if state is None:
        return
    if processes is not None and process_index() not in processes:
        raise ValueError(f"process {process_index()} is not among {sorted(processes)}")
    began = time.monotonic()
    wait = functools.partial(
        state.client.wait_at_barrier,
        f"shardkeep/barrier/{operation_id}/{key}",
        int((timeout or 300) * 1000),
        process_ids=None if processes is None else sorted(processes),
    )
    await asyncio.to_thread(wait)
    jax.monitoring.record_event_duration_secs(record_event_name, time.monotonic() - began)
