//! Copies and compares files, between any two stores.

use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use shardkeep_array::Buffer;
use shardkeep_format::Hash;
use shardkeep_store::IfExists;

use super::{Folder, Inventory, ListedFile};
use crate::Result;
use crate::error::{During, if_there};
use crate::runtime::{Monitor, map_in_parallel};

/// Each holds the buffers of one file.
const MOST_THREADS: usize = 16;

/// A copy between any two stores, through this process.
pub struct Transfer<'a> {
    pub from: &'a Folder,
    pub to: &'a Folder,
    pub monitor: &'a Monitor,
}

impl Transfer<'_> {
    /// Reads each file back before a later rank begins. Files that are there already, with the right
    /// bytes, are not written again.
    pub fn copy(&self, inventory: &Inventory) -> Result<()> {
        inventory.write_in_order(self.to, self.threads(), |ListedFile { name, .. }| {
            if self.has_arrived(name, name)? {
                Ok(())
            } else {
                self.copy_file(name, name, IfExists::Replace)
            }
        })
    }

    /// Whether the target has all these files, with the same bytes.
    pub fn is_done(&self, inventory: &Inventory) -> Result<bool> {
        let is_done = AtomicBool::new(true);
        map_in_parallel(&inventory.files, self.threads(), |file| {
            if is_done.load(Relaxed) && !self.has_arrived(&file.name, &file.name)? {
                is_done.store(false, Relaxed);
            }
            Ok(())
        })?;
        Ok(is_done.into_inner())
    }

    pub(crate) fn threads(&self) -> usize {
        self.from.tuning().in_flight.max(self.to.tuning().in_flight).min(MOST_THREADS)
    }

    /// Whether the file `target` is there, and has the bytes of `source`.
    pub(crate) fn has_arrived(&self, source: &str, target: &str) -> Result<bool> {
        let Some(mut copy) = if_there(self.to.open(target))? else { return Ok(false) };
        let mut original = self.from.open(source)?;
        if copy.size() != original.size() {
            return Ok(false);
        }
        let mut ours = Buffer::default();
        let mut theirs = Buffer::default();
        for range in self.parts(copy.size()) {
            self.monitor.check()?;
            let found = copy.read(range.clone(), &mut ours).during("read", self.to, target)?;
            if found != original.read(range, &mut theirs).during("read", self.from, source)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Has the storage share the bytes, and copies them if it cannot.
    pub(crate) fn link_or_copy(&self, source: &str, target: &str) -> Result<()> {
        self.to
            .link(target, self.from, source)
            .or_else(|_| self.copy_file(source, target, IfExists::Replace))
    }

    /// Copies a file, and reads the copy back.
    pub(crate) fn copy_file(&self, source: &str, target: &str, if_exists: IfExists) -> Result<()> {
        let size = self.from.open(source)?.size();
        let mut writer = self.to.new_file(target, if_exists, size, self.part_size())?;
        let sent = self.read(self.from, source, |bytes| {
            self.monitor.advance(bytes.len() as u64);
            writer.write(bytes)
        })?;
        writer.finish()?;
        if self.read(self.to, target, |_| Ok(()))? != sent {
            let _ = self.to.remove(target);
            return Err(io::Error::other("it reads back with other bytes"))
                .during("write", self.to, target);
        }
        Ok(())
    }

    fn part_size(&self) -> usize {
        self.to.tuning().write_size.max(self.from.tuning().read_size)
    }

    fn parts(&self, size: u64) -> impl Iterator<Item = Range<u64>> + use<> {
        let part_size = self.part_size();
        (0..size).step_by(part_size).map(move |at| at..size.min(at + part_size as u64))
    }

    /// Hands each part of a file to `consume`, and returns their hashes.
    fn read(
        &self,
        store: &Folder,
        name: &str,
        mut consume: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<Vec<Hash>> {
        let mut reader = store.open(name)?;
        let parts = self.parts(reader.size());
        let mut scratch = Buffer::default();
        let hash = |range: Range<u64>| {
            self.monitor.check()?;
            let bytes = reader.read(range, &mut scratch).during("read", store, name)?;
            consume(bytes).map(|()| Hash::of(bytes))
        };
        parts.map(hash).collect()
    }
}
