//! Steps on each host's own storage. The caller says who holds what, and orders the hosts' work.
//!
//! A *share* is the index and the packs that one process wrote. A host's folder for a step has some
//! of the shares, and the root. Files are immutable and are named by the save's id, so any copy of
//! one is as good as another.

mod folder;
mod routes;
mod run_file;
mod step;

pub use folder::{HeldStep, Inspection, RunKey, held_steps, serve_local_steps};
pub use routes::{Holders, SpreadStep};
pub use run_file::{
    OtherLocalSteps, abandon_local_steps, begin_epoch, disown_local_steps, ensure_run_file,
    is_at_home, note_local_step, note_saved, read_run_file, renew_run_file,
};
pub use step::{LocalStep, shares_of};
