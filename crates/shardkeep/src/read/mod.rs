//! Loading: a format's catalog turns wanted regions into blocks, and one loader reads them all.

mod arrivals;
mod catalog;
mod chunks;
mod composite;
mod contents;
mod downloads;
mod format;
mod load;
mod loader;
mod memory;
mod patches;
mod reading;
mod reads;
mod regions;
mod scales;
mod schedule;
mod source;
mod spares;
mod supplied;
mod targets;
mod tiles;
mod verify;
mod window;

pub use catalog::Split;
pub(crate) use catalog::{Block, Blocks, Catalog, Coding, DataFile, Patch};
pub(crate) use composite::{Composite, Input};
pub use contents::{Contents, Item};
pub use format::Format;
pub(crate) use format::not_written;
pub use memory::{HostPiece, Lender};
pub use reading::{BufferPool, Reading};
pub use source::Source;
pub(crate) use spares::{Copies, StoredCopy};
pub(crate) use supplied::{SuppliedBlock, Supplier};
pub use targets::Target;
