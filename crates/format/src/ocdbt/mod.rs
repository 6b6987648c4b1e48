//! OCDBT, TensorStore's B+tree of keys and values in a few large files.
//!
//! Its specification is `tensorstore/kvstore/ocdbt/index.rst` in TensorStore's source.

mod encode_fields;
mod encode_manifest;
mod encode_tree;
mod fields;
mod manifest;
mod node;

use std::sync::Arc;

pub use encode_fields::NewFile;
pub use encode_manifest::History;
pub use encode_tree::{Value, encode_tree};
pub use manifest::{Config, Manifest, Version};
pub use node::{Entry, Node};

pub const MANIFEST: &str = "manifest.ocdbt";
pub const MANIFEST_MAGIC: u32 = 0x0cdb_3a2a;
pub const NODE_MAGIC: u32 = 0x0cdb_20de;

/// Bytes in a data file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    /// Relative to the database's folder, which it does not leave.
    pub file: Arc<str>,
    /// The length of the start of `file` that a node stored here puts before its own paths.
    pub base: usize,
    pub offset: u64,
    pub length: u64,
}
