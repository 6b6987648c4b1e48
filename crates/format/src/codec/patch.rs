//! A patch: the words in which a tile differs from an earlier one, its base.
//!
//! After one byte for the width of a word, each change is two variable-length integers: how many
//! words to skip, and what to add to the next. The hash of all that comes last, so that a patch can
//! be checked without its base.

use crate::Hash;
use crate::error::{Result, damaged, ensure};

const HASH: usize = 16;
/// The most bytes in a variable-length integer.
pub(crate) const LONGEST_NUMBER: usize = 10;
/// Words that are compared at once. Their bits fill one mask.
const BLOCK: usize = 64;

/// Writes the patch that turns `base` into `tile`, which are as long and have words of `width`
/// bytes. Returns its length, or `None` as soon as it may not fit `out`.
pub fn encode(base: &[u8], tile: &[u8], width: usize, out: &mut [u8]) -> Option<usize> {
    let (header, body) = out.split_first_mut().filter(|_| base.len() == tile.len())?;
    *header = width as u8;
    let length = 1 + match width {
        1 => write_changes::<1>(base, tile, body),
        2 => write_changes::<2>(base, tile, body),
        4 => write_changes::<4>(base, tile, body),
        8 => write_changes::<8>(base, tile, body),
        _ => None,
    }?;
    let hash = Hash::of(&out[..length]).0.to_le_bytes();
    out.get_mut(length..length + HASH)?.copy_from_slice(&hash);
    Some(length + HASH)
}

fn write_changes<const WIDTH: usize>(base: &[u8], tile: &[u8], out: &mut [u8]) -> Option<usize> {
    let mut length = 0;
    let mut next_word = 0;
    find_changes::<WIDTH>(base, tile, |word, difference| {
        let room = out.get_mut(length..length + 2 * LONGEST_NUMBER)?;
        let gap = put_number(room, (word - next_word) as u64);
        length += gap + put_number(&mut room[gap..], difference);
        next_word = word + 1;
        Some(())
    })?;
    Some(length)
}

/// Visits each word in which `tile` differs from `base`, with its position and what
/// [`add_difference`] must add to it. It stops once `visit` returns `None`.
#[inline(always)]
pub(crate) fn find_changes<const WIDTH: usize>(
    base: &[u8],
    tile: &[u8],
    mut visit: impl FnMut(usize, u64) -> Option<()>,
) -> Option<()> {
    let [base, tile] = [base, tile].map(|bytes| bytes.as_chunks::<WIDTH>().0);
    for (block, (old, new)) in base.chunks(BLOCK).zip(tile.chunks(BLOCK)).enumerate() {
        let mut changed = changed_words(old, new);
        while changed != 0 {
            let i = changed.trailing_zeros() as usize;
            changed &= changed - 1;
            let difference = widen(new[i]).wrapping_sub(widen(old[i]));
            let unused_bits = 64 - 8 * WIDTH;
            visit(block * BLOCK + i, zigzag((difference << unused_bits) as i64 >> unused_bits))?;
        }
    }
    Some(())
}

/// Bit `i` is set if word `i` differs. A whole block is compared in vectors, without a branch.
#[inline(always)]
fn changed_words<const WIDTH: usize>(old: &[[u8; WIDTH]], new: &[[u8; WIDTH]]) -> u64 {
    // Multiplying by this moves the lowest bit of byte `i` to bit `i` of the highest byte.
    const GATHER: u64 = 0x0102_0408_1020_4080;
    let (Some(old), Some(new)) = (old.first_chunk::<BLOCK>(), new.first_chunk::<BLOCK>()) else {
        let words = old.iter().zip(new).enumerate();
        return words.filter(|(_, (old, new))| old != new).map(|(i, _)| 1 << i).sum();
    };
    let differs: [u8; BLOCK] = std::array::from_fn(|i| u8::from(widen(old[i]) != widen(new[i])));
    let mut mask = 0;
    for (i, &flags) in differs.as_chunks().0.iter().enumerate() {
        mask |= (u64::from_le_bytes(flags).wrapping_mul(GATHER) >> 56) << (8 * i);
    }
    mask
}

/// Whether `patch` fits its own hash.
pub fn is_intact(patch: &[u8]) -> bool {
    let parts = patch.split_last_chunk::<HASH>();
    parts.is_some_and(|(body, hash)| Hash::of(body).0.to_le_bytes() == *hash)
}

