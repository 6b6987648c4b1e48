//! Shardkeep's own format, as `docs/format.md` specifies it.

mod array;
pub(crate) mod envelope;
mod files;
mod index;
mod local;
mod manifest;
mod objects;
mod root;
mod side;
mod tiling;

pub use array::StoredArray;
pub use files::{FileName, Owner, ROOT, SaveId};
pub use index::{Index, IndexRef, Record, TileKey};
pub use local::{DRAFT, LocalName, RUN_FILE, RunFile};
pub use manifest::Manifest;
pub use objects::ObjectNotes;
pub use root::{NonfiniteLeaf, Notes, Root, Summary, VERSION};
pub use side::{AddedMetrics, Holder, METRICS_BYTES, Metrics, SideFile, SideKind};
pub use tiling::{Layout, SavedSharding, Tile, Tiling};
