//! Blocks, the ranges of files that the loader reads, and the catalog in which a format finds them.

use std::ops::Range;
use std::sync::Arc;

use shardkeep_array::{Dims, Region};
use shardkeep_format::codec::Codec;
use shardkeep_format::native::SavedSharding;
use shardkeep_format::{ArrayInfo, Hash, zarr};

use super::strided::Strided;
use crate::{Error, Result};

/// How an array was split when it was saved.
#[derive(Clone, Debug)]
pub struct Split {
    /// The shape of a shard. Those at the far edges may be smaller.
    pub shard: Dims,
    /// The processes that held each shard, in row-major order. Empty if the format does not say.
    pub holders: Vec<Vec<u32>>,
    pub sharding: Option<SavedSharding>,
}

impl Split {
    /// The split of an array that was never sharded.
    pub(crate) fn none(info: &ArrayInfo) -> Self {
        Self { shard: info.shape.clone(), holders: Vec::new(), sharding: None }
    }
}

/// A file with blocks in it.
pub(crate) struct DataFile {
    pub name: String,
    /// The size that the file must have, if the format records one.
    pub size: Option<u64>,
    /// Set if the blocks are not in the file, but in these bytes that were decoded from it.
    pub content: Option<Arc<Vec<u8>>>,
}

/// How a block's bytes become its elements.
#[derive(Clone, Debug)]
pub(crate) enum Coding {
    /// It is small enough to decode at once.
    Tile(Codec),
    /// It is such a tile, to which a patch must then be applied.
    Patched(Codec, Box<Patch>),
    /// It is a chunk of this array, of any size.
    Chunk(Arc<zarr::Metadata>),
    /// It is a slab of this array.
    Strided(Arc<Strided>),
    /// It is one element, which fills a region of any size.
    Fill,
}

/// Where the changes to a block are stored.
#[derive(Clone, Debug)]
pub(crate) struct Patch {
    /// A position in [`Blocks::files`].
    pub file: usize,
    pub offset: u64,
    pub length: u64,
    /// Zero bytes that follow.
    pub padding: u16,
}

impl Patch {
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.length + u64::from(self.padding)
    }
}

/// A region of an array, stored as a range of a file.
#[derive(Clone, Debug)]
pub(crate) struct Block {
    pub array: usize,
    /// It may reach past the array's end.
    pub region: Region,
    /// A position in [`Blocks::files`].
    pub file: usize,
    pub offset: u64,
    pub length: u64,
    /// Zero bytes that follow.
    pub padding: u16,
    pub coding: Coding,
    /// The hash of the decoded bytes, where the format has one.
    pub hash: Option<Hash>,
}

impl Block {
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.length + u64::from(self.padding)
    }

    pub fn patch(&self) -> Option<&Patch> {
        match &self.coding {
            Coding::Patched(_, patch) => Some(patch),
            _ => None,
        }
    }

    /// Each file that the block needs, with the range of it.
    pub fn extents(&self) -> impl Iterator<Item = (usize, Range<u64>)> {
        let patch = self.patch().map(|patch| (patch.file, patch.range()));
        std::iter::once((self.file, self.range())).chain(patch)
    }
}

#[derive(Default)]
pub(crate) struct Blocks {
    pub files: Vec<DataFile>,
    /// No two overlap in an array. The loader refuses them otherwise.
    pub blocks: Vec<Block>,
    /// What kept the other wanted blocks from being found.
    pub damage: Vec<Error>,
    /// Set if fill values stand in for chunks that an unfinished save would lack too.
    pub absent_chunks: Option<Error>,
    pub warnings: Vec<String>,
}

/// A format's knowledge of where the elements of its arrays are.
pub(crate) trait Catalog: Send + Sync {
    /// The blocks that cover the `wanted` regions of arrays, each once.
    fn blocks(&self, wanted: &[(usize, &Region)], threads: usize) -> Result<Blocks>;

    /// Fails if the files are too small for these arrays, without looking for each block.
    fn ensure_plausible(&self, _arrays: &[usize]) -> Result<()> {
        Ok(())
    }

    /// For each axis of an array, the indices at which a block starts.
    fn edges(&self, array: usize) -> Vec<Vec<usize>>;

    /// Whether a read of a part of a block costs as much as one of all of it.
    fn has_fixed_blocks(&self) -> bool {
        true
    }

    fn split(&self, array: usize) -> Split;

    /// Bytes in the files of array data.
    fn stored_bytes(&self, threads: usize) -> Result<u64>;

    /// Learns that a read has found all these blocks intact.
    fn note_intact(&self, _found: &Blocks) {}

    /// Learns that a read has found damage.
    fn note_damage(&self) {}

    /// Whether the checkpoint has been deleted or replaced since it was opened.
    fn is_gone(&self) -> bool;
}
