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
//! CPU work there are no writers, and workers append their own buffers. A worker waits for its reads
//! of the base, to patch or check a tile, so each such read wakes a spare worker, while there are any.
//!
//! The end travels the same way: the feed is dropped, the workers flush and end, and then the writers
//! do. An error or a cancellation does not, so every wait on a channel looks for one now and then.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use shardkeep_format::Hash;
use shardkeep_format::native::{FileName, Index, Record, SaveId};
use shardkeep_store::Store;
use shardkeep_store::sync::Mutex;

use super::base::Base;
use super::encode::{Compression, WriteBuffer};
use super::feed::{Batch, Intake};
use super::packs::Packs;
use super::sizing::Sizing;
use super::worker::{Findings, Worker};
use super::{Plan, ProcessReport};
use crate::error::During;
use crate::formats::native::history::{self, CheckpointKey, Seen};
use crate::runtime::{Budget, Monitor, POLL, ThreadGroup};
use crate::{Error, Result};

pub struct WriteOptions<'a> {
    pub compression: Compression,
    pub budget: Budget,
    /// An earlier checkpoint whose unchanged tiles are shared.
    pub base: Option<std::sync::Arc<dyn Store>>,
    /// Whether to write everything, and not to fail, if the base cannot be opened.
    pub base_is_optional: bool,
    pub monitor: &'a Monitor,
}

pub(super) struct Pipeline<'a> {
    pub plan: &'a Plan,
    pub options: &'a WriteOptions<'a>,
    pub sizing: Sizing,
    pub packs: &'a Packs<'a>,
    pub base: Option<&'a Base>,
    /// Buffers that are queued or being written.
    pub unwritten: AtomicUsize,
    group: ThreadGroup<'a>,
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
    let sizing = Sizing::new(options.budget, store.tuning(), bytes, options.base.is_some());
    store.set_parts_in_flight(sizing.parts);
    let packs = Packs::new(store, id, plan.process, bytes, sizing.lanes);
    let link = |base: std::sync::Arc<dyn Store>| Base::link(base, &packs, &plan, &sizing);
    let mut base = match options.base.clone().map(link) {
        Some(Err(_)) if options.base_is_optional => None,
        linked => linked.transpose()?,
    };
    if let Some(base) = &mut base {
        base.check(&packs, options.budget, options.monitor)?;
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
        unwritten: AtomicUsize::new(0),
        buffers_made: AtomicUsize::new(0),
        findings: Mutex::default(),
    };
    let buffer_size = pipeline.sizing.buffer_size;
    let findings = pipeline.run(batches)?;
    options.monitor.check()?;
    let incomplete = || Error::mismatch("the save was not given each tile exactly once");
    if findings.tiles != tiles {
        return Err(incomplete());
    }
    let all_new =
        Seen { known_rank: Some(plan.process), first_new_pack: Some(0), ..Seen::default() };
    let seen = base.as_ref().map_or(all_new, Base::successor);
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
        if !Record::are_in_order(&packed.records) {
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
    let digests = findings.digests.into_values().map(Hash).collect();
    let mut report = ProcessReport::new(&plan, index, written, digests);
    report.nonfinite = findings.nonfinite;
    Ok(report)
}

impl Pipeline<'_> {
    fn run(self, batches: Receiver<Batch>) -> Result<Findings> {
        let (full, queue) = crossbeam_channel::unbounded();
        let (alarm, wake) = crossbeam_channel::bounded(self.sizing.spare_workers);
        let first_spare = self.sizing.workers - self.sizing.spare_workers;
        thread::scope(|scope| {
            let this = &self;
            for thread in 0..self.sizing.writers {
                let queue = queue.clone();
                self.group.spawn(scope, "sk-write", move || this.write(thread, &queue));
            }
            for thread in 0..self.sizing.workers {
                let (batches, full, wake) = (batches.clone(), full.clone(), &wake);
                let alarm = (thread < first_spare).then(|| alarm.clone());
                self.group.spawn(scope, "sk-encode", move || {
                    if thread < first_spare || this.receive(wake)?.is_some() {
                        let findings = Worker::new(this, thread, &batches, full, alarm).run()?;
                        this.findings.lock().add(findings);
                    }
                    Ok(())
                });
            }
            drop((full, batches, alarm));
        });
        self.group.finish().map(|()| self.findings.into_inner())
    }

    /// The next item, or `None` once its senders are gone.
    pub fn receive<T>(&self, channel: &Receiver<T>) -> Result<Option<T>> {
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
            self.unwritten.fetch_sub(1, Relaxed);
        }
        Ok(())
    }

    pub fn store_buffer(&self, thread: usize, mut buffer: WriteBuffer) -> Result<()> {
        self.packs.append(thread, &mut buffer)?;
        self.hand_back.send(buffer).map_err(|_| Error::Cancelled)
    }

    pub fn empty_buffer(&self) -> Result<WriteBuffer> {
        match self.empty.try_recv() {
            Ok(buffer) => Ok(buffer),
            Err(_) if self.buffers_made.fetch_add(1, Relaxed) < self.sizing.buffers => {
                WriteBuffer::new(self.sizing.buffer_size)
            }
            Err(_) => self.receive(&self.empty)?.ok_or(Error::Cancelled),
        }
    }
}
