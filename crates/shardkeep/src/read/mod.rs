//! Loading: a format's catalog turns wanted regions into blocks, and one loader reads them all.

mod catalog;
mod chunks;
mod contents;
mod format;
mod loader;
mod patches;
mod reading;
mod reads;
mod source;
mod targets;
mod tiles;

pub use catalog::Split;
pub(crate) use catalog::{Block, Blocks, Catalog, Coding, DataFile, Patch};
pub use contents::{Contents, Item};
pub use format::Format;
pub(crate) use format::not_written;
pub use reading::{BufferPool, Reading};
pub use source::Source;
pub use targets::Target;
