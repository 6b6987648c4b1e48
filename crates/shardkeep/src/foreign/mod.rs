//! Checkpoints that other libraries wrote: Orbax, zarr, safetensors and Flax.
//!
//! Each format's module fills a [`draft::Draft`], which becomes the one catalog that they share.

mod catalog;
mod database;
mod detect;
mod draft;
mod files;
mod flax;
mod keys;
mod orbax_step;
mod orbax_tree;
mod raw;
mod safetensors;
mod shard_indexes;
mod zarr;
mod zarr_folder;

pub(crate) use detect::{open, open_array, step_number};
pub(crate) use files::Files;
pub use keys::Keys;
pub(crate) use orbax_step::is_finished_step;
