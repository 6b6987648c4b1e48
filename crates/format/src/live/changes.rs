//! The changes to one tile, as gaps and differences that lie apart, so that each compresses well.

use crate::codec::patch::{LONGEST_NUMBER, add_difference, find_changes, put_number, take_number};

/// Among gaps, this byte skips so many words, and the gap goes on in the next.
const LONG_GAP: u8 = u8::MAX;

/// What turns a tile into its successor.
#[derive(Clone, Copy)]
pub struct Change<'a> {
    /// If there are none, `differences` is the whole new tile.
    pub gaps: &'a [u8],
    pub differences: &'a [u8],
}

impl<'a> Change<'a> {
    pub fn whole(tile: &'a [u8]) -> Self {
        Self { gaps: &[], differences: tile }
    }

    /// Changes a tile whose words have `width` bytes. `None` if this does not fit it.
    pub fn apply(self, tile: &mut [u8], width: usize) -> Option<()> {
        match width {
            _ if self.gaps.is_empty() => (tile.len() == self.differences.len())
                .then(|| tile.copy_from_slice(self.differences)),
            1 => self.add::<1>(tile),
            2 => self.add::<2>(tile),
            4 => self.add::<4>(tile),
            _ => self.add::<8>(tile),
        }
    }

    fn add<const WIDTH: usize>(mut self, tile: &mut [u8]) -> Option<()> {
        let words = tile.as_chunks_mut::<WIDTH>().0;
        let mut next_word = 0;
        for &gap in self.gaps {
            next_word += usize::from(gap);
            if gap != LONG_GAP {
                add_difference(words.get_mut(next_word)?, take_number(&mut self.differences)?);
                next_word += 1;
            }
        }
        self.differences.is_empty().then_some(())
    }
}

/// Compares a tile with its successor, one run of bytes after another.
#[derive(Default)]
pub struct ChangeFinder {
    gaps: Vec<u8>,
    differences: Vec<u8>,
    /// Words that have been compared, and those of them that differ.
    compared: usize,
    pub changed: usize,
    /// The word after the last that differs.
    next_word: usize,
}

impl ChangeFinder {
    /// Starts on another tile.
    pub fn clear(&mut self) {
        self.gaps.clear();
        self.differences.clear();
        self.compared = 0;
        self.changed = 0;
        self.next_word = 0;
    }

    /// Takes the next words of both tiles, which have `width` bytes each.
    pub fn compare(&mut self, old: &[u8], new: &[u8], width: usize) {
        match width {
            1 => find_changes::<1>(old, new, |word, difference| self.note(word, difference)),
            2 => find_changes::<2>(old, new, |word, difference| self.note(word, difference)),
            4 => find_changes::<4>(old, new, |word, difference| self.note(word, difference)),
            _ => find_changes::<8>(old, new, |word, difference| self.note(word, difference)),
        };
        self.compared += new.len() / width;
    }

    #[inline(always)]
    fn note(&mut self, word: usize, difference: u64) -> Option<()> {
        let word = self.compared + word;
        let mut gap = word - self.next_word;
        while gap >= usize::from(LONG_GAP) {
            self.gaps.push(LONG_GAP);
            gap -= usize::from(LONG_GAP);
        }
        self.gaps.push(gap as u8);
        push_number(&mut self.differences, difference);
        self.next_word = word + 1;
        self.changed += 1;
        Some(())
    }

    /// `None` if no word differs.
    pub fn change(&self) -> Option<Change<'_>> {
        (self.changed > 0).then_some(Change { gaps: &self.gaps, differences: &self.differences })
    }
}

#[inline(always)]
pub(super) fn push_number(stream: &mut Vec<u8>, number: u64) {
    if number < 0x80 {
        return stream.push(number as u8);
    }
    let mut bytes = [0; LONGEST_NUMBER];
    let length = put_number(&mut bytes, number);
    stream.extend_from_slice(&bytes[..length]);
}
