"""The names of a run's steps, and ways to find them."""

from shardkeep.orbax._run.listing import (
    all_temporary_paths,
    any_checkpoint_step,
    checkpoint_steps,
    checkpoint_steps_paths,
    is_path_finalized,
    is_path_temporary,
    step_from_checkpoint_name,
    tmp_checkpoints,
)
from shardkeep.orbax._run.names import (
    Metadata,
    NameFormat,
    build_step_path,
    composite_name_format,
    find_step_path,
    get_save_directory,
    latest_step_metadata,
    maybe_find_step_metadata,
    standard_name_format,
    step_prefix_with_underscore,
)
from shardkeep.orbax._uncovered import uncovered
from shardkeep.orbax._write import TEMPORARY_SUFFIX as TMP_DIR_SUFFIX

# The names that these calls had before.
is_checkpoint_finalized = is_path_finalized
is_tmp_checkpoint = is_path_temporary

__all__ = [
    "TMP_DIR_SUFFIX",
    "Metadata",
    "NameFormat",
    "all_temporary_paths",
    "any_checkpoint_step",
    "build_step_path",
    "checkpoint_steps",
    "checkpoint_steps_paths",
    "composite_name_format",
    "find_step_path",
    "get_save_directory",
    "is_checkpoint_finalized",
    "is_path_finalized",
    "is_path_temporary",
    "is_tmp_checkpoint",
    "latest_step_metadata",
    "maybe_find_step_metadata",
    "standard_name_format",
    "step_from_checkpoint_name",
    "step_prefix_with_underscore",
    "tmp_checkpoints",
]

__getattr__ = uncovered(__name__)
