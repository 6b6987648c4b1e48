//! Loading: a format's catalog turns wanted regions into blocks, and one loader reads them all.

mod catalog;
mod checkpoint;
mod chunks;
mod contents;
pub(crate) mod fetch;
mod loader;
mod native;
mod painter;
mod reading;
mod reads;
mod rename;
mod select;

pub use catalog::Split;
pub(crate) use catalog::{Block, Blocks, Catalog, Coding, DataFile};
pub use checkpoint::Source;
pub use contents::{Contents, Item};
pub(crate) use native::Native;
pub use painter::Target;
pub use reading::{Desks, Reading};
pub use select::select;
