"""The functions of Orbax's module of this name that programs use."""

import time

import jax

from shardkeep.multihost import (
    is_primary_host as is_primary_host,
    reached_preemption as reached_preemption,
)
from shardkeep.orbax._multihost import (
    broadcast_one_to_all as broadcast_one_to_all,
    fully_replicated_host_local_array_to_global_array as fully_replicated_host_local_array_to_global_array,  # noqa: E501
    sync_global_processes as sync_global_processes,
)
from shardkeep.orbax._trees.flattening import (
    deserialize_tree as deserialize_tree,
    from_flat_dict as from_flat_dict,
    serialize_tree as serialize_tree,
    to_flat_dict as to_flat_dict,
)
from shardkeep.orbax._trees.leaf_args import to_shape_dtype_struct as to_shape_dtype_struct
from shardkeep.orbax.path.step import (
    TMP_DIR_SUFFIX as TMP_DIR_SUFFIX,
    any_checkpoint_step as any_checkpoint_step,
    checkpoint_steps as checkpoint_steps,
    checkpoint_steps_paths as checkpoint_steps_paths,
    get_save_directory as get_save_directory,
    is_checkpoint_finalized as is_checkpoint_finalized,
    is_tmp_checkpoint as is_tmp_checkpoint,
    step_from_checkpoint_name as step_from_checkpoint_name,
)

_last_start = time.time()


def record_saved_duration(checkpoint_start_time: float) -> None:
    """Reports to `jax.monitoring` how long after the one before it a save began.

    Args:
        checkpoint_start_time: When it began, as `time.time` gives it.
    """
    global _last_start
    event = "/jax/checkpoint/write/duration_since_last_checkpoint_secs"
    jax.monitoring.record_event_duration_secs(event, checkpoint_start_time - _last_start)
    _last_start = checkpoint_start_time
