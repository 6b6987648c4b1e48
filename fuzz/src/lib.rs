//! The bodies of the fuzz targets, which `crates/shardkeep/tests/mutations.rs` also runs.
//!
//! Each `run` takes any bytes, must neither panic nor hang, and returns whether they were accepted.

mod clouds;
pub mod folder;
mod live;
mod mapping;
pub mod parsers;
mod seal;
pub mod seeds;
