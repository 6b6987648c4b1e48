//! The numbered steps in the folder of a training run.

mod deletion;
mod folders;
mod fresh;
mod listing;
mod names;
mod orbax;
mod removal;
mod standing;

pub use deletion::{Deletion, delete_any, plan_rollback};
pub(crate) use folders::finish_deletions;
pub use folders::{
    Cause, Entry, copy_folder, delete_folder, delete_step_folder, empty_folder, move_folder,
};
pub use fresh::{Finding, later_entries, other_weights};
pub use listing::{
    Step, StepState, find_step, is_taken, list_plain_steps, list_steps, list_steps_except,
    step_above, step_state, summarize_steps,
};
pub use names::{plain_step_number, step_name};
pub use orbax::{FolderState, StepNotes, folder_states, hold_step, read_step_notes};
pub use removal::{reclaim_steps, set_aside, set_aside_in};
pub use standing::{Standing, read_standings, retire_step};
