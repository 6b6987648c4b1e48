//! How the bytes of one tile are stored.

mod one_pass;
pub mod patch;
mod planes;
mod sampling;
mod sketch;
mod transpose;
mod window;

pub use one_pass::{EncodedTile, encode_in_one_pass};
pub(crate) use planes::huffman_only;
use shardkeep_array::DType;
pub use sketch::Sketch;
pub use window::{Sample, Window, WindowReader};

use crate::error::{Result, damaged, ensure};

/// The most that encoding adds to a tile.
pub const OVERHEAD: usize = planes::HEADER;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    /// The bytes themselves.
    Raw = 0,
    /// One element, which fills the tile.
    Repeat = 1,
    /// Byte planes, each entropy-coded where that pays.
    Planes = 2,
    /// Floats whose exponents are short codes within a [`Window`].
    Window = 3,
    /// The [changes](patch) to another tile.
    Patch = 4,
}

impl Codec {
    /// By number.
    pub const ALL: [Self; 5] = [Self::Raw, Self::Repeat, Self::Planes, Self::Window, Self::Patch];
}

/// Encodes tiles. It holds scratch memory, so each thread keeps one.
#[derive(Default)]
pub struct Encoder(planes::Encoder);

impl Encoder {
    /// The one element of which `tile` consists, if it does and has several.
    pub fn repeated(tile: &[u8], dtype: DType) -> Option<&[u8]> {
        let size = dtype.size();
        (tile.len() > size && tile[size..] == tile[..tile.len() - size]).then(|| &tile[..size])
    }

    /// Writes `tile` as [`Codec::Planes`] into `out`, which has room for it and [`OVERHEAD`].
    /// Returns the length, or `None` if it would not be shorter than the tile.
    pub fn planes(&mut self, tile: &[u8], dtype: DType, out: &mut [u8]) -> Option<usize> {
        self.0.encode(tile, dtype.component().size(), out).filter(|&length| length < tile.len())
    }
}

/// Decodes tiles. It holds scratch memory, so each thread keeps one.
#[derive(Default)]
pub struct Decoder(planes::Decoder);

impl Decoder {
    /// Fills all of `tile` from `stored`, which is not a patch.
    pub fn decode(&mut self, codec: Codec, stored: &[u8], tile: &mut [u8]) -> Result<()> {
        match codec {
            Codec::Raw => {
                ensure!(stored.len() == tile.len(), "has the wrong length");
                tile.copy_from_slice(stored);
            }
            Codec::Repeat => {
                let fits = (1..=tile.len()).contains(&stored.len());
                ensure!(fits && tile.len().is_multiple_of(stored.len()), "has the wrong length");
                tile[..stored.len()].copy_from_slice(stored);
                let mut filled = stored.len();
                while filled < tile.len() {
                    let more = filled.min(tile.len() - filled);
                    tile.copy_within(..more, filled);
                    filled += more;
                }
            }
            Codec::Planes => self.0.decode(stored, tile)?,
            Codec::Window => {
                let mut reader = WindowReader::new(stored, tile.len())?;
                reader.read(tile)?;
                reader.finish()?;
            }
            Codec::Patch => return Err(damaged!("is a patch without a base")),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Bell-shaped values around zero, like trained weights.
    fn weights(count: usize) -> impl Iterator<Item = f32> {
        let uniform = |i: usize| crate::Hash::of(&i.to_le_bytes()).0 as u32 as f32 / 4.3e9 - 0.5;
        (0..count).map(move |i| (0..4).map(|j| uniform(4 * i + j)).sum::<f32>() * 0.03)
    }

    fn round_trip(tile: &[u8], dtype: DType) -> usize {
        let mut stored = vec![0; tile.len() + OVERHEAD];
        let Some(length) = Encoder::default().planes(tile, dtype, &mut stored) else {
            return tile.len();
        };
        let mut decoded = vec![0xaa; tile.len()];
        Decoder::default().decode(Codec::Planes, &stored[..length], &mut decoded).unwrap();
        assert_eq!(decoded, tile);
        length
    }

    #[test]
    fn float32_that_holds_bfloat16_shrinks_to_the_size_of_bfloat16() {
        let halves = || weights(100_000).map(|w| (w.to_bits() >> 16) as u16);
        let narrow: Vec<_> = halves().flat_map(u16::to_le_bytes).collect();
        let wide: Vec<_> = halves().flat_map(|h| (u32::from(h) << 16).to_le_bytes()).collect();
        let size = round_trip(&narrow, DType::BFloat16);
        assert!(size < narrow.len() * 70 / 100, "{size}");
        assert!(round_trip(&wide, DType::Float32) < size + 32);
    }

    #[test]
    fn a_repeated_element_is_found_and_restored() {
        let mut tile = [1, 2, 3, 4].repeat(77);
        assert_eq!(Encoder::repeated(&tile, DType::Float32), Some(&[1, 2, 3, 4][..]));
        let mut decoded = vec![0; tile.len()];
        Decoder::default().decode(Codec::Repeat, &[1, 2, 3, 4], &mut decoded).unwrap();
        assert_eq!(decoded, tile);
        tile[307] = 0;
        assert_eq!(Encoder::repeated(&tile, DType::Float32), None);
    }

    proptest! {
        #[test]
        fn planes_round_trip(
            dtype in prop::sample::select(DType::ALL),
            masks in prop::array::uniform16(prop::sample::select(&[0u8, 3, 0x81, 0xff][..])),
            mut tile in prop::collection::vec(any::<u8>(), 0..20_000),
        ) {
            tile.truncate(tile.len() / dtype.size() * dtype.size());
            tile.iter_mut().enumerate().for_each(|(i, byte)| *byte &= masks[i % dtype.size()]);
            round_trip(&tile, dtype);
        }

        #[test]
        fn damaged_planes_never_decode_to_the_tile_with_a_wrong_header(at in 0..17usize, flip in 1..=255u8) {
            let tile: Vec<_> = weights(2000).flat_map(f32::to_le_bytes).collect();
            let mut stored = vec![0; tile.len() + OVERHEAD];
            let length = Encoder::default().planes(&tile, DType::Float32, &mut stored).unwrap();
            stored[at] ^= flip;
            let mut decoded = vec![0; tile.len()];
            let result = Decoder::default().decode(Codec::Planes, &stored[..length], &mut decoded);
            prop_assert!(result.is_err() || decoded != tile);
        }
    }
}
