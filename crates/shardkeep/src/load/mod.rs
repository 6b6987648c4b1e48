//! Loading: a format's catalog turns wanted regions into blocks, and one loader reads them all.

mod catalog;
mod checkpoint;
mod loader;
mod native;
mod reads;
mod rename;
mod select;

pub use catalog::Contents;
pub use checkpoint::{Reading, Source};
pub use loader::Target;
pub(crate) use native::Native;
pub use select::select;
