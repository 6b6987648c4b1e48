//! Zarr arrays, of version 2 or 3.

pub(crate) mod folder;
pub(crate) mod read;
pub(crate) mod shard_indexes;
pub(crate) mod write;

/// The folder, within an array's own, where an overwrite puts the new array first. Readers take the
/// array from there while its own folder has no metadata.
pub(crate) const STAGING: &str = ".shardkeep-new";
