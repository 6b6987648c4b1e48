//! Counts, hashes and encodes a tile in one pass over its memory.
//!
//! Each block is copied once into the nearest cache, and all three read that copy. So the hash fits
//! the stored bytes even if the array's owner changes it meanwhile.

use shardkeep_array::{DType, count_nonfinite, prefetch};

use super::window::{Window, WindowReader, WindowWriter};
use crate::{Hash, Hasher};

/// Small blocks spread the requests to memory evenly among the work, so that the two overlap.
const BLOCK: usize = 1 << 10;
/// How far ahead of the work the input and the output are asked for.
const AHEAD: usize = 4 << 10;
const _: () = assert!(BLOCK.is_multiple_of(WindowReader::PART_MULTIPLE));

#[repr(align(64))]
struct Block([u8; BLOCK]);

#[derive(Debug, PartialEq, Eq)]
pub struct EncodedTile {
    pub length: usize,
    /// Of the elements.
    pub hash: Hash,
    /// How many of the elements are NaN or infinite.
    pub nonfinite: u64,
}

/// Writes the tile that lies in `parts` to `out`, as [`Window::encode`] does.
pub fn encode_in_one_pass(
    parts: &[&[u8]],
    dtype: DType,
    window: Window,
    out: &mut [u8],
) -> Option<EncodedTile> {
    let size = parts.iter().map(|part| part.len()).sum();
    let mut writer = WindowWriter::new(window, size, out)?;
    let mut hasher = Hasher::new(size);
    let mut nonfinite = 0;
    let mut block = Block([0; BLOCK]);
    let mut source = Cursor::new(parts);
    let mut ahead = Cursor::new(parts);
    ahead.take(AHEAD, |_| {});
    for start in (0..size).step_by(BLOCK) {
        let block = &mut block.0[..BLOCK.min(size - start)];
        let mut filled = 0;
        source.take(block.len(), |piece| {
            block[filled..filled + piece.len()].copy_from_slice(piece);
            filled += piece.len();
        });
        ahead.take(BLOCK, prefetch);
        writer.prefetch(AHEAD, BLOCK);
        nonfinite += count_nonfinite(dtype, block);
        hasher.write(block);
        writer.write(block)?;
    }
    Some(EncodedTile { length: writer.finish()?, hash: hasher.finish(), nonfinite })
}

/// A position in bytes that lie in several parts.
struct Cursor<'a> {
    current: &'a [u8],
    later: &'a [&'a [u8]],
}

impl<'a> Cursor<'a> {
    fn new(parts: &'a [&'a [u8]]) -> Self {
        Self { current: &[], later: parts }
    }

    /// Visits the next `count` bytes, or as many as are left.
    fn take(&mut self, mut count: usize, mut visit: impl FnMut(&'a [u8])) {
        while count > 0 {
            if self.current.is_empty() {
                let Some(next) = self.later.split_off_first() else { return };
                self.current = next;
            }
            let (piece, rest) = self.current.split_at(count.min(self.current.len()));
            visit(piece);
            self.current = rest;
            count -= piece.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::Sample;

    #[test]
    fn one_pass_gives_what_three_do_however_the_tile_is_cut() {
        let value = |i: u32| if i % 1000 == 7 { f32::NAN } else { (i as f32).sin() };
        let tile: Vec<_> = (0..30_006).flat_map(|i| value(i).to_le_bytes()).collect();
        for dtype in [DType::Float32, DType::Complex64] {
            let window = Sample::of(&tile, dtype).window.unwrap();
            let mut expected = vec![0; tile.len()];
            let length = window.encode(&tile, &mut expected).unwrap();
            for part in [1032, BLOCK, 10_000, tile.len()] {
                let mut out = vec![0xaa; tile.len()];
                let parts: Vec<_> = tile.chunks(part).collect();
                let encoded = encode_in_one_pass(&parts, dtype, window, &mut out);
                assert_eq!(
                    encoded,
                    Some(EncodedTile { length, hash: Hash::of(&tile), nonfinite: 30 })
                );
                assert_eq!(out[..length], expected[..length]);
            }
            let outside = vec![0x11; tile.len()];
            assert_eq!(encode_in_one_pass(&[&outside], dtype, window, &mut expected), None);
        }
    }
}
