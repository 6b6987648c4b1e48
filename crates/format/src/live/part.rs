//! A part of a patch: a table of tiles, their gaps and their differences, each as one zstd frame.

use zstd_safe::CCtx;

use super::changes::{Change, push_number};
use crate::codec::huffman_only;
use crate::codec::patch::take_number;
use crate::error::{Result, damaged, ensure};
use crate::{Hash, limits};

/// One tile's entry in a part.
pub struct TileChange<'a> {
    /// The position of its array, and its number there.
    pub key: (usize, u64),
    pub change: Change<'a>,
    check: [u8; 8],
}

impl<'a> TileChange<'a> {
    /// `result` is the tile once it has been changed.
    pub fn new(key: (usize, u64), change: Change<'a>, result: &[u8]) -> Self {
        Self { key, change, check: check_of(result) }
    }

    /// Returns whether `tile` has become what the publisher had.
    pub fn apply(&self, tile: &mut [u8], width: usize) -> bool {
        self.change.apply(tile, width).is_some() && check_of(tile) == self.check
    }
}

/// Half of the hash, since a small tile's changes take hardly more than a whole one would.
fn check_of(tile: &[u8]) -> [u8; 8] {
    (Hash::of(tile).0 as u64).to_le_bytes()
}

/// The decoded contents of a part.
#[derive(Default)]
pub struct Streams {
    table: Vec<u8>,
    gaps: Vec<u8>,
    differences: Vec<u8>,
}

impl Streams {
    pub fn decode(mut part: &[u8]) -> Result<Self> {
        let table = take_frame(&mut part)?;
        let gaps = take_frame(&mut part)?;
        let differences = take_frame(&mut part)?;
        ensure!(part.is_empty(), "has bytes after its last stream");
        Ok(Self { table, gaps, differences })
    }

    /// The entries in turn. An error is the last.
    pub fn tiles(&self) -> impl Iterator<Item = Result<TileChange<'_>>> {
        let mut rest = Some([&self.table[..], &self.gaps[..], &self.differences[..]]);
        std::iter::from_fn(move || {
            let mut streams = rest.take().filter(|rest| rest.iter().any(|s| !s.is_empty()))?;
            let tile = take_tile(&mut streams).inspect(|_| rest = Some(streams));
            Some(tile.ok_or_else(|| damaged!("has a table that does not fit its streams")))
        })
    }
}

fn take_frame(part: &mut &[u8]) -> Result<Vec<u8>> {
    let undecodable = || damaged!("does not decompress");
    let length = zstd_safe::find_frame_compressed_size(part).map_err(|_| undecodable())?;
    let frame = part.split_off(..length).ok_or_else(undecodable)?;
    let size = zstd_safe::get_frame_content_size(frame).ok().flatten().ok_or_else(undecodable)?;
    let most = limits::PART_BYTES;
    ensure!(size <= most as u64, "has a stream of more than {most} bytes");
    let mut stream = Vec::with_capacity(size as usize);
    zstd_safe::decompress(&mut stream, frame).map_err(|_| undecodable())?;
    Ok(stream)
}

fn take_tile<'a>([table, gaps, differences]: &mut [&'a [u8]; 3]) -> Option<TileChange<'a>> {
    let key = (take_number(table)? as usize, take_number(table)?);
    let gaps = gaps.split_off(..take_number(table)? as usize)?;
    let differences = differences.split_off(..take_number(table)? as usize)?;
    let check = table.split_off(..8)?.try_into().ok()?;
    Some(TileChange { key, change: Change { gaps, differences }, check })
}

/// Gathers the changes to tiles, for one part after another.
#[derive(Default)]
pub struct PartEncoder {
    streams: Streams,
    zstd: Option<CCtx<'static>>,
}

impl PartEncoder {
    pub fn add(&mut self, tile: &TileChange<'_>) {
        let Streams { table, gaps, differences } = &mut self.streams;
        let TileChange { key, change, check } = tile;
        let lengths = [change.gaps.len() as u64, change.differences.len() as u64];
        for number in [key.0 as u64, key.1].into_iter().chain(lengths) {
            push_number(table, number);
        }
        table.extend_from_slice(check);
        gaps.extend_from_slice(change.gaps);
        differences.extend_from_slice(change.differences);
    }

    /// The bytes so far, before compression.
    pub fn size(&self) -> usize {
        let Streams { table, gaps, differences } = &self.streams;
        table.len() + gaps.len() + differences.len()
    }

    /// The part's file, or `None` for lack of memory. The next part starts empty.
    pub fn finish(&mut self) -> Option<Vec<u8>> {
        self.zstd = self.zstd.take().or_else(huffman_only);
        let Streams { table, gaps, differences } = &mut self.streams;
        let mut part = Vec::new();
        for stream in [table, gaps, differences] {
            let mut frame = Vec::with_capacity(zstd_safe::compress_bound(stream.len()));
            self.zstd.as_mut()?.compress2(&mut frame, stream).ok()?;
            part.append(&mut frame);
            stream.clear();
        }
        Some(part)
    }
}
