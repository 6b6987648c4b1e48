"""The processes of a job, under Orbax's names."""

from shardkeep.multihost import is_primary_host, process_count, process_index, reached_preemption
from shardkeep.orbax._multihost import (
    broadcast_one_to_all,
    is_jax_distributed_client_initialized,
    is_pathways_backend,
    sync_global_processes,
)
from shardkeep.orbax._uncovered import uncovered

__all__ = [
    "broadcast_one_to_all",
    "is_jax_distributed_client_initialized",
    "is_pathways_backend",
    "is_primary_host",
    "process_count",
    "process_index",
    "reached_preemption",
    "sync_global_processes",
]

__getattr__ = uncovered(__name__)
