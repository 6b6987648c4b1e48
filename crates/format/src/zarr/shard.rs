//! The index that leads from a shard of version 3 to its inner chunks.

use std::ops::Range;

use shardkeep_array::Dims;

use crate::error::{Result, damaged, ensure};

const ENTRY: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sharding {
    /// The shape of an inner chunk.
    pub chunks: Dims,
    pub index_at_start: bool,
    pub index_crc32c: bool,
}

impl Sharding {
    /// Where the index of `count` inner chunks lies in a shard of `length` bytes.
    pub fn index_range(&self, count: usize, length: u64) -> Result<Range<u64>> {
        let size = (count * ENTRY + if self.index_crc32c { 4 } else { 0 }) as u64;
        let rest = length.checked_sub(size).ok_or_else(|| damaged!("is truncated"))?;
        Ok(if self.index_at_start { 0..size } else { rest..length })
    }

    /// The bytes of each inner chunk that a shard of `length` bytes holds, in row-major order.
    pub fn decode_index(&self, index: &[u8], length: u64) -> Result<Vec<Option<Range<u64>>>> {
        let (entries, checksum) = index.as_chunks::<ENTRY>();
        let sum = || crc_fast::crc32_iscsi(entries.as_flattened()).to_le_bytes();
        ensure!(
            !self.index_crc32c || checksum == sum(),
            "is truncated or damaged: its index fails its checksum"
        );
        let range = |&entry: &[u8; ENTRY]| {
            let both = u128::from_le_bytes(entry);
            let (start, size) = (both as u64, (both >> 64) as u64);
            match start.checked_add(size).filter(|&end| end <= length) {
                _ if both == u128::MAX => Ok(None),
                Some(end) => Ok(Some(start..end)),
                None => Err(damaged!("is truncated or damaged: its index points past its end")),
            }
        };
        entries.iter().map(range).collect()
    }
}
