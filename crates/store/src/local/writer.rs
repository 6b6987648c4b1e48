//! Extends a local file from many threads, by direct I/O where the file system allows it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use shardkeep_array::PAGE;

use super::os;
use crate::Writer;

/// Without direct I/O the file is synced this often. That keeps dirty pages from piling up, and lets
/// the pipeline feel the speed of the storage and not that of the page cache.
const SYNC_EVERY: u64 = 32 << 20;

pub(super) struct LocalWriter {
    file: File,
    end: AtomicU64,
    alignment: usize,
    is_direct: AtomicBool,
}

impl LocalWriter {
    pub fn new(file: File, size_hint: u64, direct_io: bool) -> Self {
        let direct = direct_io && os::set_direct(&file, true).is_ok();
        // Direct writes that extend a file run one at a time, and those within it in parallel. The
        // hint is only an estimate, so a disk that lacks room for it may still have enough.
        if direct && os::preallocate(&file, size_hint).is_err() {
            let _ = file.set_len(0);
        }
        let alignment = if direct { PAGE } else { 1 };
        Self { file, end: AtomicU64::new(0), alignment, is_direct: AtomicBool::new(direct) }
    }
}

impl Writer for LocalWriter {
    fn alignment(&self) -> usize {
        self.alignment
    }

    fn append(&self, bytes: &[u8]) -> io::Result<u64> {
        let offset = self.end.fetch_add(bytes.len() as u64, Relaxed);
        if self.is_direct.load(Relaxed) {
            match self.file.write_all_at(bytes, offset) {
                Err(error) if os::is_refusal(&error) => os::set_direct(&self.file, false)?,
                result => return result.map(|()| offset),
            }
            self.is_direct.store(false, Relaxed);
        }
        self.file.write_all_at(bytes, offset)?;
        if offset / SYNC_EVERY != (offset + bytes.len() as u64) / SYNC_EVERY {
            self.file.sync_data()?;
        }
        Ok(offset)
    }

    fn finish(&self, size: u64) -> io::Result<()> {
        if self.file.metadata()?.len() != size {
            self.file.set_len(size)?;
        }
        self.file.sync_all()
    }
}
