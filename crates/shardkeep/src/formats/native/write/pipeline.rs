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

use std::thread;

use crossbeam_channel::Receiver;
use shardkeep_format::Hash;
use shardkeep_format::native::{FileName, Index, Record, SaveId};
use shardkeep_store::UploadMemory;
use shardkeep_store::sync::Mutex;

use super::ProcessReport;
use super::base::Base;
use super::feed::{Batch, Intake};
use super::packs::Packs;
use super::shared::{Shared, WriteOptions};
use super::sizing::Sizing;
use super::worker::{Findings, Worker};
use crate::folder::Folder;
use crate::formats::native::history::{self, CheckpointKey, Seen};
use crate::runtime::receive;
use crate::{Error, Result};

/// Writes the tiles that arrive at `intake`, and their index. All is durable on return, but for the
/// folder's own entries.
pub fn write_tiles(
    intake: Intake,
    store: &Folder,
    id: SaveId,
    options: &WriteOptions<'_>,
) -> Result<ProcessReport> {
    let Intake { plan, batches } = intake;
    let (tiles, bytes) = plan.workload();
    options.monitor.expect(bytes);
    let sizing = Sizing::new(options.budget, store.tuning(), bytes, options.base.is_some());
    store.store().set_upload_memory(&UploadMemory::new(sizing.parts * store.tuning().part_size));
    let packs = Packs::new(store, id, plan.process, bytes, sizing.lanes);
    let link = |base: Folder| Base::link(base.read_only(), &packs, &plan, &sizing);
    let mut base = match options.base.clone().map(link) {
        Some(Err(_)) if options.base_is_optional => None,
        linked => linked.transpose()?,
    };
    if let Some(base) = &mut base {
        base.check(&packs, options.budget, options.monitor)?;
    }
    let buffer_size = sizing.buffer_size;
    let findings = run(Shared::new(&plan, options, sizing, &packs, base.as_ref()), batches)?;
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
        store.put(&name, &file)?;
        written += entry.size;
        index = Some(entry);
    }
    // The primary's sync of the folder does not cover what another host's client has cached.
    if plan.process != 0 {
        store.sync()?;
    }
    history::with_seen(&CheckpointKey { location: store.location(), id }, |known| *known = seen);
    let digests = findings.digests.into_values().map(Hash).collect();
    let mut report = ProcessReport::new(&plan, index, written, digests);
    report.nonfinite = findings.nonfinite;
    Ok(report)
}

fn run(shared: Shared<'_>, batches: Receiver<Batch>) -> Result<Findings> {
    let (full, queue) = crossbeam_channel::unbounded();
    let (alarm, wake) = crossbeam_channel::bounded(shared.sizing.spare_workers);
    let first_spare = shared.sizing.workers - shared.sizing.spare_workers;
    let findings = Mutex::<Findings>::default();
    thread::scope(|scope| {
        let shared = &shared;
        let findings = &findings;
        let wake = &wake;
        for thread in 0..shared.sizing.writers {
            let queue = queue.clone();
            shared.group.spawn(scope, "sk-write", move || shared.write(thread, &queue));
        }
        for thread in 0..shared.sizing.workers {
            let batches = batches.clone();
            let full = full.clone();

            let alarm = (thread < first_spare).then(|| alarm.clone());
            shared.group.spawn(scope, "sk-encode", move || {
                if thread < first_spare || receive(&shared.group, wake)?.is_some() {
                    let found = Worker::new(shared, thread, &batches, full, alarm).run()?;
                    findings.lock().add(found);
                }
                Ok(())
            });
        }
        drop((full, batches, alarm));
    });
    shared.group.finish().map(|()| findings.into_inner())
}
