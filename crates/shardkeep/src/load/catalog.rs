//! What every format resolves to.

use std::ops::Range;

use shardkeep_array::Region;
use shardkeep_format::codec::Codec;
use shardkeep_format::native::Notes;
use shardkeep_format::{ArrayInfo, Hash, KeyPath, Tree};

use crate::{Error, Result};

/// What a checkpoint holds, less the elements of its arrays.
pub struct Contents {
    pub format: &'static str,
    /// Its arrays are positions in `arrays`.
    pub tree: Tree<usize>,
    pub arrays: Vec<ArrayInfo>,
    pub notes: Notes,
    /// Changes whenever the checkpoint at a path is replaced.
    pub identity: String,
}

impl Contents {
    /// The name of an array, fit for a message.
    pub(crate) fn name_of(&self, array: usize) -> String {
        let mut name = String::new();
        self.tree.walk(&mut |path, node| {
            if node.as_array() == Some(&array) {
                name = KeyPath(path).to_string();
            }
            name.is_empty()
        });
        name
    }
}

/// A file with blocks in it.
pub(crate) struct DataFile {
    pub name: String,
    pub size: u64,
}

/// A region of an array, stored as a range of a file.
#[derive(Clone, Debug)]
pub(crate) struct Block {
    pub array: usize,
    pub region: Region,
    /// A position in [`Blocks::files`].
    pub file: usize,
    pub offset: u64,
    pub length: u32,
    /// Zero bytes that follow.
    pub padding: u16,
    pub codec: Codec,
    /// Of the decoded bytes, where the format has one.
    pub hash: Option<Hash>,
}

impl Block {
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + u64::from(self.length) + u64::from(self.padding)
    }
}

#[derive(Default)]
pub(crate) struct Blocks {
    pub files: Vec<DataFile>,
    /// No two overlap in an array: the loader's threads rely on it to write side by side.
    pub blocks: Vec<Block>,
    /// What kept the other wanted blocks from being found.
    pub damage: Vec<Error>,
}

/// A format's knowledge of where the elements of its arrays are.
pub(crate) trait Catalog: Send + Sync {
    /// The blocks that cover the `wanted` regions of arrays, each once.
    fn blocks(&self, wanted: &[(usize, &Region)], threads: usize) -> Result<Blocks>;

    /// For each axis of an array, the indices at which a block starts.
    fn edges(&self, array: usize) -> Vec<Vec<usize>>;

    /// Whether the checkpoint has been deleted or replaced since it was opened.
    fn is_gone(&self) -> bool;
}
