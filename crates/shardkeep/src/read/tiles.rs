//! Decodes one tile, applies its patch, checks the result, and hands it to the targets.

use shardkeep_array::Buffer;
use shardkeep_format::codec::{Codec, Decoder, WindowReader, patch};
use shardkeep_format::{FormatError, Hash};

use super::targets::BlockOutput;
use crate::{Error, Result};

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
}

/// Decodes straight into a target, and hashes each part while it is in the nearest cache.
fn decode_in_place(stored: &[u8], size: usize, runs: Vec<&mut [u8]>) -> Result<Hash, FormatError> {
    const PART: usize = 16 << 10;
    let mut reader = WindowReader::new(stored, size)?;
    let mut failure = None;
    let parts = runs.into_iter().flat_map(|run| run.chunks_mut(PART)).map_while(|part| {
        failure = reader.read(part).err();
        failure.is_none().then_some(&*part)
    });
    let hash = Hash::of_parts(parts);
    failure.map_or_else(|| reader.finish(), Err).map(|()| hash)
}
