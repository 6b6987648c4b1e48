//! Writes one file from start to end, in the aligned pieces that a store takes.

use std::io::{self, ErrorKind};

use shardkeep_array::{Buffer, PAGE};
use shardkeep_store::{Store, Writer};

use crate::error::{During, place};
use crate::{Error, Result};

/// Writes are made one at a time, so each is that many times what the store likes.
const WIDTH: usize = 4;

/// It appears when it is finished, and leaves nothing if it is dropped before.
pub(crate) struct NewFile<'a> {
    store: &'a dyn Store,
    name: &'a str,
    writer: Box<dyn Writer>,
    buffer: Buffer,
    used: usize,
    size: u64,
}

impl<'a> NewFile<'a> {
    /// A file of about `size` bytes, written through at most `memory`.
    pub fn new(
        store: &'a dyn Store,
        name: &'a str,
        replace: bool,
        size: u64,
        memory: usize,
    ) -> Result<Self> {
        let length = memory.min(WIDTH * store.tuning().write_size).min(size as usize);
        let buffer =
            Buffer::paged(length.max(1).next_multiple_of(PAGE)).map_err(Error::resources)?;
        let writer = store.stage(name, size, replace).during("create", store, name)?;
        Ok(Self { store, name, writer, buffer, used: 0, size: 0 })
    }

    /// Makes `bytes` appear as `name`, all at once.
    pub fn publish(store: &dyn Store, name: &str, bytes: &[u8], replace: bool) -> Result<u64> {
        let mut file = NewFile::new(store, name, replace, bytes.len() as u64, bytes.len())?;
        file.write(bytes)?;
        file.finish()
    }

    pub fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        self.size += bytes.len() as u64;
        while !bytes.is_empty() {
            let (now, later) = bytes.split_at(bytes.len().min(self.buffer.len() - self.used));
            self.buffer[self.used..][..now.len()].copy_from_slice(now);
            self.used += now.len();
            if self.used == self.buffer.len() {
                self.flush().during("write", self.store, self.name)?;
            }
            bytes = later;
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        match std::mem::take(&mut self.used).next_multiple_of(self.writer.alignment()) {
            0 => Ok(()),
            length => self.writer.append(&self.buffer[..length]).map(drop),
        }
    }

    /// Makes the contents durable, and returns their size.
    pub fn finish(mut self) -> Result<u64> {
        match self.flush().and_then(|()| self.writer.finish(self.size)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                Err(Error::AlreadyExists(format!(
                    "another program wrote {}/{} first",
                    place(self.store),
                    shardkeep_format::printable(self.name)
                )))
            }
            result => result.map(|()| self.size).during("write", self.store, self.name),
        }
    }
}
