//! Merges blocks into the requests that fetch them.

use std::ops::Range;

use super::catalog::Block;

/// One request, and the blocks that it brings.
#[derive(Debug)]
pub(super) struct Read<'a> {
    pub file: usize,
    pub blocks: &'a [Block],
}

impl Read<'_> {
    pub fn range(&self) -> Range<u64> {
        let start = self.blocks.first().map_or(0, |block| block.offset);
        start..self.blocks.iter().map(|block| block.range().end).max().unwrap_or(start)
    }
}

/// Merges neighbours among `blocks`, which are sorted by position, up to `max_size` bytes, across
/// gaps of up to `max_gap`. Blocks that share their bytes share a read, as long as it is not too
/// much to decode.
pub(super) fn plan_reads(blocks: &[Block], max_size: u64, max_gap: u64) -> Vec<Read<'_>> {
    let mut reads = Vec::new();
    let mut rest = blocks;
    while let Some(first) = rest.first() {
        let mut range = first.range();
        let mut elements = 0u64;
        let joins = |block: &&Block| {
            let Range { start, end } = block.range();
            let near = block.file == first.file && start <= range.end + max_gap;
            let fits = end <= range.end || end - range.start <= max_size;
            let joins = near && fits && elements <= max_size;
            elements = elements.saturating_add(block.region.len() as u64);
            range.end = range.end.max(if joins { end } else { 0 });
            joins
        };
        let (blocks, later) = rest.split_at(rest.iter().take_while(joins).count());
        reads.push(Read { file: first.file, blocks });
        rest = later;
    }
    reads
}

#[cfg(test)]
mod tests {
    use shardkeep_array::Region;
    use shardkeep_format::codec::Codec;

    use super::*;
    use crate::read::Coding;

    #[test]
    fn reads_end_at_files_gaps_and_the_size_limit() {
        let block = |(file, offset, length)| Block {
            array: 0,
            region: Region::whole(&[]),
            file,
            offset,
            length,
            padding: 0,
            coding: Coding::Tile(Codec::Raw),
            hash: None,
        };
        let places = [(0, 0, 10), (0, 12, 8), (0, 30, 60), (0, 90, 60), (1, 0, 500), (1, 0, 500)];
        let blocks = places.map(block);
        let reads = plan_reads(&blocks, 100, 2);
        let found: Vec<_> = reads.iter().map(|r| (r.file, r.range(), r.blocks.len())).collect();
        assert_eq!(found, [(0, 0..20, 2), (0, 30..90, 1), (0, 90..150, 1), (1, 0..500, 2)]);
    }
}
