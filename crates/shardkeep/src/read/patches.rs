//! Fetches the patches of the blocks of a read, which lie in other files than the blocks do.

use std::ops::Range;

use shardkeep_array::Buffer;
use shardkeep_format::codec::patch::is_intact;
use shardkeep_format::printable;
use shardkeep_store::Reader;

use super::arrivals::Piece;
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
    /// Ranges that have been downloaded ahead, each with its file.
    downloaded: Vec<(usize, Piece)>,
}

impl<'a> PatchReader<'a> {
    pub fn new(store: &'a ReadFolder, files: &'a [DataFile], read_size: usize) -> Self {
        let (open, scratch, fetched, downloaded) = Default::default();
        Self { store, files, read_size: read_size as u64, open, scratch, fetched, downloaded }
    }

    pub fn add(&mut self, file: usize, piece: Piece) {
        self.downloaded.push((file, piece));
    }

    /// The checked bytes of `patch`, or else what is wrong with its block. The patches of the `later`
    /// blocks come along if they are near.
    pub fn read(&mut self, patch: &Patch, later: &[Block]) -> Result<Result<&[u8], String>> {
        let file = &self.files[patch.file];
        let range = patch.range();
        let holds =
            |(file, piece): &(usize, Piece)| *file == patch.file && covers(&piece.range, &range);
        if let Some(position) = self.downloaded.iter().position(holds) {
            let (_, piece) = &self.downloaded[position];
            return Ok(checked(patch, file, &piece[(range.start - piece.range.start) as usize..]));
        }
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
        if !covers(&self.fetched.0, &range) {
            let wanted =
                with_neighbours(patch, later, self.read_size, self.store.tuning().read_gap);
            let fetched = reader.fetch(wanted.clone(), &mut self.scratch);
            self.fetched = (wanted, fetched.during("read", self.store, &file.name)?.start);
        }
        let start = self.fetched.1 + (range.start - self.fetched.0.start) as usize;
        Ok(checked(patch, file, &self.scratch[start..]))
    }
}

fn covers(outer: &Range<u64>, inner: &Range<u64>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

/// The patch with which `bytes` start, or else what is wrong with its block.
fn checked<'b>(patch: &Patch, file: &DataFile, bytes: &'b [u8]) -> Result<&'b [u8], String> {
    let (stored, rest) = bytes.split_at(patch.length as usize);
    if is_intact(stored) && rest[..patch.padding.into()].iter().all(|&byte| byte == 0) {
        return Ok(stored);
    }
    let Patch { offset, .. } = patch;
    Err(format!("has a patch that fails its checksum in {} at byte {offset}", file.name))
}

/// The files and ranges that hold the patches of `blocks`, as far as `max_bytes` go.
pub(super) fn first_requests(
    blocks: &[Block],
    max_bytes: u64,
    max_gap: u64,
) -> Vec<(usize, Range<u64>)> {
    let mut requests = Vec::new();
    let mut left = max_bytes;
    for (at, block) in blocks.iter().enumerate() {
        let Some(patch) = block.patch().filter(|patch| patch.length > 0) else { continue };
        if requests.iter().any(|(file, range)| *file == patch.file && covers(range, &patch.range()))
        {
            continue;
        }
        let range = with_neighbours(patch, &blocks[at..], left, max_gap);
        let Some(rest) = left.checked_sub(range.end - range.start) else { break };
        left = rest;
        requests.push((patch.file, range));
    }
    requests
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
