"""Helpers for programs that restore checkpoints."""

from shardkeep.orbax._run.following import (
    checkpoints_iterator as checkpoints_iterator,
    get_snapshot_dir_from_step_dir as get_snapshot_dir_from_step_dir,
    wait_for_new_checkpoint as wait_for_new_checkpoint,
)
from shardkeep.orbax._trees.leaf_args import construct_restore_args as construct_restore_args
