//! Shardkeep's own format.

pub(crate) mod convert;
pub(crate) mod read;
pub(crate) mod write;
