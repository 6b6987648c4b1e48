//! Zarr arrays, versions 2 and 3: what their metadata says, and how their chunks decode.

pub(crate) mod element;
mod encode;
mod encode_document;
mod encode_stream;
mod inflate;
mod note;
mod raw_frame;
mod shard;
mod v2;
mod v3;

pub use encode::{ChunkEncoder, Elements};
pub use encode_document::{Effort, checked_document, document};
pub use inflate::{Compression, Inflater};
pub use note::{has_note, with_note};
pub use shard::Sharding;
use shardkeep_array::{DType, Dims, Grid, Region, byte_size};

use crate::error::{ensure, unsupported};
use crate::{FormatError, json, limits};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V2,
    V3,
}

impl Version {
    /// The name of an array's metadata.
    pub fn file(self) -> &'static str {
        match self {
            Self::V2 => ".zarray",
            Self::V3 => "zarr.json",
        }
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
    /// Of all decompressed bytes.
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Metadata {
    pub version: Version,
    pub shape: Dims,
    pub dtype: DType,
    /// The shape of what one key holds. Chunks at the far edges are stored at full size.
    pub chunks: Dims,
    /// One element, little-endian. Version 2 may have none.
    pub fill_value: Option<Vec<u8>>,
    /// Of each chunk, or of each inner chunk if there is `sharding`.
    pub encoding: Encoding,
    pub sharding: Option<Sharding>,
    /// Whether the key of a chunk starts with `c`.
    pub prefixed_keys: bool,
    pub separator: char,
}

impl Metadata {
    pub fn decode(version: Version, bytes: &[u8]) -> Result<Self, FormatError> {
        let metadata = match version {
            Version::V2 => json::parse::<v2::ArrayDocument>(bytes)?.resolve()?,
            Version::V3 => json::parse::<v3::ArrayDocument>(bytes)?.resolve()?,
        };
        metadata.validate().map(|()| metadata)
    }

    /// Describes an array of another format that is encoded as one chunk.
    pub(crate) fn one_chunk(
        shape: Dims,
        dtype: DType,
        encoding: Encoding,
    ) -> Result<Self, FormatError> {
        let metadata = Self {
            version: Version::V2,
            chunks: shape.iter().map(|&n| n.max(1)).collect(),
            shape,
            dtype,
            fill_value: None,
            encoding,
            sharding: None,
            prefixed_keys: false,
            separator: '.',
        };
        metadata.validate().map(|()| metadata)
    }

    /// The shape in a document that [`Self::decode`] may refuse.
    pub fn declared_shape(bytes: &[u8]) -> Option<Dims> {
        #[derive(serde::Deserialize)]
        struct Document {
            shape: Dims,
        }

        json::parse::<Document>(bytes).ok().map(|document| document.shape)
    }

    /// Whether this is the `zarr.json` of a group, and not of an array.
    pub fn is_group(bytes: &[u8]) -> bool {
        #[derive(serde::Deserialize)]
        struct Node {
            node_type: String,
        }

        json::parse::<Node>(bytes).is_ok_and(|node| node.node_type == "group")
    }

    fn validate(&self) -> Result<(), FormatError> {
        let (rank, size) = (self.shape.len(), self.dtype.size());
        check_rank(rank)?;
        let sound = |chunks: &[usize]| chunks.len() == rank && !chunks.contains(&0);
        ensure!(sound(&self.chunks) && sound(self.inner_chunks()), "has an impossible chunk shape");
        let inner = || self.chunks.iter().zip(self.inner_chunks());
        ensure!(inner().all(|(a, &b)| a.is_multiple_of(b)), "has shards that split inner chunks");
        let padded = self.shape.iter().zip(&self.chunks);
        let padded: Option<Dims> =
            padded.map(|(&n, &chunk)| n.max(1).checked_next_multiple_of(chunk)).collect();
        let Some(padded) = padded.filter(|padded| byte_size(padded, size).is_some()) else {
            return Err(FormatError::Damaged("has an array of an impossible size".into()));
        };
        if padded.iter().product::<usize>() * size > limits::ZARR_BYTES {
            return Err(unsupported!("has an array of more than {} bytes", limits::ZARR_BYTES));
        }
        let count: usize = padded.iter().zip(self.inner_chunks()).map(|(n, c)| n / c).product();
        if count > limits::CHUNKS {
            return Err(unsupported!("has an array of more than {} chunks", limits::CHUNKS));
        }
        Ok(())
    }

    /// The shape of what is encoded as one.
    pub fn inner_chunks(&self) -> &[usize] {
        self.sharding.as_ref().map_or(&self.chunks, |sharding| &sharding.chunks)
    }

    /// The chunks, each at its full size.
    pub fn grid(&self) -> Grid {
        let padded = self.shape.iter().zip(&self.chunks).map(|(n, &c)| 0..n.next_multiple_of(c));
        Grid::over(Region::new(padded), &self.chunks)
    }

    /// The key, below the array's own, of the chunk that starts at `start`.
    pub fn chunk_key(&self, start: &[usize]) -> String {
        let mut key = String::from(if self.prefixed_keys { "c" } else { "" });
        for (start, chunk) in start.iter().zip(&self.chunks) {
            key.extend((!key.is_empty()).then_some(self.separator));
            key += &(start / chunk).to_string();
        }
        if key.is_empty() { "0".into() } else { key }
    }
}

fn check_rank(rank: usize) -> Result<(), FormatError> {
    ensure!(rank <= limits::RANK, "has an array of more than {} axes", limits::RANK);
    Ok(())
}

fn separator(given: Option<char>, default: char) -> Result<char, FormatError> {
    ensure!(matches!(given, None | Some('.' | '/')), "has an unknown separator of chunk keys");
    Ok(given.unwrap_or(default))
}
