//! Writes a file from start to end.

use std::io::{self, ErrorKind, Read, Write};

use shardkeep_format::printable;
use shardkeep_store::{IfExists, SequentialWriter, Store};

use super::Folder;
use crate::error::During;
use crate::{Error, Result};

/// Writes are made one at a time, so each is that many times what the store likes.
const WIDTH: usize = 4;

/// A file that appears when it is finished, and leaves nothing if it is dropped before.
pub(crate) struct NewFile<'a> {
    pub folder: &'a Folder,
    writer: SequentialWriter<&'a dyn Store>,
}

impl Folder {
    /// Begins a file of about `size` bytes, which is written through at most `memory`.
    pub(crate) fn new_file(
        &self,
        name: &str,
        if_exists: IfExists,
        size: u64,
        memory: usize,
    ) -> Result<NewFile<'_>> {
        let memory = memory.min(WIDTH * self.tuning().write_size);
        let writer = SequentialWriter::with_memory(&**self.store(), name, size, if_exists, memory);
        Ok(NewFile { folder: self, writer: writer.map_err(Error::resources)? })
    }

    /// Makes `bytes` appear as `name`, all at once. Returns their number.
    pub(crate) fn write(&self, name: &str, bytes: &[u8], if_exists: IfExists) -> Result<u64> {
        let mut file = self.new_file(name, if_exists, bytes.len() as u64, bytes.len())?;
        file.write(bytes)?;
        file.finish()
    }
}

impl NewFile<'_> {
    pub fn name(&self) -> &str {
        self.writer.name()
    }

    /// The number of bytes written so far.
    pub fn position(&self) -> u64 {
        self.writer.position()
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.writer.write_all(bytes).during("write", self.folder, self.writer.name())
    }

    /// Writes zeros up to the position `end`.
    pub fn fill_with_zeros(&mut self, end: u64) -> Result<()> {
        let mut zeros = io::repeat(0).take(end.saturating_sub(self.position()));
        io::copy(&mut zeros, &mut self.writer).map(drop).during("write", self.folder, self.name())
    }

    /// Makes the contents durable, and returns their size.
    pub fn finish(self) -> Result<u64> {
        let size = self.position();
        let name = printable(self.writer.name());
        match self.writer.finish() {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(Error::already_exists(
                format!("another program wrote {}/{name} first", self.folder),
            )),
            result => result.map(|_| size).during("write", self.folder, &name),
        }
    }
}
