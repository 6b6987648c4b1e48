//! Shardkeep's own format.

pub(crate) mod convert;
mod history;
pub(crate) mod read;
pub(crate) mod write;
