//! The bounded pipeline that writes one process's tiles.
//!
//! Three kinds of thread take part, joined by channels:
//!
//! 1. The caller pushes batches of tiles into the feed.
//! 2. Workers, one a core, take batches, and hash and encode each tile into a buffer.
//! 3. Writers take full buffers, append them to the packs, and hand them back empty.
//!
//! So a buffer is empty, with one worker, queued, or with one writer. The number of buffers bounds
//! the memory, and the length of the queue tells whether storage is the bottleneck. Where a write is
//! CPU work there are no writers, and workers append their own buffers.
//!
//! The end travels the same way: the feed is dropped, the workers flush and end, and then the writers
//! do. An error or a cancellation does not, so every wait on a channel looks for one now and then.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use shardkeep_array::Buffer;
use shardkeep_format::Hash;
use shardkeep_format::codec::Encoder;
use shardkeep_format::native::{FileName, Index, Record, SaveId, Tile, TileKey};
use shardkeep_store::sync::Mutex;
use shardkeep_store::{Store, Tuning};

use super::base::Base;
use super::encode::{Compression, Effort, WriteBuffer, compress};
use super::feed::{Batch, HeldPiece, Intake};
use super::packs::Packs;
use super::plan::TILE_BYTES;
use super::{Plan, ProcessReport};
use crate::error::During;
use crate::formats::native::history::{self, CheckpointKey, Seen};
use crate::runtime::{Budget, Monitor, POLL, ThreadGroup};
use crate::{Error, Result};

/// A worker's gathered tile, and the codec's frame.
const SCRATCH: usize = 2 * TILE_BYTES;
/// Each open pack in an object store holds a part, so few are open.
const PARTS_PER_LANE: usize = 8;

pub struct WriteOptions<'a> {
    pub compression: Compression,
    pub budget: Budget,
    /// An earlier checkpoint whose unchanged tiles are shared.
    pub base: Option<std::sync::Arc<dyn Store>>,
    /// Whether to write everything, and not to fail, if the base cannot be opened.
    pub base_is_optional: bool,
    pub monitor: &'a Monitor,
}

/// How many threads and buffers fit a budget.
#[derive(Debug)]
struct Sizing {
    workers: usize,
    writers: usize,
    /// The most packs that may be open at once.
    lanes: usize,
    /// On their way to an object store.
    parts: usize,
    buffers: usize,
    buffer_size: usize,
}

impl Sizing {
    fn new(budget: Budget, tuning: Tuning, bytes: u64) -> Self {
        if tuning.part_size == 0 {
            return Self::within(budget, tuning, bytes);
        }
        // Up to two thirds of the memory go to the parts that an object store holds. One is spare, for
        // the end of a pack.
        let budget = budget.suited_to(tuning);
        let held = (budget.memory / 3 * 2 / tuning.part_size).max(3) - 1;
        let parts = (held - held.div_ceil(PARTS_PER_LANE + 1)).min(tuning.in_flight);
        let lanes = parts.div_ceil(PARTS_PER_LANE);
        let memory = budget.memory.saturating_sub((parts + lanes) * tuning.part_size);
        // Writers only copy into parts. A lane's second one goes on while the first finishes a pack.
        let tuning = Tuning { in_flight: 2 * lanes, ..tuning };
        Self { lanes, parts, ..Self::within(Budget { memory, ..budget }, tuning, bytes) }
    }

    fn within(budget: Budget, tuning: Tuning, bytes: u64) -> Self {
        let useful = (bytes as usize).div_ceil(tuning.write_size).max(1);
        let per_worker = SCRATCH + 2 * WriteBuffer::SMALLEST;
        let workers = budget.threads.min(budget.memory / per_worker).clamp(1, useful);
        let room = budget.memory.saturating_sub(workers * SCRATCH);
        // More workers deserve more requests in flight, and as many buffers again queue behind those.
        let writers =
            if tuning.in_flight == 0 { 0 } else { tuning.in_flight.max(workers / 2).min(useful) };
        let wanted = workers + 2 * writers;
        let whole_tiles = room / wanted / WriteBuffer::SMALLEST * WriteBuffer::SMALLEST;
        let buffer_size =
            whole_tiles.min(tuning.write_size).min(bytes as usize).max(WriteBuffer::SMALLEST);
        let buffers = (room / buffer_size).clamp(workers + 1, wanted.max(workers + 1));
        let writers = writers.min((buffers - workers).div_ceil(2));
        let lanes = if writers == 0 { workers } else { writers };
        Self { workers, writers, lanes, parts: 0, buffers, buffer_size }
    }
}

