//! Decodes one tile, applies its patch, checks the result, and hands it to the targets.

use shardkeep_array::{Buffer, Grid, Region};
use shardkeep_format::codec::{Codec, Decoder, WindowReader, patch};
use shardkeep_format::{FormatError, Hash, Hasher};

use super::strided::Strided;
use super::targets::BlockOutput;
use crate::{Error, Result};

/// The most bytes of a tile that are decoded before they are handed over.
const STRIP: usize = 64 << 10;

/// A tile as it came from its file.
pub(super) struct FetchedTile<'a> {
    pub codec: Codec,
    /// With the padding after them.
    pub bytes: &'a [u8],
    pub patch: Option<&'a [u8]>,
    /// Decoded bytes.
    pub size: usize,
}

/// What one thread keeps between tiles.
#[derive(Default)]
pub(super) struct TileDecoder {
    decoded: Buffer,
    decoder: Decoder,
}

impl TileDecoder {
    /// Returns whether the tile is intact. If it is not, its targets may hold garbage.
    pub fn deliver(
        &mut self,
        tile: &FetchedTile<'_>,
        output: &mut BlockOutput<'_>,
    ) -> Result<bool> {
        let block = output.block();
        let &FetchedTile { codec, bytes, patch, size } = tile;
        let (stored, padding) = bytes.split_at(block.length as usize);
        if padding.iter().any(|&byte| byte != 0) {
            return Ok(false);
        }
        if (codec, patch) == (Codec::Window, None)
            && let Some(mut memory) = output.in_place()
        {
            let mut runs = Vec::new();
            memory.runs(&block.region, |run| runs.push(run));
            let is_whole_groups =
                |run: &&mut [u8]| run.len().is_multiple_of(WindowReader::PART_MULTIPLE);
            if runs.iter().rev().skip(1).all(is_whole_groups) {
                let hash = decode_in_place(stored, size, runs);
                return Ok(hash.is_ok_and(|hash| Some(hash) == block.hash));
            }
        }
        if (codec, patch) == (Codec::Window, None)
            && !output.feeds_composites()
            && let Some(strips) = strips(&block.region, size)
        {
            return self.deliver_strips(stored, size, &strips, output);
        }
        let elements = if (codec, patch) == (Codec::Raw, None) && stored.len() == size {
            stored
        } else {
            let elements = self.decoded.reserve(size).map_err(Error::resources)?;
            let is_decoded = self.decoder.decode(codec, stored, elements).is_ok()
                && patch.is_none_or(|changes| patch::apply(changes, elements).is_ok());
            if !is_decoded {
                return Ok(false);
            }
            elements
        };
        if block.hash.is_some_and(|hash| hash != Hash::of(elements)) {
            return Ok(false);
        }
        output.write(&block.region, elements).map(|()| true)
    }

    /// As [`deliver`](Self::deliver), for a slab of a strided array.
    pub fn deliver_slab(
        &mut self,
        array: &Strided,
        stored: &[u8],
        output: &mut BlockOutput<'_>,
    ) -> Result<bool> {
        let slab = &output.block().region;
        if !array.check(slab, std::iter::once(stored)) {
            return Ok(false);
        }
        if array.layout.is_plain() {
            output.write(slab, stored)?;
        } else if output.is_wanted(slab) {
            let size = slab.len() * array.layout.dtype.size();
            let elements = self.decoded.reserve(size).map_err(Error::resources)?;
            array.layout.decode(slab, stored, elements);
            output.write(slab, elements)?;
        }
        Ok(true)
    }

    /// Decodes, hashes and hands over one strip after another, so that each stays in a near cache.
    fn deliver_strips(
        &mut self,
        stored: &[u8],
        size: usize,
        strips: &Grid,
        output: &mut BlockOutput<'_>,
    ) -> Result<bool> {
        let block = output.block();
        let Ok(mut reader) = WindowReader::new(stored, size) else { return Ok(false) };
        let item_size = size / block.region.len();
        let mut hasher = Hasher::new(size);
        // Damage can make a cast fail too. So that error counts only if the tile is intact.
        let mut written = Ok(());
        for strip in (0..strips.count()).map(|number| strips.cell(number)) {
            let elements =
                self.decoded.reserve(strip.len() * item_size).map_err(Error::resources)?;
            if reader.read(elements).is_err() {
                return Ok(false);
            }
            hasher.write(elements);
            written = written.and_then(|()| output.write(&strip, elements));
        }
        if reader.finish().is_err() || Some(hasher.finish()) != block.hash {
            return Ok(false);
        }
        written.map(|()| true)
    }
}

/// Cuts a tile of `size` bytes into strips, if it has several and the window codec can end at each.
fn strips(region: &Region, size: usize) -> Option<Grid> {
    if size <= STRIP {
        return None;
    }
    let item_size = size / region.len();
    let strips = Grid::slabs(region.clone(), STRIP / item_size);
    let is_whole_groups = |number| {
        (strips.cell(number).len() * item_size).is_multiple_of(WindowReader::PART_MULTIPLE)
    };
    (0..strips.count() - 1).all(is_whole_groups).then_some(strips)
}

/// Decodes straight into a target, and hashes each part while it is in the nearest cache.
fn decode_in_place(stored: &[u8], size: usize, runs: Vec<&mut [u8]>) -> Result<Hash, FormatError> {
    const PART: usize = 16 << 10;
    let mut reader = WindowReader::new(stored, size)?;
    let mut hasher = Hasher::new(size);
    for part in runs.into_iter().flat_map(|run| run.chunks_mut(PART)) {
        reader.read(part)?;
        hasher.write(part);
    }
    reader.finish().map(|()| hasher.finish())
}
