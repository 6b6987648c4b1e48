//! The files under a checkpoint's folder, and errors that name them.

use std::io::ErrorKind;
use std::ops::Range;
use std::sync::Arc;

use shardkeep_array::Buffer;
use shardkeep_format::{FormatError, limits, printable};
use shardkeep_store::{ReadStore, Reader};

use super::fetch::{POINTER, is_pointer, open_file, unless_pointer};
use crate::error::{During, place};
use crate::{Error, Result};

#[derive(Clone)]
pub(crate) struct Files {
    pub store: Arc<dyn ReadStore>,
}

/// The names in a folder, sorted.
#[derive(Default)]
pub(crate) struct Listing(pub Vec<String>);

impl Listing {
    pub fn has(&self, name: &str) -> bool {
        self.0.binary_search_by(|other| other.as_str().cmp(name)).is_ok()
    }

    /// All but hidden files, which file managers and NFS leave about.
    pub fn visible(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str).filter(|name| !name.starts_with('.'))
    }
}

impl Files {
    pub fn place(&self) -> String {
        place(&*self.store)
    }

    pub fn damaged(&self, file: &str, why: &str) -> Error {
        Error::corrupt(format!("{}: {} {why}", self.place(), printable(file)))
    }

    pub fn missing(&self, file: &str) -> Error {
        self.damaged(file, "is missing")
    }

    pub fn undecodable(&self, file: &str, error: FormatError) -> Error {
        match error {
            FormatError::Damaged(why) => self.damaged(file, &why),
            FormatError::Unsupported(why) => {
                Error::unsupported(format!("{}: {} {why}", self.place(), printable(file)))
            }
        }
    }

    /// `None` if there is no such folder.
    pub fn list(&self, folder: &str) -> Result<Option<Listing>> {
        let names = if folder.is_empty() {
            self.store.list()
        } else {
            self.store.read_child(folder).list()
        };
        match names {
            Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                Ok(None)
            }
            result => {
                let mut names = result.during("list", &*self.store, folder)?;
                names.sort_unstable();
                Ok(Some(Listing(names)))
            }
        }
    }

    pub fn open(&self, file: &str) -> Result<Option<Box<dyn Reader>>> {
        open_file(&*self.store, file)
    }

    pub fn open_needed(&self, file: &str) -> Result<Box<dyn Reader>> {
        self.open(file)?.ok_or_else(|| self.missing(file))
    }

    /// A range of metadata in a file that is open.
    pub fn read_range(
        &self,
        file: &str,
        reader: &mut dyn Reader,
        range: Range<u64>,
    ) -> Result<Vec<u8>> {
        if range.end > reader.size() {
            let why = format!("is truncated to {} bytes", reader.size());
            return Err(self.damaged(file, &unless_pointer(reader, why)));
        }
        if range.end - range.start > limits::METADATA_BYTES as u64 {
            let why = format!("has more than {} bytes of metadata", limits::METADATA_BYTES);
            return Err(self.damaged(file, &why));
        }
        let (is_start, mut scratch) = (range.start == 0, Buffer::default());
        let bytes = reader.read(range, &mut scratch).during("read", &*self.store, file)?;
        if is_start && is_pointer(bytes) {
            Err(self.damaged(file, POINTER))
        } else {
            Ok(bytes.into())
        }
    }

    /// Enough of the start of a file to tell its format by.
    pub fn start(&self, file: &str, reader: &mut dyn Reader) -> Result<Vec<u8>> {
        let size = reader.size();
        self.read_range(file, reader, 0..size.min(32))
    }

    /// A whole file of metadata, if it is there.
    pub fn read(&self, file: &str) -> Result<Option<Vec<u8>>> {
        let Some(mut reader) = self.open(file)? else { return Ok(None) };
        let size = reader.size();
        self.read_range(file, &mut *reader, 0..size).map(Some)
    }

    pub fn decode<T>(
        &self,
        file: &str,
        decode: impl FnOnce(&[u8]) -> Result<T, FormatError>,
    ) -> Result<Option<T>> {
        let decoded = self.read(file)?.map(|bytes| decode(&bytes));
        decoded.transpose().map_err(|error| self.undecodable(file, error))
    }
}

/// The names of the files and folders in a folder, sorted. None if there is no such folder.
pub fn names(store: &dyn ReadStore) -> Result<Vec<String>> {
    let mut names = match store.list() {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Vec::new()
        }
        result => result.during("list", store, "")?,
    };
    names.sort();
    Ok(names)
}
