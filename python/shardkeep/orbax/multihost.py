"""The processes of a job, under Orbax's names."""

from shardkeep.multihost import (
    is_primary_host as is_primary_host,
    process_count as process_count,
    process_index as process_index,
    reached_preemption as reached_preemption,
)
from shardkeep.orbax._multihost import (
    broadcast_one_to_all as broadcast_one_to_all,
    is_jax_distributed_client_initialized as is_jax_distributed_client_initialized,
    is_pathways_backend as is_pathways_backend,
    sync_global_processes as sync_global_processes,
)
