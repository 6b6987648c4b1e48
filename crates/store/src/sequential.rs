//! Writes a file from start to end, in the aligned pieces that a store takes.

use std::io::{self, Write};
use std::ops::Deref;

use shardkeep_array::{Buffer, PAGE};

use crate::{IfExists, Store, Writer};

/// A [staged](Store::stage) file as an [`io::Write`]. It appears when it is finished, and leaves
/// nothing if it is dropped before.
pub struct SequentialWriter<S> {
    store: S,
    name: String,
    size_hint: u64,
    if_exists: IfExists,
    /// Created when the buffer is first full, so that a small file is made with its exact size.
    file: Option<Box<dyn Writer>>,
    buffer: Buffer,
    filled: usize,
    position: u64,
}

impl<S: Deref<Target: Store>> SequentialWriter<S> {
    /// `buffer` is a whole number of pages, and sets the size of each write. The other arguments are
    /// those of [`Store::stage`].
    pub fn new(store: S, name: &str, size_hint: u64, if_exists: IfExists, buffer: Buffer) -> Self {
        let name = name.to_owned();
        Self { store, name, size_hint, if_exists, file: None, buffer, filled: 0, position: 0 }
    }

    /// Like [`new`](Self::new), with a buffer of its own of about `memory` bytes at most.
    pub fn with_memory(
        store: S,
        name: &str,
        size_hint: u64,
        if_exists: IfExists,
        memory: usize,
    ) -> io::Result<Self> {
        let length = memory.min(size_hint as usize).max(1).next_multiple_of(PAGE);
        Ok(Self::new(store, name, size_hint, if_exists, Buffer::paged(length)?))
    }

    pub fn store(&self) -> &S {
        &self.store
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The number of bytes written so far.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Whether the next write will wait for the storage.
    pub fn is_full(&self) -> bool {
        self.filled == self.buffer.len()
    }

    /// Makes the file appear. Its contents are then durable, but not yet its name. Gives the buffer
    /// back, for the next file.
    pub fn finish(self) -> io::Result<Buffer> {
        let size = self.position;
        let (file, buffer) = self.into_file()?;
        file.finish(size).map(|()| buffer)
    }

    /// Writes the last bytes, and returns the buffer and the file. That has yet to be finished, with
    /// the [`position`](Self::position) as its size.
    pub fn into_file(mut self) -> io::Result<(Box<dyn Writer>, Buffer)> {
        self.size_hint = self.position;
        self.drain()?;
        let file = self.file.ok_or_else(|| io::Error::other("it was never created"))?;
        Ok((file, self.buffer))
    }

    /// Pads the buffer and appends it. So only the last piece of a file may be less than a buffer.
    fn drain(&mut self) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            slot => slot.insert(self.store.stage(&self.name, self.size_hint, self.if_exists)?),
        };
        let padded = self.filled.next_multiple_of(file.alignment());
        self.buffer[self.filled..padded].fill(0);
        if padded > 0 {
            file.append(&self.buffer[..padded])?;
        }
        self.filled = 0;
        Ok(())
    }
}

impl<S: Deref<Target: Store>> Write for SequentialWriter<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.is_full() {
            self.drain().map_err(|error| match error.kind() {
                // Callers such as `write_all` would repeat a cancelled write for ever.
                io::ErrorKind::Interrupted => io::Error::other(error),
                _ => error,
            })?;
        }
        let count = bytes.len().min(self.buffer.len() - self.filled);
        self.buffer[self.filled..][..count].copy_from_slice(&bytes[..count]);
        self.filled += count;
        self.position += count as u64;
        Ok(count)
    }

    /// Does nothing: no byte can be seen before [`finish`](Self::finish).
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
