//! The folder of a training run.
//!
//! A [`Run`] lists what is in it as [`Entry`] values, and each manager decides which of them count.
//! Whatever removes files is first a plan, a [`Deletion`] or a [`Cleanup`], which a dry run prints
//! and a real one runs.

mod cleanup;
mod deletion;
mod entry;
mod fresh;
mod listing;
pub(crate) mod local;
mod names;
mod notes;
mod set_aside;
mod side_files;
mod step_folders;

pub use cleanup::Cleanup;
pub use deletion::Deletion;
pub use entry::Entry;
pub use fresh::Finding;
pub use listing::{Run, Steps};
pub use names::{plain_step_number, step_name};
pub use notes::{StepMetrics, StepNotes, read_step_notes, summarize_steps};
pub use set_aside::{set_aside, set_aside_in};
pub use side_files::{SideFiles, hold_step, read_side_files, retire_step};
pub use step_folders::{
    Cause, NamedFolder, copy_folder, delete_folder, delete_step_folder, empty_folder, move_folder,
};
