"""The names of a run's steps, and ways to find them."""

from shardkeep.orbax._run.listing import (
    TMP_DIR_SUFFIX as TMP_DIR_SUFFIX,
    all_temporary_paths as all_temporary_paths,
    any_checkpoint_step as any_checkpoint_step,
    checkpoint_steps as checkpoint_steps,
    checkpoint_steps_paths as checkpoint_steps_paths,
    is_path_finalized as is_path_finalized,
    is_path_temporary as is_path_temporary,
    step_from_checkpoint_name as step_from_checkpoint_name,
    tmp_checkpoints as tmp_checkpoints,
)
from shardkeep.orbax._run.names import (
    Metadata as Metadata,
    NameFormat as NameFormat,
    build_step_path as build_step_path,
    composite_name_format as composite_name_format,
    find_step_path as find_step_path,
    get_save_directory as get_save_directory,
    latest_step_metadata as latest_step_metadata,
    maybe_find_step_metadata as maybe_find_step_metadata,
    standard_name_format as standard_name_format,
    step_prefix_with_underscore as step_prefix_with_underscore,
)

# The names that these calls had before.
is_checkpoint_finalized = is_path_finalized
is_tmp_checkpoint = is_path_temporary
