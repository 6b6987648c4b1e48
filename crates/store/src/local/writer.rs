//! Extends a local file from many threads, by direct I/O where the file system allows it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{PoisonError, RwLock};

use shardkeep_array::PAGE;
use tracing::debug;

use super::LocalStore;
use super::access::{self, Access};
use super::os::{self, FileSystem};
use crate::Writer;

/// Without direct I/O the file is synced this often. That keeps dirty pages from piling up, and lets
/// the pipeline feel the speed of the storage and not that of the page cache.
const SYNC_EVERY: u64 = 32 << 20;

pub(super) struct LocalWriter {
    path: PathBuf,
    /// `None` once it is finished.
    file: RwLock<Option<File>>,
    end: AtomicU64,
    alignment: usize,
    is_direct: AtomicBool,
    /// A mount of a bucket uploads a file once only if it is written in order, synced only at its
    /// end, and never truncated. So it gets no padding, which rules out direct I/O.
    is_streamed: bool,
}

impl LocalWriter {
    pub fn create(
        store: &LocalStore,
        name: &str,
        size_hint: u64,
        access: Option<Access>,
    ) -> io::Result<Self> {
        let path = store.path(name);
        let file = access::create_file(&path, access)?;
        let is_streamed = store.file_system == FileSystem::Fuse;
        let is_direct = store.features.direct_io
            && !is_streamed
            && os::set_direct(&file, true).inspect_err(|error| log_buffered(&path, error)).is_ok();
        // Direct writes that extend a file run one at a time, and those within it in parallel. The
        // hint is only an estimate, so a disk that lacks room for it may still have enough.
        if is_direct
            && size_hint > 0
            && let Err(error) = os::preallocate(&file, size_hint)
        {
            debug!("{path:?} cannot be preallocated, so it grows as it is written: {error}");
            let _ = file.set_len(0);
        }
        Ok(Self {
            path,
            file: RwLock::new(Some(file)),
            end: AtomicU64::new(0),
            alignment: if is_direct { PAGE } else { 1 },
            is_direct: AtomicBool::new(is_direct),
            is_streamed,
        })
    }

    /// Writes to the next free range, and returns its offset.
    fn write(&self, file: Option<&File>, bytes: &[u8]) -> io::Result<u64> {
        let file = file.ok_or_else(closed)?;
        let offset = self.end.fetch_add(bytes.len() as u64, Relaxed);
        if self.is_direct.load(Relaxed) {
            match file.write_all_at(bytes, offset) {
                Err(error) if os::is_refusal(&error) => log_buffered(&self.path, &error),
                result => return result.map(|()| offset),
            }
            os::set_direct(file, false)?;
            self.is_direct.store(false, Relaxed);
        }
        file.write_all_at(bytes, offset)?;
        if !self.is_streamed && offset / SYNC_EVERY != (offset + bytes.len() as u64) / SYNC_EVERY {
            os::sync_data(file)?;
        }
        Ok(offset)
    }
}

fn log_buffered(path: &Path, error: &io::Error) {
    debug!("direct I/O to {path:?} was refused, so the page cache is used: {error}");
}

fn closed() -> io::Error {
    io::Error::other("it is already closed")
}

impl Writer for LocalWriter {
    fn alignment(&self) -> usize {
        self.alignment
    }

    fn append(&self, bytes: &[u8]) -> io::Result<u64> {
        if self.is_streamed {
            // The exclusive lock makes writes arrive in the order of their offsets.
            self.write(self.file.write().unwrap_or_else(PoisonError::into_inner).as_ref(), bytes)
        } else {
            self.write(self.file.read().unwrap_or_else(PoisonError::into_inner).as_ref(), bytes)
        }
    }

    fn finish(&self, size: u64) -> io::Result<()> {
        let file =
            self.file.write().unwrap_or_else(PoisonError::into_inner).take().ok_or_else(closed)?;
        if file.metadata()?.len() != size {
            file.set_len(size)?;
        }
        os::sync(&file)?;
        os::close(file)
    }
}
