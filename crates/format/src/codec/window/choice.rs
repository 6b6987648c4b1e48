//! Chooses a tile's window from a sample of its words.

use shardkeep_array::DType;

use super::Window;
use crate::codec::sampling::spots;

const SPOTS: usize = 32;
/// Words that are looked at in each spot.
const SPOT: usize = 16;
/// In a smaller tile, choosing a window takes longer than writing the bytes that it saves.
const FEWEST_WORDS: usize = 2 * SPOTS * SPOT;
/// A window must save this share of a tile, as one part in so many.
const LEAST_GAIN: usize = 20;

/// What a few hundred words say about a tile of floats.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    /// The window that makes the tile shortest, if any makes it clearly shorter.
    pub window: Option<Window>,
    /// Whether many mantissas end in zeros, as after a cast from a narrower type or after pruning.
    /// The window codec does not gain from that, and an entropy coder does.
    pub has_round_numbers: bool,
}

impl Sample {
    /// Only floats of two and four bytes are looked at, and complex numbers that are made of them.
    pub fn of(tile: &[u8], dtype: DType) -> Self {
        Self::of_parts(&[tile], dtype)
    }

    /// The same for a tile in `parts`, which have one length.
    pub fn of_parts(parts: &[&[u8]], dtype: DType) -> Self {
        let size: usize = parts.iter().map(|part| part.len()).sum();
        let width = dtype.component().size();
        let is_float = dtype.component().is_float();
        if !is_float || !matches!(width, 2 | 4) || size < FEWEST_WORDS * width {
            return Self::default();
        }
        // First how often each symbol occurs, and then how many are less than each.
        let mut below = [0u16; 257];
        let mut round = 0;
        for spot in spots(parts, width, SPOTS) {
            for word in spot.chunks_exact(width).take(SPOT) {
                let symbol = (u16::from_le_bytes([word[width - 2], word[width - 1]]) >> 7) as u8;
                below[usize::from(symbol) + 1] += 1;
                if word[0].is_multiple_of(8) {
                    round += 1;
                }
            }
        }
        for symbol in 1..below.len() {
            below[symbol] += below[symbol - 1];
        }
        let sampled = usize::from(below[256]);
        let covered = |bits: usize| below[(1 << bits) - 1..].iter().zip(&below).map(|(a, b)| a - b);
        let costs = (1..8).map(|bits| {
            let most = covered(bits).max().unwrap_or(0);
            (sampled * bits + 8 * (sampled - usize::from(most)), bits, most)
        });
        let pays = |cost: usize| cost + 8 * sampled * width / LEAST_GAIN <= 8 * sampled;
        let window = costs.min().filter(|&(cost, ..)| pays(cost)).and_then(|(_, bits, most)| {
            let first = covered(bits).position(|count| count == most)?;
            Some(Window { width, bits, first: first as u8 })
        });
        Self { window, has_round_numbers: 2 * round > sampled }
    }
}
