//! The numbered steps in the folder of a training run.

mod deletion;
mod fresh;
mod listing;
mod names;
mod orbax;
mod removal;
mod standing;

pub use deletion::{Deletion, delete_any, plan_rollback};
pub use fresh::ensure_fresh;
pub use listing::{
    Step, StepState, find_step, is_taken, list_plain_steps, list_steps, step_state, summarize_steps,
};
pub use names::{plain_step_number, step_name};
pub use orbax::{
    FolderState, StepNotes, copy_folder, delete_folder, folder_states, move_folder, read_step_notes,
};
pub use removal::{reclaim_steps, set_aside};
pub use standing::{Standing, read_standings, retire_step};
