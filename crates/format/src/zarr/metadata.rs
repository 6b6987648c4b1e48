//! What the metadata of an array says, in either version.

use shardkeep_array::{DType, Dims, Grid, Region, byte_size};

use super::{Encoding, Sharding};
use crate::error::{Result, damaged, ensure, unsupported};
use crate::{json, limits};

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

    /// The name of the file with an array's attributes.
    pub fn attributes_file(self) -> &'static str {
        match self {
            Self::V2 => ".zattrs",
            Self::V3 => self.file(),
        }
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
    /// How each chunk is encoded, or each inner chunk if there is `sharding`.
    pub encoding: Encoding,
    pub sharding: Option<Sharding>,
    /// Whether the key of a chunk starts with `c`.
    pub prefixed_keys: bool,
    pub separator: char,
}

impl Metadata {
    /// Describes an array of another format that is encoded as one chunk.
    pub(crate) fn one_chunk(shape: Dims, dtype: DType, encoding: Encoding) -> Result<Self> {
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

    pub(super) fn validate(&self) -> Result<()> {
        let rank = self.shape.len();
        let size = self.dtype.size();
        limits::check_rank(rank)?;
        let sound = |chunks: &[usize]| chunks.len() == rank && !chunks.contains(&0);
        ensure!(sound(&self.chunks) && sound(self.inner_chunks()), "has an impossible chunk shape");
        let inner = || self.chunks.iter().zip(self.inner_chunks());
        ensure!(inner().all(|(a, &b)| a.is_multiple_of(b)), "has shards that split inner chunks");
        let padded = self.shape.iter().zip(&self.chunks);
        let padded: Option<Dims> =
            padded.map(|(&n, &chunk)| n.max(1).checked_next_multiple_of(chunk)).collect();
        let padded = padded.filter(|padded| byte_size(padded, size).is_some());
        let padded = padded.ok_or_else(|| damaged!("has an array of an impossible size"))?;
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

pub(super) fn separator(given: Option<char>, default: char) -> Result<char> {
    ensure!(matches!(given, None | Some('.' | '/')), "has an unknown separator of chunk keys");
    Ok(given.unwrap_or(default))
}
