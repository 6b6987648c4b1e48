//! A tree in a program's memory, as a source. Its elements are asked for as they are needed, so
//! those on an accelerator pass through the host a little at a time.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use shardkeep_array::{Buffer, Grid, Region, View};
use shardkeep_format::native::ObjectNotes;
use shardkeep_format::{ArrayInfo, Tree};
use shardkeep_store::Reader;
use shardkeep_store::sync::Mutex;

use super::contents::Contents;
use super::source::Source;
use super::supplied::{SuppliedBlock, Supplier};
use crate::{Error, Result};

/// Bytes in a block.
const SLAB: usize = 1 << 20;

/// A region of an array in host memory, in any order.
#[derive(Clone)]
pub struct HostPiece {
    pub array: usize,
    pub view: View,
    pub bytes: Arc<dyn AsRef<[u8]> + Send + Sync>,
}

/// The program that has the arrays.
pub trait Lender: Send + Sync {
    /// Pieces that make up just these regions of arrays. Those of the call before have been dropped.
    fn lend(&self, wanted: &[(usize, Region)]) -> Result<Vec<HostPiece>>;
}

impl Source {
    /// It serves one read at a time.
    pub fn in_memory(
        tree: Tree<usize>,
        arrays: Vec<ArrayInfo>,
        objects: ObjectNotes,
        lender: Arc<dyn Lender>,
    ) -> Result<Self> {
        tree.validate(arrays.len()).map_err(|why| Error::unsupported(format!("the tree {why}")))?;
        let supplier = Arc::new(Memory { lender, lent: Mutex::default() });
        let mut contents = Contents::bare(tree, arrays);
        contents.notes.objects = objects;
        Ok(Self::supplied("the tree".into(), contents, supplier))
    }
}

/// Presents each piece to the loader as a file of its elements in row-major order.
struct Memory {
    lender: Arc<dyn Lender>,
    lent: Mutex<Vec<HostPiece>>,
}

impl Supplier for Memory {
    fn blocks(&self, wanted: &[(usize, &Region)]) -> Result<Vec<SuppliedBlock>> {
        self.lent.lock().clear();
        let pieces = self.lender.lend(&without_overlaps(wanted))?;
        let mut blocks = Vec::new();
        for (file, HostPiece { array, view, .. }) in pieces.iter().enumerate() {
            let item_size = view.dtype().size();
            let mut offset = 0;
            let slabs = Grid::slabs(view.region().clone(), SLAB / item_size);
            for region in (0..slabs.count()).map(|number| slabs.cell(number)) {
                let length = (region.len() * item_size) as u64;
                blocks.push(SuppliedBlock { array: *array, region, file, offset, hash: None });
                offset += length;
            }
        }
        *self.lent.lock() = pieces;
        Ok(blocks)
    }

    fn open(&self, file: usize) -> io::Result<Box<dyn Reader>> {
        Ok(Box::new(self.lent.lock().get(file).cloned().ok_or(io::ErrorKind::NotFound)?))
    }
}

/// Where an array's regions overlap, the least region that has them all takes their place.
fn without_overlaps(wanted: &[(usize, &Region)]) -> Vec<(usize, Region)> {
    let mut by_array = BTreeMap::<_, Vec<_>>::new();
    let mut seen = HashSet::new();
    for &(array, region) in wanted.iter().filter(|pair| !pair.1.is_empty() && seen.insert(**pair)) {
        by_array.entry(array).or_default().push(region);
    }
    let mut apart = Vec::new();
    for (array, mut regions) in by_array {
        if Region::are_apart(&mut regions) {
            apart.extend(regions.into_iter().map(|region| (array, region.clone())));
        } else {
            apart.extend(Region::around(regions).map(|region| (array, region)));
        }
    }
    apart
}

impl Reader for HostPiece {
    fn size(&self) -> u64 {
        (self.view.region().len() * self.view.dtype().size()) as u64
    }

    fn fetch(&mut self, range: Range<u64>, scratch: &mut Buffer) -> io::Result<Range<usize>> {
        let whole = self.view.region();
        let item_size = self.view.dtype().size();
        let elements = range.start as usize / item_size..range.end as usize / item_size;
        let out = scratch.reserve(elements.len() * item_size)?;
        let mut filled = 0;
        for part in Region::covering(whole.shape(), elements) {
            let ranges = part.ranges().zip(whole.start());
            let part = Region::new(ranges.map(|(range, at)| at + range.start..at + range.end));
            let end = filled + part.len() * item_size;
            self.view.gather((*self.bytes).as_ref(), &part, &mut out[filled..end]);
            filled = end;
        }
        Ok(0..out.len())
    }
}
