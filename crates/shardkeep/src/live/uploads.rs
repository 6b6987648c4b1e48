//! Writes one process's parts of a patch, while the changes for the next ones are still being found.

use std::io::ErrorKind;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::thread;

use crossbeam_channel::{Receiver, Sender};
use shardkeep_format::Hash;
use shardkeep_format::live::{FullName, Part, PartEncoder, PartName, TileChange};
use shardkeep_store::sync::Mutex;

use crate::folder::Folder;
use crate::runtime::{Budget, Monitor, ThreadGroup, receive};
use crate::{Error, Result};

/// Bytes in a part before compression. A smaller one would take less time than its request.
const SMALLEST_PART: usize = 128 << 10;
const LARGEST_PART: usize = 8 << 20;
/// A patch is cut into about this many parts, so that they travel side by side.
const PARTS: usize = 28;
/// Its size is guessed to be that of the tiles over this, until it turns out to be larger.
const USUAL_RATIO: usize = 100;

pub(super) struct Uploads {
    patches: Folder,
    version: FullName,
    process: u32,
    budget: Budget,
    /// About the bytes in the tiles that this process writes.
    nbytes: usize,
    /// The parts that have been encoded, and their bytes before compression.
    count: AtomicU32,
    encoded: AtomicUsize,
    pub written: Mutex<Vec<Part>>,
}

impl Uploads {
    pub fn new(
        patches: Folder,
        version: FullName,
        process: u32,
        nbytes: usize,
        budget: Budget,
    ) -> Self {
        let (count, encoded, written) = Default::default();
        Self { patches, version, process, budget, nbytes, count, encoded, written }
    }

    /// Runs `work` on every core, and returns once all that it has added is written.
    pub fn run(
        &self,
        monitor: &Monitor,
        work: impl Fn(&ThreadGroup<'_>, &mut PartWriter<'_>) -> Result<()> + Sync,
    ) -> Result<()> {
        let group = ThreadGroup::new(monitor);
        let (finished, queue) = crossbeam_channel::bounded(self.budget.threads);
        thread::scope(|scope| {
            let group = &group;
            let work = &work;
            for _ in 0..self.budget.threads {
                let (encoder, keys) = Default::default();
                let mut writer =
                    PartWriter { uploads: self, finished: finished.clone(), encoder, keys };
                group.spawn(scope, "sk-compare", move || {
                    work(group, &mut writer)?;
                    writer.flush()
                });
            }
            for _ in 0..self.writers() {
                let queue = queue.clone();
                group.spawn(scope, "sk-write", move || {
                    // An error must be reported before the workers can find the queue closed.
                    group.report(self.write_all(group, &queue));
                    Ok(())
                });
            }
            drop((finished, queue));
        });
        group.finish()
    }

    fn writers(&self) -> usize {
        self.patches.tuning().in_flight.max(1)
    }

    fn part_size(&self) -> usize {
        let expected = self.encoded.load(Relaxed).max(self.nbytes / USUAL_RATIO);
        let room = self.budget.memory / (3 * self.budget.threads + 2 * self.writers());
        (expected / PARTS).min(room).clamp(SMALLEST_PART, LARGEST_PART)
    }

    fn write_all(&self, group: &ThreadGroup<'_>, queue: &Receiver<(Part, Vec<u8>)>) -> Result<()> {
        let FullName { position, id } = self.version;
        while let Some((part, bytes)) = receive(group, queue)? {
            let name = PartName { position, id, process: part.process, number: part.number };
            self.patches.put(&name.to_string(), &bytes)?;
            self.written.lock().push(part);
        }
        Ok(())
    }
}

/// One worker's end of the uploads.
pub(super) struct PartWriter<'a> {
    uploads: &'a Uploads,
    finished: Sender<(Part, Vec<u8>)>,
    encoder: PartEncoder,
    /// Those of the tiles in `encoder`.
    keys: Vec<(usize, u64)>,
}

impl PartWriter<'_> {
    pub fn add(&mut self, tile: &TileChange<'_>) -> Result<()> {
        self.encoder.add(tile);
        self.keys.push(tile.key);
        if self.encoder.size() < self.uploads.part_size() { Ok(()) } else { self.flush() }
    }

    fn flush(&mut self) -> Result<()> {
        let keys = std::mem::take(&mut self.keys);
        let Some((&first, &last)) = keys.iter().min().zip(keys.iter().max()) else { return Ok(()) };
        let Uploads { process, count, encoded, .. } = self.uploads;
        encoded.fetch_add(self.encoder.size(), Relaxed);
        let bytes = self.encoder.finish();
        let bytes = bytes.ok_or_else(|| Error::resources(ErrorKind::OutOfMemory.into()))?;
        let part = Part {
            process: *process,
            number: count.fetch_add(1, Relaxed),
            first,
            last,
            size: bytes.len() as u64,
            hash: Hash::of(&bytes),
        };
        self.finished.send((part, bytes)).map_err(|_| Error::Cancelled)
    }
}
