//! The fast float codec: each exponent is a code of a few bits, its place in a window.
//!
//! The top 16 bits of a word are rotated left by one, so that its top byte, the *symbol*, starts with
//! the exponent. Nearly all symbols of a tile lie in a narrow window of values. The highest code is
//! an escape: it says that the symbol is the next byte of a list at the end of the tile.
//!
//! Words are coded in groups of 32, whose codes are stored as bit planes. Every group has the same
//! size, and takes a few dozen vector instructions and no branch that depends on the data.
//!
//! The kernels for AVX2 and NEON are chosen at run time, and tests compare their bytes with those
//! of the portable one. The NEON kernel has passed under QEMU, and has not run on ARM hardware.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
mod choice;
mod groups;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod neon;
mod portable;
#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little")))]
mod shuffles;
#[cfg(test)]
mod tests;

pub use choice::Sample;
pub use groups::Window;
use groups::{GROUP, decode_groups, encode_groups};

use crate::error::{Result, ensure};

const HEADER: usize = 3;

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
    pub fn new(stored: &'a [u8], size: usize) -> Result<Self> {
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
    pub fn read(&mut self, part: &mut [u8]) -> Result<()> {
        ensure!(self.try_read(part).is_some(), "is truncated");
        Ok(())
    }

    fn try_read(&mut self, part: &mut [u8]) -> Option<()> {
        let (length, tail) = self.window.sections(part.len());
        let (words, tail) = part.split_at_mut(part.len() - tail);
        let window = self.window;
        let groups = self.groups.split_off(..length)?;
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
    pub fn finish(self) -> Result<()> {
        let is_used = self.groups.is_empty() && self.tail.is_empty() && self.escapes.is_empty();
        ensure!(is_used, "has the wrong length");
        Ok(())
    }
}