/// What the workers found, apart from the tiles that they wrote.
#[derive(Default)]
struct Findings {
    tiles: usize,
    reused: Vec<Record>,
    /// For each compared array, a sum over its tiles that does not depend on their order.
    digests: BTreeMap<usize, u128>,
}

struct Pipeline<'a> {
    plan: &'a Plan,
    options: &'a WriteOptions<'a>,
    sizing: Sizing,
    group: ThreadGroup<'a>,
    packs: &'a Packs<'a>,
    base: Option<&'a Base>,
    hand_back: Sender<WriteBuffer>,
    empty: Receiver<WriteBuffer>,
    buffers_made: AtomicUsize,
    findings: Mutex<Findings>,
}

/// Writes the tiles that arrive at `intake`, and their index. All is durable on return, but for the
/// folder's own entries.
pub fn write_tiles(
    intake: Intake,
    store: &dyn Store,
    id: SaveId,
    options: &WriteOptions<'_>,
) -> Result<ProcessReport> {
    let Intake { plan, batches } = intake;
    let (tiles, bytes) = plan.workload();
    options.monitor.expect(bytes);
    let sizing = Sizing::new(options.budget, store.tuning(), bytes);
    store.set_parts_in_flight(sizing.parts);
    let packs = Packs::new(store, id, plan.process, bytes, sizing.lanes);
    let mut base = match options.base.clone().map(|base| Base::link(base, &packs, plan.process)) {
        Some(Err(_)) if options.base_is_optional => None,
        linked => linked.transpose()?,
    };
    let mut seen =
        Seen { known_rank: Some(plan.process), first_new_pack: Some(0), ..Seen::default() };
    if let Some(base) = &mut base {
        base.check(&packs, options.budget, options.monitor)?;
        seen = base.successor();
    }
    let (hand_back, empty) = crossbeam_channel::unbounded();
    let pipeline = Pipeline {
        plan: &plan,
        options,
        sizing,
        group: ThreadGroup::new(options.monitor),
        packs: &packs,
        base: base.as_ref(),
        hand_back,
        empty,
        buffers_made: AtomicUsize::new(0),
        findings: Mutex::default(),
    };
    let buffer_size = pipeline.sizing.buffer_size;
    let findings = pipeline.run(batches)?;
    options.monitor.check()?;
    let incomplete = || Error::Mismatch("the save was not given each tile exactly once".into());
    if findings.tiles != tiles {
        return Err(incomplete());
    }
    let shared =
        base.map(|base| base.settle(findings.reused, &packs, buffer_size, options.monitor));
    let shared = shared.transpose()?.unwrap_or_default();
    let mut packed = packs.finish()?;
    let mut written = packed.sizes.iter().sum();
    packed.sizes.iter_mut().zip(shared.sizes).for_each(|(size, linked)| *size += linked);
    packed.records.extend(shared.records);

    let mut index = None;
    if !packed.records.is_empty() {
        let (file, entry) = Index::encode(&packed.sizes, &mut packed.records);
        if packed.records.windows(2).any(|pair| pair[0].key == pair[1].key) {
            return Err(incomplete());
        }
        let name = FileName::Index { id, process: plan.process }.to_string();
        store.put(&name, &file).during("write", store, &name)?;
        written += entry.size;
        index = Some(entry);
    }
    // The primary's sync of the folder does not cover what another host's client has cached.
    if plan.process != 0 {
        store.sync_folder().during("sync", store, "")?;
    }
    history::with_seen(&CheckpointKey { location: store.location(), id }, |known| *known = seen);
    Ok(ProcessReport::new(
        &plan,
        index,
        written,
        findings.digests.into_values().map(Hash).collect(),
    ))
}

