//! The blocks of arrays that lie in a file as they lie in memory.

use std::ops::Range;
use std::sync::Arc;

use shardkeep_array::{Grid, Region};
use shardkeep_format::ArrayInfo;
use shardkeep_format::codec::Codec;

use super::extent::{Extent, StoredRegion};
use crate::read::Coding;

/// Bytes in a block: little enough that a reader of some rows reads few others.
const SLAB: usize = 1 << 20;

pub(crate) struct Raw {
    pub file: Arc<str>,
    pub parts: Vec<Range<u64>>,
}

impl Raw {
    pub fn regions(&self, info: &ArrayInfo, wanted: &[&Region], out: &mut Vec<StoredRegion>) {
        let size = info.dtype.size();
        let mut first = 0;
        for part in &self.parts {
            let end = first + (part.end - part.start) as usize / size;
            let mut offset = part.start;
            for region in Region::covering(&info.shape, first..end) {
                let range = offset..offset + (region.len() * size) as u64;
                offset = range.end;
                let extent = Extent { file: Arc::clone(&self.file), range, content: None };
                cut(&region, size, &extent, wanted, out);
            }
            first = end;
        }
    }
}

pub(crate) fn slabs(region: &Region, item_size: usize) -> Grid {
    Grid::slabs(region.clone(), SLAB / item_size)
}

/// The numbers of the cells that share an element with any of `wanted`, ascending.
pub(crate) fn overlapping(grid: &Grid, wanted: &[&Region]) -> Vec<usize> {
    let mut numbers: Vec<_> = wanted.iter().flat_map(|region| grid.overlapping(region)).collect();
    numbers.sort_unstable();
    numbers.dedup();
    numbers
}

/// Adds the `wanted` slabs of `region`, whose elements are `extent`.
pub(crate) fn cut(
    region: &Region,
    item_size: usize,
    extent: &Extent,
    wanted: &[&Region],
    out: &mut Vec<StoredRegion>,
) {
    let slabs = slabs(region, item_size);
    for slab in overlapping(&slabs, wanted).into_iter().map(|number| slabs.cell(number)) {
        let axes = slab.start().iter().zip(region.ranges());
        let first = axes.fold(0, |at, (start, range)| at * range.len() + start - range.start);
        let bytes = (first * item_size) as u64..((first + slab.len()) * item_size) as u64;
        out.push(StoredRegion {
            region: slab,
            extent: extent.part(bytes),
            coding: Coding::Tile(Codec::Raw),
        });
    }
}