/// Turns `tile` from the base of `patch` into its result.
pub fn apply(patch: &[u8], tile: &mut [u8]) -> Result<()> {
    ensure!(is_intact(patch), "fails its checksum");
    let applied = match &patch[..patch.len() - HASH] {
        [1, changes @ ..] => add_changes::<1>(changes, tile),
        [2, changes @ ..] => add_changes::<2>(changes, tile),
        [4, changes @ ..] => add_changes::<4>(changes, tile),
        [8, changes @ ..] => add_changes::<8>(changes, tile),
        _ => None,
    };
    applied.ok_or_else(|| damaged!("does not fit its tile"))
}

fn add_changes<const WIDTH: usize>(mut changes: &[u8], tile: &mut [u8]) -> Option<()> {
    let (mut words, []) = tile.as_chunks_mut::<WIDTH>() else { return None };
    while !changes.is_empty() {
        let gap = usize::try_from(take_number(&mut changes)?).ok()?;
        let word;
        (word, words) = words.get_mut(gap..)?.split_first_mut()?;
        add_difference(word, take_number(&mut changes)?);
    }
    Some(())
}

pub(crate) fn add_difference<const WIDTH: usize>(word: &mut [u8; WIDTH], difference: u64) {
    let sum = widen(*word).wrapping_add_signed(unzigzag(difference));
    word.copy_from_slice(&sum.to_le_bytes()[..WIDTH]);
}

fn widen<const WIDTH: usize>(word: [u8; WIDTH]) -> u64 {
    let mut bytes = [0; 8];
    bytes[..WIDTH].copy_from_slice(&word);
    u64::from_le_bytes(bytes)
}

/// Numbers 0, -1, 1, -2, 2 and so on from zero up, so that small ones of either sign are short.
fn zigzag(number: i64) -> u64 {
    ((number << 1) ^ (number >> 63)) as u64
}

fn unzigzag(number: u64) -> i64 {
    (number >> 1) as i64 ^ -((number & 1) as i64)
}

/// Writes `number` as LEB128, and returns its length.
pub(crate) fn put_number(out: &mut [u8], mut number: u64) -> usize {
    let mut last = 0;
    while number >= 0x80 {
        out[last] = number as u8 | 0x80;
        number >>= 7;
        last += 1;
    }
    out[last] = number as u8;
    last + 1
}

pub(crate) fn take_number(bytes: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    for place in 0..LONGEST_NUMBER {
        let &byte = bytes.split_off_first()?;
        number |= u64::from(byte & 0x7f) << (7 * place);
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn sealed(body: &[u8]) -> Vec<u8> {
        [body, &Hash::of(body).0.to_le_bytes()].concat()
    }

    #[test]
    fn a_change_is_a_gap_and_a_signed_difference() {
        let base = [0; 600];
        let mut tile = [0; 600];
        let mut out = [0; 100];
        (tile[2], tile[404], tile[405]) = (3, 0xff, 0xff);
        let length = encode(&base, &tile, 2, &mut out).unwrap();
        assert_eq!(out[..length], sealed(&[2, 1, 6, 0xc8, 1, 1]));
        assert_eq!(encode(&base, &[1; 600], 2, &mut out), None);
    }

    #[test]
    fn a_patch_that_does_not_fit_is_refused() {
        let endless = [&[2, 0][..], &[0x80; 11], &[0]].concat();
        for body in [&[][..], &[3], &[4], &[2, 3, 1], &[2, 2, 1, 0, 1], &[2, 0], &endless] {
            assert!(apply(&sealed(body), &mut [0; 6]).is_err(), "{body:?}");
        }
        let mut patch = sealed(&[2, 2, 1]);
        assert!(apply(&patch, &mut [0; 6]).is_ok());
        patch[2] = 2;
        assert!(apply(&patch, &mut [0; 6]).is_err());
    }

    proptest! {
        #[test]
        fn patches_round_trip(
            width in prop::sample::select(&[1usize, 2, 4, 8][..]),
            mut base in prop::collection::vec(any::<u8>(), 8..3000),
            flips in prop::collection::vec((any::<usize>(), 0..8u32), 0..200),
        ) {
            base.truncate(base.len() / width * width);
            let mut tile = base.clone();
            flips.iter().for_each(|&(at, bit)| tile[at % base.len()] ^= 1u8 << bit);
            let mut patch = vec![0; 4000];
            let length = encode(&base, &tile, width, &mut patch).unwrap();
            prop_assert!(length <= 1 + HASH + flips.len() * (3 + width + 1));
            apply(&patch[..length], &mut base).unwrap();
            prop_assert_eq!(base, tile);
        }
    }
}