impl Pipeline<'_> {
    fn run(self, batches: Receiver<Batch>) -> Result<Findings> {
        let (full, queue) = crossbeam_channel::unbounded();
        thread::scope(|scope| {
            let this = &self;
            for thread in 0..self.sizing.writers {
                let queue = queue.clone();
                self.group.spawn(scope, "sk-write", move || this.write(thread, &queue));
            }
            for thread in 0..self.sizing.workers {
                let (batches, full) = (batches.clone(), full.clone());
                self.group.spawn(scope, "sk-encode", move || {
                    Worker::new(this, thread, full).run(&batches)
                });
            }
            drop((full, batches));
        });
        self.group.finish().map(|()| self.findings.into_inner())
    }

    /// The next item, or `None` once its senders are gone.
    fn receive<T>(&self, channel: &Receiver<T>) -> Result<Option<T>> {
        loop {
            self.group.check()?;
            match channel.recv_timeout(POLL) {
                Ok(item) => return Ok(Some(item)),
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
    }

    fn write(&self, thread: usize, queue: &Receiver<WriteBuffer>) -> Result<()> {
        while let Some(buffer) = self.receive(queue)? {
            self.store_buffer(thread, buffer)?;
        }
        Ok(())
    }

    fn store_buffer(&self, thread: usize, mut buffer: WriteBuffer) -> Result<()> {
        self.packs.append(thread, &mut buffer)?;
        self.hand_back.send(buffer).map_err(|_| Error::Cancelled)
    }

    fn empty_buffer(&self) -> Result<WriteBuffer> {
        match self.empty.try_recv() {
            Ok(buffer) => Ok(buffer),
            Err(_) if self.buffers_made.fetch_add(1, Relaxed) < self.sizing.buffers => {
                WriteBuffer::new(self.sizing.buffer_size)
            }
            Err(_) => self.receive(&self.empty)?.ok_or(Error::Cancelled),
        }
    }
}

struct Worker<'a> {
    pipeline: &'a Pipeline<'a>,
    thread: usize,
    full: Sender<WriteBuffer>,
    buffer: Option<WriteBuffer>,
    encoder: Encoder,
    findings: Findings,
    /// Whether this worker's last buffer found all writers busy.
    storage_is_behind: bool,
}

impl<'a> Worker<'a> {
    fn new(pipeline: &'a Pipeline<'a>, thread: usize, full: Sender<WriteBuffer>) -> Self {
        let (encoder, findings) = Default::default();
        Self { pipeline, thread, full, buffer: None, encoder, findings, storage_is_behind: false }
    }

    fn run(mut self, batches: &Receiver<Batch>) -> Result<()> {
        let mut scratch = Buffer::default();
        while let Some(batch) = self.pipeline.receive(batches)? {
            let mut bytes = 0;
            for (held, tile) in batch {
                bytes += self.take(&held, &tile, &mut scratch)? as u64;
            }
            self.pipeline.options.monitor.advance(bytes);
        }
        self.flush()?;
        let mut all = self.pipeline.findings.lock();
        all.tiles += self.findings.tiles;
        all.reused.append(&mut self.findings.reused);
        for (array, digest) in self.findings.digests {
            *all.digests.entry(array).or_default() ^= digest;
        }
        Ok(())
    }

