//! Zarr arrays, of version 2 or 3.

pub(crate) mod folder;
pub(crate) mod read;
pub(crate) mod shard_indexes;
pub(crate) mod write;
