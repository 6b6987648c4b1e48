//! A few bits about a tile, which tell a later save whether a patch is worth trying.

use super::sampling::spots;

const BITS: usize = 32;
/// With every word changed, this few bits differ once in a thousand tiles. With a tenth changed,
/// more do once in ten thousand.
const MOST_DIFFERENT: u32 = 7;

/// One bit of a hash of each of 32 words that are spread over a tile. A word that changes flips its
/// bit half of the time. It is only a hint: no result depends on it. Zero means that there is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sketch(pub u32);

impl Sketch {
    /// `parts` are a tile of words of `width` bytes. They have one length, but for the last.
    pub fn of(parts: &[&[u8]], width: usize) -> Self {
        const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;
        let bits = (0..).zip(spots(parts, width, BITS)).map(|(i, spot)| {
            let word = spot[..width].iter().rev().fold(0, |word, &b| word << 8 | u64::from(b));
            let mixed = word.wrapping_add(i).wrapping_mul(MIXER);
            ((mixed ^ (mixed >> 32)).wrapping_mul(MIXER) >> 63) << i
        });
        Self(bits.sum::<u64>() as u32)
    }

    /// Whether the tiles may be equal.
    pub fn may_equal(self, other: Self) -> bool {
        self.different_bits(other) == 0
    }

    /// Whether the tiles may differ in few enough words for a patch.
    pub fn may_be_near(self, other: Self) -> bool {
        self.different_bits(other) <= MOST_DIFFERENT
    }

    fn different_bits(self, other: Self) -> u32 {
        if self.0 == 0 || other.0 == 0 { 0 } else { (self.0 ^ other.0).count_ones() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Hash;

    #[test]
    fn sketches_tell_sparse_changes_from_dense_ones() {
        let random = |seed: usize, i: usize| Hash::of(&(seed << 20 | i).to_le_bytes()).0 as u16;
        let sketch = |seed, changed_every: u16| {
            let step = |i| if random(seed + 999, i) % changed_every == 0 { 1 } else { 0 };
            let words = (0..2048).map(|i| random(seed, i).wrapping_add(step(i)));
            let tile: Vec<_> = words.flat_map(u16::to_le_bytes).collect();
            assert_eq!(Sketch::of(&[&tile], 2), Sketch::of(&Vec::from_iter(tile.chunks(96)), 2));
            Sketch::of(&[&tile], 2)
        };
        let near = |changed_every| {
            let is_near =
                |&seed: &usize| sketch(seed, u16::MAX).may_be_near(sketch(seed, changed_every));
            (0..100).filter(is_near).count()
        };
        assert_eq!((near(10), near(1)), (100, 0));
    }
}
