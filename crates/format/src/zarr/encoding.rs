//! How the elements of a chunk are ordered, compressed and checked.

use serde_json::Value as Json;
use shardkeep_array::Dims;

use crate::error::{Result, unsupported};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    #[default]
    None,
    Zstd {
        checksum: bool,
    },
    Gzip,
    Zlib,
    Blosc,
    /// With no header and no checksum, as in a zip archive.
    Deflate,
}

impl Compression {
    pub(super) fn named(name: &str, settings: &Json) -> Result<Self> {
        match (name, settings["cname"].as_str()) {
            ("zstd", _) => Ok(Self::Zstd { checksum: settings["checksum"] == true }),
            ("gzip", _) => Ok(Self::Gzip),
            ("zlib", _) => Ok(Self::Zlib),
            ("blosc", None | Some("lz4" | "lz4hc" | "blosclz" | "zstd" | "zlib")) => {
                Ok(Self::Blosc)
            }
            ("blosc", Some(inner)) => {
                Err(unsupported!("uses blosc with {inner:?}, which Shardkeep cannot read"))
            }
            _ => Err(unsupported!("uses the codec {name:?}, which Shardkeep cannot read")),
        }
    }

    fn has_checksum(self) -> bool {
        matches!(self, Self::Zstd { checksum: true } | Self::Gzip | Self::Zlib)
    }
}

/// How the elements of a chunk became its stored bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Encoding {
    /// The array's axes in the order in which they are stored, the slowest first.
    pub order: Dims,
    pub big_endian: bool,
    pub compression: Compression,
    /// Whether a CRC-32C of the compressed bytes follows them.
    pub crc32c: bool,
    pub zip_member: Option<ZipMember>,
}

/// What surrounds the elements of an array that is a member of a zip archive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ZipMember {
    /// Decompressed bytes before the elements.
    pub header_bytes: usize,
    /// The checksum of all decompressed bytes.
    pub crc32: u32,
}

impl Encoding {
    /// Whether the decompressed bytes are little-endian and row-major.
    pub fn is_row_major(&self) -> bool {
        self.order.is_sorted() && !self.big_endian
    }

    /// Whether the stored bytes are the elements, little-endian and row-major.
    pub fn is_plain(&self) -> bool {
        self.is_row_major() && self.compression == Compression::None && !self.is_checked()
    }

    /// Whether the chunk that starts with `stored` is a zstd frame that ends with a checksum, which
    /// the array's metadata need not mention.
    pub fn has_frame_checksum(&self, stored: &[u8]) -> bool {
        const CHECKSUM_FLAG: u8 = 1 << 2;
        let descriptor = stored.get(4).copied().unwrap_or_default();
        matches!(self.compression, Compression::Zstd { .. }) && descriptor & CHECKSUM_FLAG != 0
    }

    /// Whether decoding is sure to notice a flipped bit.
    pub fn is_checked(&self) -> bool {
        self.crc32c || self.zip_member.is_some() || self.compression.has_checksum()
    }
}
