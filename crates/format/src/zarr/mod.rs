//! Zarr arrays, versions 2 and 3: what their metadata says, and how their chunks decode.

pub(crate) mod element;
mod encode;
mod encode_document;
mod encode_stream;
mod encoding;
mod inflate;
mod metadata;
mod note;
mod raw_frame;
mod shard;
mod v2;
mod v3;

pub use encode::{ChunkEncoder, Elements};
pub use encode_document::{Effort, checked_document, document};
pub use encoding::{Compression, Encoding, ZipMember};
pub use inflate::Inflater;
pub use metadata::{Metadata, Version};
pub use note::{has_note, with_note};
pub use shard::Sharding;

use crate::error::Result;
use crate::json;

impl Metadata {
    pub fn decode(version: Version, bytes: &[u8]) -> Result<Self> {
        let metadata = match version {
            Version::V2 => json::parse::<v2::ArrayDocument>(bytes)?.resolve()?,
            Version::V3 => json::parse::<v3::ArrayDocument>(bytes)?.resolve()?,
        };
        metadata.validate().map(|()| metadata)
    }
}
