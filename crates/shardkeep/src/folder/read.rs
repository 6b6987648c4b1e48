//! Lists a folder and reads its files.

use std::fmt;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use shardkeep_array::Buffer;
use shardkeep_format::{FormatError, limits, printable};
use shardkeep_store::{Capabilities, Entry, ListStore, ReadStore, Reader, Tuning};

use crate::error::{During, if_there};
use crate::{Error, Result};

/// What is wrong with a file that [`is_pointer`].
const POINTER: &str = "is a Git LFS pointer, and not the data: run `git lfs pull`";
pub(crate) const LONGEST_POINTER: u64 = 1024;

/// A folder that can be read. It need not exist, and a file's name may lead into folders.
#[derive(Clone)]
pub struct ReadFolder(Arc<dyn ReadStore>);

/// The names in a folder, sorted.
#[derive(Default)]
pub struct Listing(pub Vec<String>);

impl Listing {
    pub fn has(&self, name: &str) -> bool {
        self.0.binary_search_by(|other| other.as_str().cmp(name)).is_ok()
    }

    /// All but hidden files, which file managers and NFS leave about.
    pub fn visible(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str).filter(|name| !name.starts_with('.'))
    }
}

/// The folder's path or URL, fit for a message.
impl fmt::Display for ReadFolder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.0.location()))
    }
}

impl ReadFolder {
    pub fn new(store: impl ReadStore + 'static) -> Self {
        Self(Arc::new(store))
    }

    pub(crate) fn shared(store: Arc<dyn ReadStore>) -> Self {
        Self(store)
    }

    pub fn store(&self) -> &Arc<dyn ReadStore> {
        &self.0
    }

    pub fn child(&self, name: &str) -> Self {
        Self(self.0.read_child(name))
    }

    /// The path or URL as it is, for keys. Messages show the folder itself.
    pub fn location(&self) -> String {
        self.0.location()
    }

    pub fn tuning(&self) -> Tuning {
        self.0.tuning()
    }

    pub fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    pub fn is_bucket(&self) -> bool {
        self.capabilities().is_bucket
    }

    /// How many small requests it pays to make at once.
    pub fn threads(&self) -> usize {
        if self.capabilities().has_high_latency { self.tuning().in_flight } else { 1 }
    }

    /// Where a file is on this machine, if it is.
    pub fn local_path(&self, name: &str) -> Option<PathBuf> {
        self.0.local_path(name)
    }

    pub fn is_link(&self, name: &str) -> bool {
        self.local_path(name).is_some_and(|path| path.is_symlink())
    }

    /// Makes the next `open` see the files that other hosts have replaced.
    pub fn refresh(&self) {
        self.0.refresh();
    }

    /// Whether files can be listed and dated. Those of another host can only be opened.
    pub fn can_list(&self) -> bool {
        self.0.as_list_store().is_some()
    }

    fn lister(&self) -> io::Result<&dyn ListStore> {
        self.0.as_list_store().ok_or(ErrorKind::Unsupported.into())
    }

    /// The names of the files and folders in this one, sorted. Fails if there is no such folder.
    pub fn list(&self) -> Result<Vec<String>> {
        let mut names = self.lister().and_then(ListStore::list).during("list", self, "")?;
        names.sort_unstable();
        Ok(names)
    }

    /// As [`list`](Self::list), but a folder that is not there has no names.
    pub fn names(&self) -> Result<Vec<String>> {
        Ok(self.listing("")?.unwrap_or_default().0)
    }

    /// As [`names`](Self::names), with what the listing says of each.
    pub(super) fn entries(&self) -> Result<Vec<Entry>> {
        let entries = self.lister().and_then(ListStore::entries).during("list", self, "");
        let mut entries = unless_absent(entries)?.unwrap_or_default();
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }

    /// The names in the folder `inner`, or in this one for an empty name. `None` if there is no
    /// such folder.
    pub fn listing(&self, inner: &str) -> Result<Option<Listing>> {
        let names = if inner.is_empty() { self.list() } else { self.child(inner).list() };
        Ok(unless_absent(names)?.map(Listing))
    }

    pub fn modified(&self, name: &str) -> Result<SystemTime> {
        self.lister().and_then(|store| store.modified(name)).during("look for", self, name)
    }

    pub fn has(&self, name: &str) -> Result<bool> {
        Ok(if_there(self.modified(name))?.is_some())
    }

    pub fn open(&self, name: &str) -> Result<Box<dyn Reader>> {
        self.0.open(name).during("open", self, name)
    }

    /// As [`open`](Self::open), for a file that is never replaced. Doing it again may cost nothing.
    pub fn open_immutable(&self, name: &str) -> Result<Box<dyn Reader>> {
        self.0.open_immutable(name).during("open", self, name)
    }

    /// `None` if there is no such file.
    pub fn open_if_there(&self, name: &str) -> Result<Option<Box<dyn Reader>>> {
        unless_absent(self.open(name))
    }

    /// Opens a file without which the checkpoint is damaged.
    pub fn open_needed(&self, name: &str) -> Result<Box<dyn Reader>> {
        self.open_if_there(name)?.ok_or_else(|| self.missing(name))
    }

