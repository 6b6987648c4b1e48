//! What becomes of each tile: it is shared with the base, stored as a patch, or encoded whole.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender};
use shardkeep_array::{Buffer, COUNTED_BLOCK, DType, count_nonfinite};
use shardkeep_format::codec::{Encoder, Sketch};
use shardkeep_format::native::{Record, Tile, TileKey};
use shardkeep_format::{Hash, Hasher};

use super::agreement::tile_digest;
use super::encode::{Effort, TileIdentity, WriteBuffer, compress};
use super::feed::{Batch, HeldPiece};
use super::pace::{Handover, Pace};
use super::patcher::Patcher;
use super::plan::TILE_BYTES;
use super::shared::Shared;
use crate::runtime::receive;
use crate::{Error, Result};

/// What workers found, apart from the tiles and patches that they wrote.
#[derive(Default)]
pub(super) struct Findings {
    pub tiles: usize,
    /// What the new checkpoint needs of the base.
    pub reused: Vec<Record>,
    /// For each compared array, a sum over its tiles that does not depend on their order.
    pub digests: BTreeMap<usize, u128>,
    /// For each array that has any, the NaNs and infinities in the tiles that this process writes.
    pub nonfinite: BTreeMap<usize, u64>,
}

impl Findings {
    pub fn add(&mut self, mut other: Self) {
        self.tiles += other.tiles;
        self.reused.append(&mut other.reused);
        for (array, digest) in other.digests {
            *self.digests.entry(array).or_default() ^= digest;
        }
        for (array, count) in other.nonfinite {
            self.add_nonfinite(array, count);
        }
    }

    fn add_nonfinite(&mut self, array: usize, count: u64) {
        if count > 0 {
            *self.nonfinite.entry(array).or_default() += count;
        }
    }
}

pub(super) struct Worker<'a> {
    shared: &'a Shared<'a>,
    thread: usize,
    batches: &'a Receiver<Batch>,
    full: Sender<WriteBuffer>,
    /// Wakes a spare worker. Spare workers have no sender, so their wait ends when the others do.
    alarm: Option<Sender<()>>,
    buffer: Option<WriteBuffer>,
    encoder: Encoder,
    patcher: Patcher,
    pace: Pace,
    findings: Findings,
}

impl<'a> Worker<'a> {
    pub fn new(
        shared: &'a Shared<'a>,
        thread: usize,
        batches: &'a Receiver<Batch>,
        full: Sender<WriteBuffer>,
        alarm: Option<Sender<()>>,
    ) -> Self {
        let (buffer, encoder, patcher, pace, findings) = Default::default();
        Self { shared, thread, batches, full, alarm, buffer, encoder, patcher, pace, findings }
    }

    pub fn run(mut self) -> Result<Findings> {
        let mut scratch = Buffer::default();
        let group = &self.shared.group;
        group.repeat(|| match receive(group, self.batches)? {
            Some(batch) => self.take_batch(batch, &mut scratch).map(|()| true),
            None => Ok(false),
        })?;
        self.flush()?;
        self.patcher.flush(self.shared.packs)?;
        Ok(self.findings)
    }

    fn take_batch(&mut self, batch: Batch, scratch: &mut Buffer) -> Result<()> {
        let mut bytes = 0;
        for (held, tile) in batch {
            let hash = self.take(&held, &tile, scratch)?;
            self.findings.tiles += 1;
            if self.shared.plan.compare[held.array] {
                *self.findings.digests.entry(held.array).or_default() ^= tile_digest(&tile, hash);
            }
            bytes += (tile.region.len() * held.piece.view.dtype().size()) as u64;
        }
        self.shared.options.monitor.advance(bytes);
        Ok(())
    }

    /// Deals with one tile, and returns its hash.
    ///
    /// What is written is hashed in memory of our own. So even an array that its owner changes
    /// meanwhile is stored with checksums that fit it.
    fn take(&mut self, held: &HeldPiece, tile: &Tile, scratch: &mut Buffer) -> Result<Hash> {
        let Shared { plan, options, base, .. } = self.shared;
        let view = &held.piece.view;
        let source = (*held.piece.bytes).as_ref();
        let dtype = view.dtype();
        let size = tile.region.len() * dtype.size();
        let key = TileKey { array: held.array as u32, tile: tile.number };
        let is_own = tile.writer == plan.process;
        let effort = self.pace.effort(options.compression);

        // A tile that will not be written needs no copy, so look first where that is likely.
        if (!is_own || base.is_some())
            && let Some(slices) = view.slices(source, &tile.region)
            && (!is_own || self.may_be_unchanged(key, &slices, dtype))
        {
            if !is_own {
                return Ok(Hash::of_parts(slices));
            }
            let (hash, nonfinite) = hash_and_count(&slices, dtype);
            if self.share(key, hash)? {
                self.findings.add_nonfinite(held.array, nonfinite);
                return Ok(hash);
            }
        }
        if is_own && base.is_none() && effort < Effort::Fast {
            let buffer = self.room(size)?;
            let buffer = self.buffer.insert(buffer);
            let vacancy = &mut buffer.vacancy(size)[..size];
            let nonfinite = view.gather_and_count(source, &tile.region, vacancy);
            self.findings.add_nonfinite(held.array, nonfinite);
            return Ok(buffer.accept_in_place(key, size, dtype, effort));
        }
        if is_own
            && base.is_none()
            && let Some(slices) = view.slices(source, &tile.region)
        {
            let buffer = self.room(size)?;
            let accepted =
                self.buffer.insert(buffer).accept_in_one_pass(key, &slices, dtype, effort);
            if let Some((hash, nonfinite)) = accepted {
                self.findings.add_nonfinite(held.array, nonfinite);
                return Ok(hash);
            }
        }
        let copy = &mut scratch.reserve(TILE_BYTES).map_err(Error::resources)?[..size];
        let nonfinite = view.gather_and_count(source, &tile.region, copy);
        if is_own {
            self.findings.add_nonfinite(held.array, nonfinite);
        }
        let identity = TileIdentity::of(key, copy, dtype);
        if is_own && !self.share(key, identity.hash)? && !self.patch(identity, copy, dtype)? {
            let mut buffer = self.room(size)?;
            let (codec, length) =
                compress(&mut self.encoder, copy, dtype, effort, buffer.vacancy(size));
            self.buffer.insert(buffer).accept(identity, codec, length);
        }
        Ok(identity.hash)
    }

