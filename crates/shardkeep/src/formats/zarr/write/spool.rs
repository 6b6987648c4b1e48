//! A file that one thread writes from start to end, and the turns that such threads take at the CPU.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use shardkeep_array::Buffer;
use shardkeep_store::sync::{Condvar, Mutex};
use shardkeep_store::{Store, Writer};

use crate::Result;
use crate::error::During;
use crate::runtime::ThreadGroup;

/// There are more threads than cores, so that some can wait for storage. Those that encode hold a core.
pub(super) struct Cores {
    free: Mutex<usize>,
    released: Condvar,
}

pub(super) struct Core<'a>(&'a Cores);

impl Cores {
    pub fn new(count: usize) -> Self {
        Self { free: Mutex::new(count), released: Condvar::new() }
    }

    fn take(&self) -> Core<'_> {
        let mut free = self.released.wait_while(self.free.lock(), Duration::MAX, |free| *free == 0);
        *free -= 1;
        Core(self)
    }
}

impl Drop for Core<'_> {
    fn drop(&mut self) {
        *self.0.free.lock() += 1;
        self.0.released.notify_one();
    }
}

/// The file appears when it is finished, and leaves nothing if it is dropped before.
pub(super) struct Spool {
    store: Arc<dyn Store>,
    pub name: Arc<str>,
    size_hint: u64,
    /// Opened when the buffer is first full, so that a small file is made with its exact size.
    file: Option<Box<dyn Writer>>,
    buffer: Buffer,
    filled: usize,
    pub length: u64,
}

impl Spool {
    /// `buffer` is a whole number of pages.
    pub fn new(store: &Arc<dyn Store>, name: &str, size_hint: u64, buffer: Buffer) -> Self {
        let (store, name) = (Arc::clone(store), name.into());
        Self { store, name, size_hint, file: None, buffer, filled: 0, length: 0 }
    }

    /// Waits for a core, and appends what `encode` writes. The core is let go during each write.
    /// An error of ours comes back inside the `io::Error`.
    pub fn append(
        &mut self,
        cores: &Cores,
        group: &ThreadGroup<'_>,
        encode: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<()> {
        encode(&mut Sink { spool: self, core: Some(cores.take()), cores, group })
    }

    /// Makes the file durable, but not yet its name. Gives the buffer back.
    pub fn finish(mut self) -> Result<Buffer> {
        let (size, store, name) = (self.length, Arc::clone(&self.store), Arc::clone(&self.name));
        self.size_hint = size;
        self.drain().and_then(|file| file.finish(size)).during("write", &*store, &name)?;
        Ok(self.buffer)
    }

    fn drain(&mut self) -> io::Result<&dyn Writer> {
        let file = match &mut self.file {
            Some(file) => file,
            slot => slot.insert(self.store.stage(&self.name, self.size_hint, true)?),
        };
        let padded = self.filled.next_multiple_of(file.alignment());
        self.buffer[std::mem::take(&mut self.filled)..padded].fill(0);
        file.append(&self.buffer[..padded]).map(|_| &**file)
    }
}

struct Sink<'a> {
    spool: &'a mut Spool,
    core: Option<Core<'a>>,
    cores: &'a Cores,
    group: &'a ThreadGroup<'a>,
}

impl Write for Sink<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let spool = &mut *self.spool;
        if spool.filled == spool.buffer.len() {
            self.core = None;
            let drained = spool.drain().map(drop).during("write", &*spool.store, &spool.name);
            drained.and_then(|()| self.group.check()).map_err(io::Error::other)?;
            self.core = Some(self.cores.take());
        }
        let count = bytes.len().min(spool.buffer.len() - spool.filled);
        spool.buffer[spool.filled..][..count].copy_from_slice(&bytes[..count]);
        spool.filled += count;
        spool.length += count as u64;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
