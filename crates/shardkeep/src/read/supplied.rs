//! Sources whose elements are not in a checkpoint's files: a tree in memory, or a temporary copy.

use std::io;
use std::sync::Arc;

use shardkeep_array::Region;
use shardkeep_format::Hash;
use shardkeep_format::codec::Codec;
use shardkeep_store::{Capabilities, ReadStore, Reader, Tuning};

use super::catalog::{Block, Blocks, Catalog, Coding, DataFile, Split};
use super::contents::Contents;
use crate::Result;

/// Gives the loader raw blocks, in files that are known only by their numbers.
pub(crate) trait Supplier: Send + Sync {
    /// Blocks that cover the `wanted` regions of arrays, and do not overlap.
    fn blocks(&self, wanted: &[(usize, &Region)]) -> Result<Vec<SuppliedBlock>>;

    /// A file that the last call of [`blocks`](Self::blocks) has named.
    fn open(&self, file: usize) -> io::Result<Box<dyn Reader>>;
}

#[derive(Clone)]
pub(crate) struct SuppliedBlock {
    pub array: usize,
    pub region: Region,
    pub file: usize,
    pub offset: u64,
    pub hash: Option<Hash>,
}

/// A supplier as the catalog and the store that the loader asks.
#[derive(Clone)]
pub(super) struct Supplied {
    pub supplier: Arc<dyn Supplier>,
    pub contents: Arc<Contents>,
    pub place: String,
}

impl Catalog for Supplied {
    fn blocks(&self, wanted: &[(usize, &Region)], _threads: usize) -> Result<Blocks> {
        let mut found = Blocks::default();
        let mut last = None;
        for SuppliedBlock { array, region, file, offset, hash } in self.supplier.blocks(wanted)? {
            if last.replace(file) != Some(file) {
                found.files.push(DataFile { name: file.to_string(), size: None, content: None });
            }
            let length = (region.len() * self.contents.arrays[array].dtype.size()) as u64;
            let file = found.files.len() - 1;
            let coding = Coding::Tile(Codec::Raw);
            found.blocks.push(Block {
                array,
                region,
                file,
                offset,
                length,
                padding: 0,
                coding,
                hash,
            });
        }
        Ok(found)
    }

    fn edges(&self, array: usize) -> Vec<Vec<usize>> {
        vec![vec![0]; self.contents.arrays[array].shape.len()]
    }

    fn has_fixed_blocks(&self) -> bool {
        false
    }

    fn split(&self, array: usize) -> Split {
        Split::none(&self.contents.arrays[array])
    }

    fn stored_bytes(&self, _threads: usize) -> Result<u64> {
        Ok(0)
    }

    fn is_gone(&self) -> bool {
        false
    }
}

impl ReadStore for Supplied {
    fn location(&self) -> String {
        self.place.clone()
    }

    fn tuning(&self) -> Tuning {
        Tuning { write_size: 0, read_size: 1 << 20, read_gap: 0, in_flight: 0, part_size: 0 }
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    fn read_child(&self, _name: &str) -> Arc<dyn ReadStore> {
        Arc::new(self.clone())
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn Reader>> {
        self.supplier.open(name.parse().map_err(|_| io::ErrorKind::NotFound)?)
    }
}
