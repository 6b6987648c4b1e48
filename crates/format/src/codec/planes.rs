//! The float codec: byte planes, of which the predictable ones are Huffman-coded.
//!
//! A header gives the element width and the stored length of each plane. The length tells the form:
//! that of the plane for raw bytes, 1 for a constant, and any other for a zstd frame.

use zstd_safe::{CCtx, CParameter, DCtx, ParamSwitch};

use super::transpose::{merge, split};
use crate::error::{Result, ensure};

const MAX_WIDTH: usize = 8;
pub(super) const HEADER: usize = header_size(MAX_WIDTH);
/// A shorter plane does not pay for a frame and a Huffman table.
const SHORTEST_CODED: usize = 256;

const fn header_size(width: usize) -> usize {
    1 + 4 * width
}

#[derive(Default)]
pub(super) struct Encoder {
    zstd: Option<CCtx<'static>>,
    frame: Vec<u8>,
}

impl Encoder {
    pub fn encode(&mut self, tile: &[u8], width: usize, out: &mut [u8]) -> Option<usize> {
        let count = tile.len() / width;
        if count < SHORTEST_CODED {
            return None;
        }
        // The planes are split in place, then moved down over the room that coding frees.
        let (header, body) = out.split_at_mut(header_size(width));
        split(tile, width, &mut body[..tile.len()]);
        header[0] = width as u8;
        let mut end = 0;
        for (i, slot) in header[1..].as_chunks_mut::<4>().0.iter_mut().enumerate() {
            let range = i * count..(i + 1) * count;
            let plane = &body[range.clone()];
            let length = if plane[1..] == plane[..count - 1] {
                body[end] = plane[0];
                1
            } else if let Some(frame) = self.entropy_code(plane) {
                body[end..end + frame.len()].copy_from_slice(frame);
                frame.len()
            } else {
                if end < range.start {
                    body.copy_within(range, end);
                }
                count
            };
            *slot = (length as u32).to_le_bytes();
            end += length;
        }
        Some(header.len() + end)
    }

    fn entropy_code(&mut self, plane: &[u8]) -> Option<&[u8]> {
        if !looks_predictable(plane) {
            return None;
        }
        if self.zstd.is_none() {
            self.zstd = huffman_only();
        }
        self.frame.clear();
        self.frame.reserve(zstd_safe::compress_bound(plane.len()));
        let length = self.zstd.as_mut()?.compress2(&mut self.frame, plane).ok()?;
        (length < plane.len()).then_some(&self.frame)
    }
}

/// zstd with its match search all but off: weights have no repeats, and searching triples the time.
pub(crate) fn huffman_only() -> Option<CCtx<'static>> {
    let mut zstd = CCtx::try_create()?;
    zstd.set_parameter(CParameter::CompressionLevel(1)).ok()?;
    zstd.set_parameter(CParameter::TargetLength(zstd_safe::BLOCKSIZE_MAX)).ok()?;
    zstd.set_parameter(CParameter::LiteralCompressionMode(ParamSwitch::Enable)).ok()?;
    Some(zstd)
}

/// Whether a sample suggests that coding would save a tenth or so: two of its bytes are equal at
/// least twice as often as in noise.
fn looks_predictable(plane: &[u8]) -> bool {
    const SPOTS: usize = 32;
    const SPOT: usize = SHORTEST_CODED / 8;
    let mut seen = [0u32; 256];
    let mut sampled = 0;
    let mut equal_pairs = 0;
    for stretch in plane.chunks_exact((plane.len() / SPOTS).max(SPOT)) {
        for &byte in &stretch[..SPOT] {
            equal_pairs += seen[usize::from(byte)];
            seen[usize::from(byte)] += 1;
        }
        sampled += SPOT as u32;
    }
    equal_pairs * 128 > sampled * (sampled - 1) / 2
}

#[derive(Default)]
pub(super) struct Decoder {
    zstd: Option<DCtx<'static>>,
    planes: [Vec<u8>; MAX_WIDTH],
}

impl Decoder {
    pub fn decode(&mut self, stored: &[u8], tile: &mut [u8]) -> Result<()> {
        let width = stored.first().map_or(0, |&width| usize::from(width));
        let sound = matches!(width, 1 | 2 | 4 | 8) && tile.len().is_multiple_of(width);
        ensure!(sound && stored.len() >= header_size(width), "has a damaged header");
        let count = tile.len() / width;
        let (header, mut body) = stored.split_at(header_size(width));
        let mut planes: [&[u8]; MAX_WIDTH] = Default::default();
        let lengths =
            header[1..].as_chunks::<4>().0.iter().map(|&n| u32::from_le_bytes(n) as usize);
        for ((length, scratch), plane) in lengths.zip(&mut self.planes).zip(&mut planes) {
            ensure!(length <= body.len(), "has a damaged header");
            (*plane, body) = body.split_at(length);
            if length == count {
                continue;
            }
            scratch.clear();
            if length == 1 {
                scratch.resize(count, plane[0]);
            } else {
                scratch.reserve(count);
                let decoded = self.zstd.get_or_insert_with(DCtx::create).decompress(scratch, plane);
                ensure!(decoded == Ok(count), "does not decompress");
            }
            *plane = scratch;
        }
        ensure!(body.is_empty(), "has a damaged header");
        merge(&planes[..width], tile);
        Ok(())
    }
}
