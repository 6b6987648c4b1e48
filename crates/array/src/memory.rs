//! Zeroed, aligned memory: on huge pages when it is large, since page faults dominate a warm load.
#![allow(unsafe_code)]

use std::io;
use std::ops::{Deref, DerefMut};
use std::slice;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};

/// The alignment that direct I/O needs of addresses, offsets and lengths.
pub const PAGE: usize = 4096;
const HUGE_PAGE: usize = 2 << 20;
/// JAX adopts a host buffer without a copy only at this alignment.
const ALIGNMENT: usize = 64;
/// Below this size, whole pages would waste too much.
const SMALL: usize = 64 << 10;
const SLAB: usize = 64 << 20;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; ALIGNMENT]);

enum Backing {
    Heap(Vec<Line>),
    /// Whole pages of a mapping, from `offset` on, that no other buffer has.
    Pages {
        slab: Arc<MmapRaw>,
        offset: usize,
    },
}

/// Bytes that start as zeros, aligned to at least 64.
pub struct Buffer {
    backing: Backing,
    len: usize,
}

impl Buffer {
    /// A buffer of its own, aligned to [`PAGE`].
    pub fn paged(len: usize) -> io::Result<Self> {
        let mut buffer = Arena::new(len).carve(len.max(1))?;
        buffer.len = len;
        Ok(buffer)
    }

    /// Makes this a [`paged`](Self::paged) buffer of at least `len` bytes. Its contents may be lost.
    pub fn reserve(&mut self, len: usize) -> io::Result<&mut [u8]> {
        if self.len < len || matches!(self.backing, Backing::Heap(_)) {
            *self = Self::paged(len.max(self.len + self.len / 2))?;
        }
        Ok(&mut self[..len])
    }
}

impl Default for Buffer {
    fn default() -> Self {
        Self { backing: Backing::Heap(Vec::new()), len: 0 }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let start = match &self.backing {
            Backing::Heap(lines) => lines.as_ptr().cast(),
            Backing::Pages { slab, offset } => slab.as_ptr().wrapping_add(*offset),
        };
        // SAFETY: the backing holds `len` initialised bytes from `start` that only we refer to.
        unsafe { slice::from_raw_parts(start, self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        let start = match &mut self.backing {
            Backing::Heap(lines) => lines.as_mut_ptr().cast(),
            Backing::Pages { slab, offset } => slab.as_mut_ptr().wrapping_add(*offset),
        };
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(start, self.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    /// Gives the pages back now, so that one long-lived array does not pin its neighbours' memory.
    fn drop(&mut self) {
        if let Backing::Pages { slab, offset } = &self.backing
            && Arc::strong_count(slab) > 1
        {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: these pages belong to this buffer alone, and are never handed out again.
            let _ = unsafe { slab.unchecked_advise_range(advice, *offset, whole_pages(self.len)) };
        }
    }
}

/// Asks the processor to start bringing `bytes` into its cache.
#[inline]
pub fn prefetch(bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    for line in bytes.chunks(size_of::<Line>()) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 has the instruction, and it changes no memory.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().cast()) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = bytes;
}

fn whole_pages(len: usize) -> usize {
    len.next_multiple_of(rustix::param::page_size())
}

/// Carves buffers out of shared mappings, so that those smaller than a huge page still lie on one.
pub struct Arena {
    /// The current mapping, and the offset of its unused part.
    slab: Option<(Arc<MmapRaw>, usize)>,
    expected: usize,
}

impl Arena {
    /// An arena that will be asked for about `expected` bytes in all.
    pub fn new(expected: usize) -> Self {
        Self { slab: None, expected }
    }

    pub fn allocate(&mut self, len: usize) -> io::Result<Buffer> {
        if len >= SMALL {
            return self.carve(len);
        }
        self.expected = self.expected.saturating_sub(len);
        let mut lines = Vec::new();
        let count = len.div_ceil(ALIGNMENT);
        lines.try_reserve_exact(count)?;
        lines.resize(count, Line([0; ALIGNMENT]));
        Ok(Buffer { backing: Backing::Heap(lines), len })
    }

    fn carve(&mut self, len: usize) -> io::Result<Buffer> {
        let size = whole_pages(len);
        let (slab, offset) = match self.slab.take() {
            Some((slab, used)) if slab.len() - used >= size => (slab, used),
            _ => map(size.max(self.expected.min(SLAB)))?,
        };
        self.expected = self.expected.saturating_sub(len);
        self.slab = Some((Arc::clone(&slab), offset + size));
        Ok(Buffer { backing: Backing::Pages { slab, offset }, len })
    }
}

/// A fresh mapping, and the offset in it of `size` bytes that start on a huge page if they fill one.
fn map(size: usize) -> io::Result<(Arc<MmapRaw>, usize)> {
    let slack = if size >= HUGE_PAGE { HUGE_PAGE } else { 0 };
    let slab = MmapRaw::from(MmapOptions::new().len(whole_pages(size) + slack).map_anon()?);
    let offset = if slack > 0 { slab.as_ptr().align_offset(HUGE_PAGE) } else { 0 };
    #[cfg(target_os = "linux")]
    if slack > 0 {
        // Only advice: without huge pages the memory is merely slower to touch.
        let _ = slab.advise_range(memmap2::Advice::HugePage, offset, size);
    }
    Ok((Arc::new(slab), offset))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_zeroed_aligned_and_outlive_their_neighbours() {
        let sizes = [0, 1, SMALL, SMALL + 1, 3 * HUGE_PAGE + 5, 100_000];
        let mut arena = Arena::new(sizes.iter().sum());
        let mut buffers = Vec::from(sizes.map(|size| arena.allocate(size).unwrap()));
        for (buffer, size) in buffers.iter_mut().zip(sizes) {
            assert_eq!((buffer.len(), buffer.as_ptr() as usize % ALIGNMENT), (size, 0));
            assert!(buffer.iter().all(|&byte| byte == 0));
            buffer.fill(7);
        }
        drop(buffers.remove(3));
        assert!(buffers.iter().all(|buffer| buffer.iter().all(|&byte| byte == 7)));
    }
}