    fn may_be_unchanged(&self, key: TileKey, slices: &[&[u8]], dtype: DType) -> bool {
        let before = self.shared.base.and_then(|base| base.predecessors.get(key));
        before.is_none_or(|old| old.sketch.may_equal(Sketch::of(slices, dtype.component().size())))
    }

    /// Shares a tile of the base that has this hash, and returns whether there is an intact one.
    fn share(&mut self, key: TileKey, hash: Hash) -> Result<bool> {
        let Some(base) = self.shared.base else { return Ok(false) };
        let Some(stored) = base.find(hash) else { return Ok(false) };
        for tile in stored.clone().filter(|tile| base.is_unchecked(tile)) {
            self.wake_spare_worker();
            if !self.patcher.check(tile, &base.predecessors, self.shared.packs)? {
                return Ok(false);
            }
        }
        self.findings.reused.extend(stored.map(|tile| Record { key, ..tile.record }));
        Ok(true)
    }

    /// Call it before a read of the base, which leaves this worker's core idle.
    fn wake_spare_worker(&self) {
        if let Some(alarm) = &self.alarm {
            // If the channel is full, there is no one left to wake.
            let _ = alarm.try_send(());
        }
    }

    /// Stores a tile as a patch, and returns whether that paid.
    fn patch(&mut self, identity: TileIdentity, tile: &[u8], dtype: DType) -> Result<bool> {
        let Shared { base, sizing, packs, .. } = self.shared;
        let Some(base) = base.filter(|_| sizing.allows_patches) else { return Ok(false) };
        let predecessors = &base.predecessors;
        let whole = predecessors.get(identity.key).and_then(|old| base.find_whole(old.whole?));
        let is_promising = |whole: &&_| predecessors.is_worth_trying(identity, tile.len(), whole);
        let Some(whole) = whole.filter(is_promising) else { return Ok(false) };
        self.wake_spare_worker();
        let record = self.patcher.patch((identity, tile, dtype), whole, predecessors, packs)?;
        self.findings.reused.extend(record);
        Ok(record.is_some())
    }

    /// Takes out a buffer with room for a tile of `size` bytes.
    fn room(&mut self, size: usize) -> Result<WriteBuffer> {
        if let Some(buffer) = self.buffer.take_if(|buffer| buffer.has_room(size)) {
            return Ok(buffer);
        }
        self.flush()?;
        let start = Instant::now();
        let buffer = self.shared.empty_buffer();
        self.pace.note_wait(start.elapsed());
        buffer
    }

    fn flush(&mut self) -> Result<()> {
        let Some(buffer) = self.buffer.take() else { return Ok(()) };
        if self.shared.sizing.writers == 0 {
            return self.shared.store_buffer(self.thread, buffer);
        }
        let is_idle = self.shared.unwritten.fetch_add(1, Relaxed) == 0;
        // Workers that yield keep the storage waiting on purpose. That is no reason to write more.
        let is_yielding = self.shared.options.monitor.should_yield();
        self.pace.note_handover(&Handover {
            is_queued: !self.full.is_empty(),
            is_starved: is_idle && !is_yielding && !self.batches.is_empty(),
            bytes: buffer.records.iter().map(|record| u64::from(record.length)).sum(),
        });
        self.full.send(buffer).map_err(|_| Error::Cancelled)
    }
}

/// The hash of a tile that lies in `slices`, and how many of its elements are NaN or infinite.
fn hash_and_count(slices: &[&[u8]], dtype: DType) -> (Hash, u64) {
    let mut count = 0;
    let mut hasher = Hasher::new(slices.iter().map(|slice| slice.len()).sum());
    for block in slices.iter().flat_map(|slice| slice.chunks(COUNTED_BLOCK)) {
        count += count_nonfinite(dtype, block);
        hasher.write(block);
    }
    (hasher.finish(), count)
}
