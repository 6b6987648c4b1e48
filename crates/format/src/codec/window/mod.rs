//! The fast float codec: each exponent is a code of a few bits, its place in a window.
//!
//! The top 16 bits of a word are rotated left by one, so that its top byte, the *symbol*, starts with
//! the exponent. Nearly all symbols of a tile lie in a narrow window of values. The highest code is
//! an escape: it says that the symbol is the next byte of a list at the end of the tile.
//!
//! Words are coded in groups of 32, whose codes are stored as bit planes. Every group has the same
//! size, and takes a few dozen vector instructions and no branch that depends on the data.
//!
//! The kernels for AVX-512, AVX2 and NEON are chosen at run time, and tests compare their bytes with
//! those of the portable one. The NEON kernel has passed under QEMU, and has not run on ARM hardware.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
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
use shardkeep_array::prefetch;

use crate::error::{Result, ensure};

const HEADER: usize = 3;

impl Window {
    /// Writes `tile` to `out`, which is at least as long. Returns the length, or `None` if it would
    /// not be shorter than the tile.
    pub fn encode(self, tile: &[u8], out: &mut [u8]) -> Option<usize> {
        let mut writer = WindowWriter::new(self, tile.len(), out)?;
        writer.write(tile)?;
        writer.finish()
    }
}

/// Encodes one tile, a part at a time. Each method gives `None` if the result would not be shorter
/// than the tile.
pub(super) struct WindowWriter<'a> {
    kernel: Kernel,
    window: Window,
    /// The sections of the output that are still to be written.
    groups: &'a mut [u8],
    tail: &'a mut [u8],
    escapes: &'a mut [u8],
    size: usize,
}

impl<'a> WindowWriter<'a> {
    /// `size` is the length of the tile, and `out` is at least as long.
    pub fn new(window: Window, size: usize, out: &'a mut [u8]) -> Option<Self> {
        let (groups, tail) = window.sections(size);
        let (header, body) = out[..size].split_first_chunk_mut::<HEADER>()?;
        *header = [window.width as u8, window.bits as u8, window.first];
        let (groups, body) = body.split_at_mut_checked(groups)?;
        let (tail, escapes) = body.split_at_mut_checked(tail)?;
        Some(Self { kernel: Kernel::detect(), window, groups, tail, escapes, size })
    }

    /// Every part but the last must be a multiple of [`WindowReader::PART_MULTIPLE`].
    pub fn write(&mut self, part: &[u8]) -> Option<()> {
        let window = self.window;
        let (length, tail) = window.sections(part.len());
        let (words, tail) = part.split_at(part.len() - tail);
        let groups = self.groups.split_off_mut(..length)?;
        let escaped = match self.kernel {
            Kernel::Portable => portable::encode(window, words, groups, self.escapes),
            // SAFETY: `Kernel::supported` has found the features that the function needs.
            #[cfg(target_arch = "x86_64")]
            Kernel::Avx2 => unsafe { avx2::encode(window, words, groups, self.escapes) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Kernel::Avx512 => unsafe { avx512::encode(window, words, groups, self.escapes) },
            // SAFETY: as above.
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Kernel::Neon => unsafe { neon::encode(window, words, groups, self.escapes) },
        }?;
        self.escapes.split_off_mut(..escaped)?;
        self.tail.split_off_mut(..tail.len())?.copy_from_slice(tail);
        Some(())
    }

    /// Asks for `length` bytes of the output's memory, `ahead` of where the next part will go.
    pub fn prefetch(&self, ahead: usize, length: usize) {
        prefetch(self.groups.get(ahead..ahead + length).unwrap_or_default());
    }

    /// The length of what was written.
    pub fn finish(self) -> Option<usize> {
        let is_whole = self.groups.is_empty() && self.tail.is_empty();
        (is_whole && !self.escapes.is_empty()).then(|| self.size - self.escapes.len())
    }
}

/// The instructions that code groups. All give the same bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kernel {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
    Neon,
}

impl Kernel {
    /// Those that this processor has, slowest first. No other function makes a vector kernel.
    fn supported() -> impl Iterator<Item = Self> {
        let kernels = [
            Some(Self::Portable),
            #[cfg(target_arch = "x86_64")]
            (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("popcnt"))
                .then_some(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            avx512::is_supported().then_some(Self::Avx512),
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            std::arch::is_aarch64_feature_detected!("neon").then_some(Self::Neon),
        ];
        kernels.into_iter().flatten()
    }

    fn detect() -> Self {
        Self::supported().last().unwrap_or(Self::Portable)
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
            // SAFETY: `Kernel::supported` has found the features that the function needs.
            #[cfg(target_arch = "x86_64")]
            Kernel::Avx2 => unsafe { avx2::decode(window, groups, self.escapes, words) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Kernel::Avx512 => unsafe { avx512::decode(window, groups, self.escapes, words) },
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
