//! The fast float codec: each exponent is a code of a few bits, its place in a window.
//!
//! The top 16 bits of a word are rotated left by one, so that its top byte, the *symbol*, starts with
//! the exponent. Nearly all symbols of a tile lie in a narrow window of values. The highest code is
//! an escape: it says that the symbol is the next byte of a list at the end of the tile.
//!
//! Words are coded in groups of 32, whose codes are stored as bit planes. Every group has the same
//! size, and takes a few dozen vector instructions and no branch that depends on the data.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
mod choice;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod neon;
mod portable;
#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little")))]
mod shuffles;
#[cfg(test)]
mod tests;

pub use choice::Sample;

use crate::FormatError;
use crate::error::ensure;

/// Words in a group.
const GROUP: usize = 32;
const HEADER: usize = 3;

/// How the symbols of one tile are coded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// Bytes in a word: 2 or 4.
    width: usize,
    /// Bits in a code: 1 to 7.
    bits: usize,
    /// The symbol whose code is 0.
    first: u8,
}

impl Window {
    /// Writes `tile` to `out`, which is at least as long. Returns the length, or `None` if it would
    /// not be shorter than the tile.
    pub fn encode(self, tile: &[u8], out: &mut [u8]) -> Option<usize> {
        self.encode_with(Kernel::detect(), tile, out)
    }

    fn encode_with(self, kernel: Kernel, tile: &[u8], out: &mut [u8]) -> Option<usize> {
        let (groups_size, tail_size) = self.sections(tile.len());
        let (words, tail) = tile.split_at(tile.len() - tail_size);
        let (header, body) = out[..tile.len()].split_first_chunk_mut::<HEADER>()?;
        *header = [self.width as u8, self.bits as u8, self.first];
        let (groups, mut escapes) = body.split_at_mut_checked(groups_size)?;
        escapes.split_off_mut(..tail_size)?.copy_from_slice(tail);
        let escaped = match kernel {
            Kernel::Portable => portable::encode(self, words, groups, escapes),
            // SAFETY: `Kernel::detect` has found the features that the function needs.
            #[cfg(target_arch = "x86_64")]
            Kernel::Avx2 => unsafe { avx2::encode(self, words, groups, escapes) },
            // SAFETY: as above.
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Kernel::Neon => unsafe { neon::encode(self, words, groups, escapes) },
        }?;
        Some(HEADER + groups_size + tail_size + escaped).filter(|&length| length < tile.len())
    }

    fn escape(self) -> u8 {
        (1 << self.bits) - 1
    }

    /// Bytes of a group before its bit planes.
    fn uncoded_size(self) -> usize {
        (self.width - 1) * GROUP
    }

    fn group_size(self) -> usize {
        self.uncoded_size() + 4 * self.bits
    }

    /// The bytes of the groups of a tile of `size` bytes, and those of the words after them.
    fn sections(self, size: usize) -> (usize, usize) {
        let decoded = self.width * GROUP;
        (size / decoded * self.group_size(), size % decoded)
    }
}

/// The instructions that code groups. All give the same bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kernel {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
    Neon,
}

impl Kernel {
    /// The fastest that this processor has. No other function makes a vector kernel.
    fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("popcnt") {
            return Self::Avx2;
        }
        #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
        if std::arch::is_aarch64_feature_detected!("neon") {
            return Self::Neon;
        }
        Self::Portable
    }
}

/// Decodes one tile, a part at a time.
pub struct WindowReader<'a> {
    kernel: Kernel,
    window: Window,
    /// The sections of the input that are still to be read.
    groups: &'a [u8],
    tail: &'a [u8],
    escapes: &'a [u8],
}

impl<'a> WindowReader<'a> {
    /// Every part of a tile but its last must be a multiple of this many bytes.
    pub const PART_MULTIPLE: usize = 4 * GROUP;

    /// `size` is the length of the decoded tile.
    pub fn new(stored: &'a [u8], size: usize) -> Result<Self, FormatError> {
        let (&[width, bits, first], body) = stored.split_first_chunk().unwrap_or((&[0; 3], &[]));
        ensure!(matches!((width, bits), (2 | 4, 1..=7)), "has a damaged header");
        let window = Window { width: width.into(), bits: bits.into(), first };
        let (groups, tail) = window.sections(size);
        ensure!(size.is_multiple_of(window.width), "has a damaged header");
        ensure!(groups + tail <= body.len(), "is truncated");
        let (groups, body) = body.split_at(groups);
        let (tail, escapes) = body.split_at(tail);
        Ok(Self { kernel: Kernel::detect(), window, groups, tail, escapes })
    }

    /// Fills the next part.
    pub fn read(&mut self, part: &mut [u8]) -> Result<(), FormatError> {
        ensure!(self.try_read(part).is_some(), "is truncated");
        Ok(())
    }

    fn try_read(&mut self, part: &mut [u8]) -> Option<()> {
        let (length, tail) = self.window.sections(part.len());
        let (words, tail) = part.split_at_mut(part.len() - tail);
        let (window, groups) = (self.window, self.groups.split_off(..length)?);
        let escaped = match self.kernel {
            Kernel::Portable => portable::decode(window, groups, self.escapes, words),
            // SAFETY: `Kernel::detect` has found the features that the function needs.
            #[cfg(target_arch = "x86_64")]
            Kernel::Avx2 => unsafe { avx2::decode(window, groups, self.escapes, words) },
            // SAFETY: as above.
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Kernel::Neon => unsafe { neon::decode(window, groups, self.escapes, words) },
        };
        self.escapes.split_off(..escaped)?;
        tail.copy_from_slice(self.tail.split_off(..tail.len())?);
        Some(())
    }

    /// Fails if any stored byte has not been used.
    pub fn finish(self) -> Result<(), FormatError> {
        let is_used = self.groups.is_empty() && self.tail.is_empty() && self.escapes.is_empty();
        ensure!(is_used, "has the wrong length");
        Ok(())
    }
}

/// The loop that all kernels share. `encode` takes the words of a group, fills the group, puts its
/// escapes at the start of the array, and returns their number. Returns the number of all escapes,
/// or `None` if there may be no room for them.
#[inline(always)]
fn encode_groups(
    window: Window,
    words: &[u8],
    groups: &mut [u8],
    escapes: &mut [u8],
    encode: impl Fn(&[u8], &mut [u8], &mut [u8; GROUP]) -> usize,
) -> Option<usize> {
    let mut escaped = 0;
    let groups = groups.chunks_exact_mut(window.group_size());
    for (words, group) in words.chunks_exact(window.width * GROUP).zip(groups) {
        escaped += encode(words, group, escapes.get_mut(escaped..)?.first_chunk_mut()?);
    }
    Some(escaped)
}

/// The inverse of [`encode_groups`]. Returns how many escapes the groups use, which is more than
/// there are if the tile is damaged.
#[inline(always)]
fn decode_groups(
    window: Window,
    groups: &[u8],
    escapes: &[u8],
    words: &mut [u8],
    decode: impl Fn(&[u8], &[u8; GROUP], &mut [u8]) -> usize,
) -> usize {
    let (mut escaped, mut padded) = (0, [0; GROUP]);
    let groups = groups.chunks_exact(window.group_size());
    for (words, group) in words.chunks_exact_mut(window.width * GROUP).zip(groups) {
        let unused = escapes.get(escaped..).unwrap_or_default();
        let next = unused.first_chunk().unwrap_or_else(|| {
            padded[..unused.len()].copy_from_slice(unused);
            &padded
        });
        escaped += decode(group, next, words);
    }
    escaped
}
