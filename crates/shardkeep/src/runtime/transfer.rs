//! Copies and compares single files, between any two stores.

use std::io::{self, Write};
use std::ops::Range;

use shardkeep_array::Buffer;
use shardkeep_format::Hash;
use shardkeep_store::{SequentialWriter, Store};

use super::Monitor;
use crate::Result;
use crate::error::{During, if_there};

/// A copy between any two stores, through this process.
pub struct Transfer<'a> {
    pub from: &'a dyn Store,
    pub to: &'a dyn Store,
    pub monitor: &'a Monitor,
}

impl Transfer<'_> {
    /// Whether the file `target` is there, and has the bytes of `source`.
    pub(crate) fn has_arrived(&self, source: &str, target: &str) -> Result<bool> {
        let opened = if_there(self.to.open(target)).during("open", self.to, target)?;
        let Some(mut copy) = opened else { return Ok(false) };
        let mut original = self.from.open(source).during("open", self.from, source)?;
        if copy.size() != original.size() {
            return Ok(false);
        }
        let (mut ours, mut theirs) = (Buffer::default(), Buffer::default());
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
        self.to.link(target, self.from, source).or_else(|_| self.copy_file(source, target))
    }

    /// Copies a file in place of any other, and reads the copy back.
    pub(crate) fn copy_file(&self, source: &str, target: &str) -> Result<()> {
        self.write(source, target, true)
    }

    /// As [`copy_file`](Self::copy_file), but fails if `target` exists.
    pub(crate) fn copy_new_file(&self, source: &str, target: &str) -> Result<()> {
        self.write(source, target, false)
    }

    fn write(&self, source: &str, target: &str, replace: bool) -> Result<()> {
        let size = self.from.open(source).during("open", self.from, source)?.size();
        let writer =
            SequentialWriter::with_memory(self.to, target, size, replace, self.part_size());
        let mut writer = writer.during("create", self.to, target)?;
        let sent = self.read(self.from, source, |bytes| {
            self.monitor.advance(bytes.len() as u64);
            writer.write_all(bytes).during("write", self.to, target)
        })?;
        writer.finish().during("write", self.to, target)?;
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
        store: &dyn Store,
        name: &str,
        mut consume: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<Vec<Hash>> {
        let mut reader = store.open(name).during("open", store, name)?;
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
