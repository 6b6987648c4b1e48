//! Copies files between stores, and reads each back.

use std::io::Write;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, thread};

use shardkeep::Result;
use shardkeep::engine::Monitor;
use shardkeep::engine::array::Buffer;
use shardkeep::engine::format::Hash;
use shardkeep::engine::store::{SequentialWriter, Store};

use crate::error::{Doing, if_there};
use crate::files::{File, Files, place};

const MOST_THREADS: usize = 16;

pub(crate) struct Transfer<'a> {
    pub from: &'a dyn Store,
    pub to: &'a dyn Store,
    pub monitor: &'a Monitor,
}

impl Transfer<'_> {
    /// Copies rank by rank, each durable and checked before the next begins. Files that are there
    /// already, with the right bytes, are not written again.
    pub fn copy(&self, files: &Files) -> Result<()> {
        let folders: Vec<_> = files.folders.iter().map(|name| self.to.child(name)).collect();
        let folders = || [self.to].into_iter().chain(folders.iter().map(|folder| &**folder));
        for folder in folders() {
            folder.create_folder().doing("create", folder.location())?;
        }
        for rank in files.files.chunk_by(|a, b| a.rank() == b.rank()) {
            self.for_all(rank, |file| self.copy_file(file).map(|()| true))?;
            for folder in folders() {
                folder.sync_folder().doing("sync", folder.location())?;
            }
        }
        Ok(())
    }

    /// Whether the target has all these files, with the same bytes.
    pub fn is_done(&self, files: &Files) -> Result<bool> {
        self.for_all(&files.files, |file| self.has_arrived(file))
    }

    /// Whether `test` holds for all `files`. It runs on several at once, until one fails.
    fn for_all(&self, files: &[File], test: impl Fn(&File) -> Result<bool> + Sync) -> Result<bool> {
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(file) = files.get(next.fetch_add(1, Relaxed)) {
                match test(file) {
                    Ok(true) => {}
                    outcome => {
                        next.store(files.len(), Relaxed);
                        return outcome;
                    }
                }
            }
            Ok(true)
        };
        let in_flight = self.from.tuning().in_flight.max(self.to.tuning().in_flight);
        thread::scope(|scope| {
            let others = 1..in_flight.min(MOST_THREADS).min(files.len());
            // With fewer threads than were asked for, the work is only slower.
            let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
            let others: Vec<_> = others.filter_map(spawn).collect();
            others.into_iter().fold(work(), |all, other| {
                let outcome = other.join().unwrap_or_else(|bug| std::panic::resume_unwind(bug));
                Ok(all? & outcome?)
            })
        })
    }

    fn has_arrived(&self, file: &File) -> Result<bool> {
        let opened =
            if_there(self.to.open(&file.name)).doing("open", place(self.to, &file.name))?;
        Ok(opened.is_some_and(|reader| reader.size() == file.size)
            && self.read(self.to, file, |_| Ok(()))? == self.read(self.from, file, |_| Ok(()))?)
    }

    fn copy_file(&self, file: &File) -> Result<()> {
        if self.has_arrived(file)? {
            return Ok(());
        }
        let target = place(self.to, &file.name);
        let memory = self.to.tuning().write_size.max(self.from.tuning().read_size);
        let writer = SequentialWriter::with_memory(self.to, &file.name, file.size, true, memory);
        let mut writer = writer.doing("create", &target)?;
        let sent =
            self.read(self.from, file, |bytes| writer.write_all(bytes).doing("write", &target))?;
        writer.finish().doing("write", &target)?;
        if self.read(self.to, file, |_| Ok(()))? != sent {
            let _ = self.to.remove(&file.name);
            return Err(io::Error::other("it reads back with other bytes")).doing("write", &target);
        }
        Ok(())
    }

    /// Hands each chunk of a file to `consume`, and returns their hashes.
    fn read(
        &self,
        store: &dyn Store,
        file: &File,
        mut consume: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<Vec<Hash>> {
        let source = place(store, &file.name);
        let mut reader = store.open(&file.name).doing("open", &source)?;
        let (size, mut scratch) = (reader.size(), Buffer::default());
        let chunk = self.to.tuning().write_size.max(self.from.tuning().read_size);
        let hash = |range: Range<u64>| {
            self.monitor.check()?;
            let bytes = reader.read(range, &mut scratch).doing("read", &source)?;
            consume(bytes).map(|()| Hash::of(bytes))
        };
        (0..size).step_by(chunk).map(|at| at..size.min(at + chunk as u64)).map(hash).collect()
    }
}
