//! The formats that are read and written.
//!
//! The reader of each format but our own fills a [`draft::Draft`], which becomes the one catalog
//! that they share.

mod catalog;
pub(crate) mod conversion;
pub(crate) mod detect;
mod draft;
mod flax;
pub(crate) mod native;
pub(crate) mod ocdbt;
pub(crate) mod orbax;
mod raw;
pub(crate) mod safetensors;
pub(crate) mod zarr;
