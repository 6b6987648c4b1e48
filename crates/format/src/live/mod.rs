//! The files of live weights, as `docs/format.md` specifies them.

mod changes;
mod names;
mod part;
mod record;

pub use changes::{Change, ChangeFinder};
pub use names::{FullName, PATCHES, PartName, RecordName};
pub use part::{PartEncoder, Streams, TileChange};
pub use record::{Part, Patch, Record, Version, changed_values, with_values};
