//! Opens the files that a checkpoint must have, and reads long ranges of them a window at a time.

use std::io::{self, BufRead, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use shardkeep_array::Buffer;
use shardkeep_store::{ReadStore, Reader};

use crate::Result;
use crate::error::During;

/// What is wrong with a file that [`is_pointer`].
pub(crate) const POINTER: &str = "is a Git LFS pointer, and not the data: run `git lfs pull`";

/// Whether a file that starts so only stands in for one that was never downloaded.
pub(crate) fn is_pointer(start: &[u8]) -> bool {
    start.starts_with(b"version https://git-lfs.")
}

/// `None` if there is no such file.
pub(crate) fn open_file(store: &dyn ReadStore, name: &str) -> Result<Option<Box<dyn Reader>>> {
    unless_absent(store.open(name), store, name)
}

fn unless_absent<T>(opened: io::Result<T>, store: &dyn ReadStore, name: &str) -> Result<Option<T>> {
    use ErrorKind::{IsADirectory, NotADirectory, NotFound};
    match opened {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory | IsADirectory) => Ok(None),
        result => result.map(Some).during("open", store, name),
    }
}

/// Opens a file that a checkpoint must have, perhaps at a known size. Damage comes back as a predicate.
pub(crate) fn open_exactly(
    store: &dyn ReadStore,
    name: &str,
    size: Option<u64>,
) -> Result<Result<Box<dyn Reader>, String>> {
    // Sizes are known of our own files, which are never replaced.
    let opened = if size.is_some() { store.open_immutable(name) } else { store.open(name) };
    let Some(mut reader) = unless_absent(opened, store, name)? else {
        return Ok(Err("is missing".into()));
    };
    let found = reader.size();
    Ok(match size.filter(|&size| size != found) {
        None => Ok(reader),
        Some(size) if found < size => Err(unless_pointer(
            &mut *reader,
            format!("is truncated to {found} of its {size} bytes"),
        )),
        Some(size) => {
            Err(unless_pointer(&mut *reader, format!("has {found} bytes and not {size}")))
        }
    })
}

/// `why` a file is of no use, unless the true reason is that it is a pointer.
pub(crate) fn unless_pointer(reader: &mut dyn Reader, why: String) -> String {
    let (size, mut scratch) = (reader.size(), Buffer::default());
    let is_pointer = size < 1024 && reader.read(0..size, &mut scratch).is_ok_and(is_pointer);
    if is_pointer { POINTER.into() } else { why }
}

/// Bytes in memory, as a file.
pub(crate) struct InMemory(pub Arc<Vec<u8>>);

impl Reader for InMemory {
    fn size(&self) -> u64 {
        self.0.len() as u64
    }

    fn read<'a>(&mut self, range: Range<u64>, scratch: &'a mut Buffer) -> io::Result<&'a [u8]> {
        let bytes = self.0.get(range.start as usize..range.end as usize);
        let bytes = bytes.ok_or(ErrorKind::UnexpectedEof)?;
        let copy = scratch.reserve(bytes.len())?;
        copy.copy_from_slice(bytes);
        Ok(copy)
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
            let address = match self.reader.read(start..end, self.scratch) {
                Ok(bytes) => bytes.as_ptr().addr(),
                Err(error) => return Err(self.failure.insert(error).kind().into()),
            };
            let at = address - self.scratch.as_ptr().addr();
            (self.unread, self.unfetched.start) = (at..at + (end - start) as usize, end);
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
