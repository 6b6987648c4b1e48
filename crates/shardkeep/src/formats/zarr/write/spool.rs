//! A file that one thread writes from start to end, and the turns that such threads take at the CPU.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use shardkeep_array::Buffer;
use shardkeep_store::sync::{Condvar, Mutex};
use shardkeep_store::{SequentialWriter, Store, Writer};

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

pub(super) type Spool = SequentialWriter<Arc<dyn Store>>;

/// Waits for a core, and appends what `encode` writes. The core is let go during each write. An
/// error of ours comes back inside the `io::Error`.
pub(super) fn append(
    spool: &mut Spool,
    cores: &Cores,
    group: &ThreadGroup<'_>,
    encode: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    encode(&mut Sink { spool, core: Some(cores.take()), cores, group })
}

/// The files of one thread that an object store is finishing in the background.
#[derive(Default)]
pub(super) struct Finishing(Vec<WrittenFile>);

struct WrittenFile {
    file: Box<dyn Writer>,
    size: u64,
    location: String,
    name: String,
}

impl Finishing {
    /// Starts to make a file durable, but not yet its name. Gives the buffer back.
    pub fn add(&mut self, spool: Spool) -> Result<Buffer> {
        let location = spool.store().location();
        let name = spool.name().to_owned();
        let size = spool.position();
        let (file, buffer) = spool.into_file().during("write", &location, &name)?;
        file.start_finishing(size).during("write", &location, &name)?;
        self.0.push(WrittenFile { file, size, location, name });
        let mut ended = self.0.extract_if(.., |written| !written.file.is_finishing());
        ended.try_for_each(WrittenFile::finish).map(|()| buffer)
    }

    /// Waits until all files are durable.
    pub fn wait(&mut self) -> Result<()> {
        self.0.drain(..).try_for_each(WrittenFile::finish)
    }
}

impl WrittenFile {
    fn finish(self) -> Result<()> {
        self.file.finish(self.size).during("write", &self.location, &self.name)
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
        if !self.spool.is_full() {
            return self.spool.write(bytes);
        }
        self.core = None;
        let written = self.spool.write(bytes);
        let written = written.during("write", self.spool.store().location(), self.spool.name());
        let count = written
            .and_then(|count| self.group.check().map(|()| count))
            .map_err(io::Error::other)?;
        self.core = Some(self.cores.take());
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
