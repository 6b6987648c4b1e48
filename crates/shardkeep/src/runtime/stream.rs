//! Reads a long range of a file a window at a time, and bytes in memory as a file.

use std::io::{self, BufRead, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use shardkeep_array::Buffer;
use shardkeep_store::Reader;

/// Bytes in memory, as a file.
pub(crate) struct InMemory(pub Arc<Vec<u8>>);

impl Reader for InMemory {
    fn size(&self) -> u64 {
        self.0.len() as u64
    }

    fn fetch(&mut self, range: Range<u64>, scratch: &mut Buffer) -> io::Result<Range<usize>> {
        let bytes = self.0.get(range.start as usize..range.end as usize);
        let bytes = bytes.ok_or(ErrorKind::UnexpectedEof)?;
        scratch.reserve(bytes.len())?.copy_from_slice(bytes);
        Ok(0..bytes.len())
    }
}

/// A range of a file as a stream.
pub(crate) struct Stream<'a> {
    reader: &'a mut dyn Reader,
    scratch: &'a mut Buffer,
    window: u64,
    unfetched: Range<u64>,
    /// Of `scratch`.
    unread: Range<usize>,
    failure: Option<io::Error>,
}

impl<'a> Stream<'a> {
    pub fn new(
        reader: &'a mut dyn Reader,
        scratch: &'a mut Buffer,
        range: Range<u64>,
        window: usize,
    ) -> Self {
        Self {
            reader,
            scratch,
            window: window as u64,
            unfetched: range,
            unread: 0..0,
            failure: None,
        }
    }

    /// The storage's error, if there was one. Whoever read the stream may have taken it for damage.
    pub fn finish(self) -> io::Result<()> {
        self.failure.map_or(Ok(()), Err)
    }
}

impl BufRead for Stream<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.unread.is_empty() && !self.unfetched.is_empty() {
            let start = self.unfetched.start;
            let end = self.unfetched.end.min(start + self.window);
            self.unread = match self.reader.fetch(start..end, self.scratch) {
                Ok(fetched) => fetched,
                Err(error) => return Err(self.failure.insert(error).kind().into()),
            };
            self.unfetched.start = end;
        }
        Ok(&self.scratch[self.unread.clone()])
    }

    fn consume(&mut self, count: usize) {
        self.unread.start += count;
    }
}

impl Read for Stream<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(out).inspect(|&count| self.consume(count))
    }
}

/// Only forwards, and from where it is.
impl Seek for Stream<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Current(count @ 0..) = to else { return Err(ErrorKind::Unsupported.into()) };
        let near = self.unread.len().min(count as usize);
        self.consume(near);
        self.unfetched.start += count as u64 - near as u64;
        Ok(self.unfetched.start - self.unread.len() as u64)
    }
}