    /// Deals with one tile, and returns its size.
    ///
    /// What is written is hashed in memory of our own. So even an array that its owner changes
    /// meanwhile is stored with checksums that fit it.
    fn take(&mut self, held: &HeldPiece, tile: &Tile, scratch: &mut Buffer) -> Result<usize> {
        let Pipeline { plan, options, base, .. } = self.pipeline;
        let (view, source) = (&held.piece.view, (*held.piece.bytes).as_ref());
        let (dtype, size) = (view.dtype(), tile.region.len() * view.dtype().size());
        let key = TileKey { array: held.array as u32, tile: tile.number };
        let (is_own, effort) =
            (tile.writer == plan.process, options.compression.effort(self.storage_is_behind));
        let mut copy = || -> Result<_> {
            view.gather(
                source,
                &tile.region,
                &mut scratch.reserve(TILE_BYTES).map_err(Error::resources)?[..size],
            );
            Ok(Hash::of(&scratch[..size]))
        };
        // A tile that will not be written needs no copy, so look first where that is likely.
        let seen = match (!is_own || base.is_some()).then(|| view.slices(source, &tile.region)) {
            Some(Some(slices)) => Some(Hash::of_parts(slices)),
            Some(None) => Some(copy()?),
            None => None,
        };
        let hash = match (seen, seen.and_then(|hash| (*base)?.find(hash))) {
            (Some(hash), _) if !is_own => hash,
            (_, Some(record)) => {
                self.findings.reused.push(Record { key, ..*record });
                record.hash
            }
            _ if effort < Effort::Full => {
                let buffer = self.room(size)?;
                let buffer = self.buffer.insert(buffer);
                view.gather(source, &tile.region, &mut buffer.vacancy(size)[..size]);
                buffer.accept_in_place(key, size, dtype, effort)
            }
            _ => {
                let (hash, mut buffer) = (copy()?, self.room(size)?);
                let (codec, length) =
                    compress(&mut self.encoder, &scratch[..size], dtype, buffer.vacancy(size));
                self.buffer.insert(buffer).accept(key, hash, codec, length);
                hash
            }
        };
        self.findings.tiles += 1;
        if plan.compare[held.array] {
            let placed = Hash::of_parts([&tile.number.to_le_bytes()[..], &hash.0.to_le_bytes()]);
            *self.findings.digests.entry(held.array).or_default() ^= placed.0;
        }
        Ok(size)
    }

    /// Takes out a buffer with room for a tile of `size` bytes.
    fn room(&mut self, size: usize) -> Result<WriteBuffer> {
        if self.buffer.as_ref().is_some_and(|buffer| !buffer.has_room(size)) {
            self.flush()?;
        }
        self.buffer.take().map_or_else(|| self.pipeline.empty_buffer(), Ok)
    }

    fn flush(&mut self) -> Result<()> {
        let Some(buffer) = self.buffer.take() else { return Ok(()) };
        if self.pipeline.sizing.writers == 0 {
            return self.pipeline.store_buffer(self.thread, buffer);
        }
        self.storage_is_behind = !self.full.is_empty();
        self.full.send(buffer).map_err(|_| Error::Cancelled)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pipeline_fits_its_budget_on_any_host() {
        let disk =
            Tuning { write_size: 4 << 20, read_size: 0, read_gap: 0, in_flight: 4, part_size: 0 };
        let bucket = Tuning { write_size: 2 << 20, in_flight: 32, part_size: 8 << 20, ..disk };
        let sizing = |memory, threads, tuning| {
            Sizing::new(Budget { memory, threads, is_limited: true }, tuning, 1 << 40)
        };
        for threads in [1, 2, 16, 200] {
            for (tuning, least) in [(disk, 4 << 20), (bucket, 20 << 20)] {
                for memory in [least, least + (6 << 20), 64 << 20, 1 << 30] {
                    let sizing = sizing(memory, threads, tuning);
                    let parts = (sizing.parts + sizing.lanes) * tuning.part_size;
                    let own = sizing.buffers * sizing.buffer_size + sizing.workers * SCRATCH;
                    assert!(own + parts <= memory, "{sizing:?}");
                    assert!(sizing.writers > 0 && sizing.buffers > sizing.workers, "{sizing:?}");
                }
            }
        }
        assert_eq!(sizing(512 << 20, 100, disk).workers, 100);
        assert_eq!(sizing(512 << 20, 16, bucket).parts, 32);
    }
}
