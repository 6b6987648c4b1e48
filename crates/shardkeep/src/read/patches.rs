//! Fetches the patches of the blocks of a read, which lie in other files than the blocks do.

use std::ops::Range;

use shardkeep_array::Buffer;
use shardkeep_format::codec::patch::is_intact;
use shardkeep_format::printable;
use shardkeep_store::Reader;

use super::catalog::{Block, DataFile, Patch};
use crate::Result;
use crate::error::During;
use crate::folder::ReadFolder;

/// One thread's window on the files of patches.
pub(super) struct PatchReader<'a> {
    store: &'a ReadFolder,
    files: &'a [DataFile],
    /// Bytes up to which neighbouring patches are fetched together.
    read_size: u64,
    /// The file that was read last, with its position in `files`.
    open: Option<(usize, Box<dyn Reader>)>,
    scratch: Buffer,
    /// The range of that file which is in `scratch`, and where in `scratch` it starts.
    fetched: (Range<u64>, usize),
}

impl<'a> PatchReader<'a> {
    pub fn new(store: &'a ReadFolder, files: &'a [DataFile], read_size: usize) -> Self {
        let (open, scratch, fetched) = Default::default();
        Self { store, files, read_size: read_size as u64, open, scratch, fetched }
    }

    /// The checked bytes of `patch`, or else what is wrong with its block. The patches of the `later`
    /// blocks come along if they are near.
    pub fn read(&mut self, patch: &Patch, later: &[Block]) -> Result<Result<&[u8], String>> {
        let file = &self.files[patch.file];
        let range = patch.range();
        let reader = match self.open.take().filter(|(open, _)| *open == patch.file) {
            Some((_, reader)) => reader,
            None => {
                self.fetched = Default::default();
                match self.store.open_exactly(&file.name, file.size)? {
                    Ok(reader) => reader,
                    Err(why) => {
                        return Ok(Err(format!("cannot be read: {} {why}", printable(&file.name))));
                    }
                }
            }
        };
        let (_, reader) = self.open.insert((patch.file, reader));
        if range.start < self.fetched.0.start || range.end > self.fetched.0.end {
            let wanted =
                with_neighbours(patch, later, self.read_size, self.store.tuning().read_gap);
            let fetched = reader.fetch(wanted.clone(), &mut self.scratch);
            self.fetched = (wanted, fetched.during("read", self.store, &file.name)?.start);
        }
        let start = self.fetched.1 + (range.start - self.fetched.0.start) as usize;
        let bytes = &self.scratch[start..][..(range.end - range.start) as usize];
        let (stored, padding) = bytes.split_at(patch.length as usize);
        if is_intact(stored) && padding.iter().all(|&byte| byte == 0) {
            return Ok(Ok(stored));
        }
        let Patch { offset, .. } = patch;
        Ok(Err(format!("has a patch that fails its checksum in {} at byte {offset}", file.name)))
    }
}

/// The range of `patch`, grown over the patches of the blocks that come next, while they are near.
fn with_neighbours(patch: &Patch, later: &[Block], max_size: u64, max_gap: u64) -> Range<u64> {
    let mut range = patch.range();
    for next in later.iter().filter_map(Block::patch) {
        let Range { start, end } = next.range();
        let is_near = start <= range.end + max_gap && range.start <= end + max_gap;
        let joined = range.start.min(start)..range.end.max(end);
        if next.file != patch.file || !is_near || joined.end - joined.start > max_size {
            break;
        }
        range = joined;
    }
    range
}