    /// Opens a file that a checkpoint must have, perhaps at a known size. The inner error says what
    /// is wrong with the file.
    pub fn open_exactly(
        &self,
        name: &str,
        size: Option<u64>,
    ) -> Result<Result<Box<dyn Reader>, String>> {
        // Sizes are known of our own files, which are never replaced.
        let opened = if size.is_some() { self.open_immutable(name) } else { self.open(name) };
        let Some(mut reader) = unless_absent(opened)? else { return Ok(Err("is missing".into())) };
        let found = reader.size();
        let why = match size {
            Some(size) if found < size => format!("is truncated to {found} of its {size} bytes"),
            Some(size) if found > size => format!("has {found} bytes and not {size}"),
            _ => return Ok(Ok(reader)),
        };
        Ok(Err(unless_pointer(&mut *reader, why)))
    }

    /// The bytes in `range` of the open file `name`, with no check of what they are.
    pub fn fetch(&self, name: &str, reader: &mut dyn Reader, range: Range<u64>) -> Result<Vec<u8>> {
        Ok(reader.read(range, &mut Buffer::default()).during("read", self, name)?.to_vec())
    }

    /// A range of metadata in a file that is open.
    pub fn read_range(
        &self,
        name: &str,
        reader: &mut dyn Reader,
        range: Range<u64>,
    ) -> Result<Vec<u8>> {
        if range.end > reader.size() {
            let why = format!("is truncated to {} bytes", reader.size());
            return Err(self.damaged(name, &unless_pointer(reader, why)));
        }
        if range.end - range.start > limits::METADATA_BYTES as u64 {
            let why = format!("has more than {} bytes of metadata", limits::METADATA_BYTES);
            return Err(self.damaged(name, &why));
        }
        let is_start = range.start == 0;
        let bytes = self.fetch(name, reader, range)?;
        if is_start && is_pointer(&bytes) { Err(self.damaged(name, POINTER)) } else { Ok(bytes) }
    }

    /// Enough of the start of a file to tell its format by.
    pub fn start(&self, name: &str, reader: &mut dyn Reader) -> Result<Vec<u8>> {
        let size = reader.size();
        self.read_range(name, reader, 0..size.min(32))
    }

    /// A whole file of metadata, if it is there.
    pub fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let Some(mut reader) = self.open_if_there(name)? else { return Ok(None) };
        let size = reader.size();
        self.read_range(name, &mut *reader, 0..size).map(Some)
    }

    /// A whole file that must be there, and is damaged if it has more than `limit` bytes.
    pub fn read_up_to(&self, name: &str, limit: u64) -> Result<Vec<u8>> {
        let mut reader = self.open(name)?;
        let size = reader.size();
        if size > limit {
            return Err(self.damaged(name, &format!("has more than {limit} bytes")));
        }
        self.fetch(name, &mut *reader, 0..size)
    }

    /// The first `length` bytes of a file, or all of a shorter one. It takes a bucket one request.
    pub fn read_start(&self, name: &str, length: u64) -> Result<Vec<u8>> {
        let mut reader = self.0.open_for_start(name, length).during("open", self, name)?;
        let size = reader.size();
        self.fetch(name, &mut *reader, 0..size.min(length))
    }

    /// What `decode` makes of a whole file of metadata, if it is there.
    pub fn decode<T>(
        &self,
        name: &str,
        decode: impl FnOnce(&[u8]) -> Result<T, FormatError>,
    ) -> Result<Option<T>> {
        let decoded = self.read(name)?.map(|bytes| decode(&bytes));
        decoded.transpose().map_err(|error| self.undecodable(name, error))
    }

    pub fn damaged(&self, name: &str, why: &str) -> Error {
        Error::corrupt(format!("{self}: {} {why}", printable(name)))
    }

    pub fn missing(&self, name: &str) -> Error {
        self.damaged(name, "is missing")
    }

    pub fn undecodable(&self, name: &str, error: FormatError) -> Error {
        match error {
            FormatError::Damaged(why) => self.damaged(name, &why),
            FormatError::Unsupported(why) => {
                Error::unsupported(format!("{self}: {} {why}", printable(name)))
            }
        }
    }
}

/// `None` in place of the error that a path leads to nothing, or to the wrong kind of thing.
fn unless_absent<T>(result: Result<T>) -> Result<Option<T>> {
    use ErrorKind::{IsADirectory, NotADirectory, NotFound};
    match result {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory | IsADirectory) => Ok(None),
        result => result.map(Some),
    }
}

/// Whether a file that starts so only stands in for one that was never downloaded.
fn is_pointer(start: &[u8]) -> bool {
    start.starts_with(b"version https://git-lfs.")
}

/// `why` a file is of no use, unless the true reason is that it is a pointer.
pub(crate) fn unless_pointer(reader: &mut dyn Reader, why: String) -> String {
    let size = reader.size();
    let is_pointer = size < LONGEST_POINTER
        && reader.read(0..size, &mut Buffer::default()).is_ok_and(is_pointer);
    if is_pointer { POINTER.into() } else { why }
}
