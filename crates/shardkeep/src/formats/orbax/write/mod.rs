//! Writes Orbax's format, for saves and for conversions.
//!
//! A checkpoint is a folder of items, or is itself one item. [`outline`] says what a tree's files
//! are, [`trees`] writes them, and a [`draft`] commits the folder. [`session`] takes those steps
//! for a save from any number of processes, and [`mod@convert`] for a conversion. [`adopt`] commits a
//! folder that Orbax itself has written.

mod adopt;
mod backup;
mod chunks;
mod content;
mod convert;
mod draft;
mod files;
mod items;
mod outline;
mod session;
mod temporary;
mod trees;

pub use adopt::{abandoned_orbax_steps, adopt_orbax_step, seal_orbax_step, staged_orbax_name};
pub use content::Replace;
pub(super) use convert::convert;
pub use draft::Placement;
pub(super) use draft::uncommitted;
pub(crate) use draft::{backup_debris, undo_replacement};
pub use files::put_files;
pub use items::{LeafKind, OrbaxArrays, OrbaxItem, OrbaxLeaf, OrbaxTree};
pub use session::OrbaxSession;
pub(crate) use temporary::abandoned_files;
pub use temporary::clean_orbax_run;
