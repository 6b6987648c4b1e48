//! Reads a local file from the page cache where it is there, and past the cache where it is not.

use std::fs::File;
use std::io::{self, ErrorKind, IoSliceMut};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use shardkeep_array::{Buffer, PAGE};
use tracing::debug;

use super::os;
use crate::Reader;

/// Shorter reads gain more from the kernel's read-ahead than from skipping its cache.
const SHORTEST_DIRECT: u64 = 128 << 10;

pub(super) struct LocalReader {
    file: File,
    size: u64,
    /// Present as long as direct I/O is worth trying.
    probe: Option<os::CacheProbe>,
    is_direct: bool,
}

impl LocalReader {
    pub fn open(path: &Path, direct_io: bool) -> io::Result<Self> {
        // Opening a named pipe would wait for a writer.
        if !path.metadata()?.is_file() {
            return Err(io::Error::new(ErrorKind::IsADirectory, "not a regular file"));
        }
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        let probe = (direct_io && size >= SHORTEST_DIRECT).then(|| os::CacheProbe::new(&file));
        Ok(Self { file, size, probe: probe.flatten(), is_direct: false })
    }

    fn wants_direct(&self, range: &Range<u64>) -> bool {
        range.end - range.start >= SHORTEST_DIRECT
            && self.probe.as_ref().is_some_and(|probe| !probe.is_cached(range))
    }

    fn set_direct(&mut self, direct: bool) -> io::Result<()> {
        if self.is_direct != direct {
            os::set_direct(&self.file, direct)?;
            self.is_direct = direct;
        }
        Ok(())
    }

    /// Reads whole pages from `start` until `needed` bytes are there. The last page may be short.
    fn read_direct(&mut self, start: u64, pages: &mut [u8], needed: usize) -> io::Result<()> {
        self.set_direct(true)?;
        let mut filled = 0;
        while filled < needed {
            filled += progress(self.file.read_at(&mut pages[filled..], start + filled as u64))?;
        }
        Ok(())
    }
}

/// The bytes that one read brought: none if it was interrupted, and an error at the end of the file.
fn progress(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if error.kind() == ErrorKind::Interrupted => Ok(0),
        result => result,
    }
}

impl Reader for LocalReader {
    fn size(&self) -> u64 {
        self.size
    }

    fn fetch(&mut self, range: Range<u64>, scratch: &mut Buffer) -> io::Result<Range<usize>> {
        if range.end > self.size {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let lead = range.start as usize % PAGE;
        let end = lead + (range.end - range.start) as usize;
        let pages = scratch.reserve(end.next_multiple_of(PAGE))?;
        if self.wants_direct(&range) {
            match self.read_direct(range.start - lead as u64, pages, end) {
                Err(error) if os::is_refusal(&error) => {
                    debug!("a direct read was refused, so the page cache is used: {error}");
                    self.probe = None;
                }
                result => return result.map(|()| lead..end),
            }
        }
        self.set_direct(false)?;
        self.file.read_exact_at(&mut pages[lead..end], range.start)?;
        Ok(lead..end)
    }

    fn read_in_place(&mut self, mut offset: u64, parts: &mut [&mut [u8]]) -> io::Result<bool> {
        let length: usize = parts.iter().map(|part| part.len()).sum();
        if self.wants_direct(&(offset..offset + length as u64)) {
            return Ok(false);
        }
        self.set_direct(false)?;
        let mut slices: Vec<_> = parts.iter_mut().map(|part| IoSliceMut::new(part)).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            let count = progress(os::read_vectored(&self.file, rest, offset))?;
            IoSliceMut::advance_slices(&mut rest, count);
            offset += count as u64;
        }
        Ok(true)
    }
}
