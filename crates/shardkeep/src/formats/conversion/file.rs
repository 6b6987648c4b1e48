//! One file of a conversion's target, with errors that name it.

use std::io::{ErrorKind, Write};

use shardkeep_store::{SequentialWriter, Store};

use crate::error::{During, place};
use crate::{Error, Result};

/// Writes are made one at a time, so each is that many times what the store likes.
const WIDTH: usize = 4;

/// It appears when it is finished, and leaves nothing if it is dropped before.
pub(crate) struct NewFile<'a> {
    store: &'a dyn Store,
    name: &'a str,
    writer: SequentialWriter<&'a dyn Store>,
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
        let memory = memory.min(WIDTH * store.tuning().write_size);
        let writer = SequentialWriter::with_memory(store, name, size, replace, memory);
        Ok(Self { store, name, writer: writer.map_err(Error::resources)? })
    }

    /// Makes `bytes` appear as `name`, all at once.
    pub fn publish(store: &dyn Store, name: &str, bytes: &[u8], replace: bool) -> Result<u64> {
        let mut file = NewFile::new(store, name, replace, bytes.len() as u64, bytes.len())?;
        file.write(bytes)?;
        file.finish()
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.writer.write_all(bytes).during("write", self.store, self.name)
    }

    /// Makes the contents durable, and returns their size.
    pub fn finish(self) -> Result<u64> {
        let size = self.writer.position();
        match self.writer.finish() {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                Err(Error::already_exists(format!(
                    "another program wrote {}/{} first",
                    place(self.store),
                    shardkeep_format::printable(self.name)
                )))
            }
            result => result.map(|_| size).during("write", self.store, self.name),
        }
    }
}
