//! Shares the unchanged tiles of an earlier checkpoint, by linking its packs into the new one. An
//! object store copies them, on its own side.
//!
//! Packs are linked before the first tile is looked at, so the base may be deleted meanwhile.
//! A tile that fails its check is not shared, but written again. At the end, packs that turn out
//! mostly dead give up their live tiles and are unlinked again.
//!
//! On a file system every shared tile is checked. Small ones are checked first, many in one read.
//! Large ones wait until a worker wants to share them, so that those that have changed are not read.
//! An object store guards its own bytes, so there only the tiles that are [due](history) are checked.

use std::collections::{HashMap, HashSet};

use shardkeep_format::codec::Codec;
use shardkeep_format::native::{FileName, Record};
use shardkeep_format::{Hash, printable};

use super::Plan;
use super::check::{TileReader, find_damage, merge_reads};
use super::encode::{SMALLEST_PATCHED, TileIdentity, WriteBuffer};
use super::packs::{Packed, Packs};
use super::patcher::Predecessors;
use super::sizing::Sizing;
use crate::folder::ReadFolder;
use crate::formats::native::history::{self, CheckpointKey, Seen};
use crate::formats::native::read::{Native, StoredTile};
use crate::runtime::{Budget, Monitor, map_in_parallel};
use crate::{Error, Result};

/// A pack stays linked only while at least this share of its bytes is live.
const LEAST_LIVE: f64 = 0.5;
/// Of packs smaller than `SMALL_PACK`, only the largest few stay, or each save could add a file.
const MOST_SMALL_PACKS: usize = 14;
const SMALL_PACK: u64 = 64 << 20;
/// A tile of this many stored bytes is worth a read of its own.
const LARGE_TILE: u32 = 256 << 10;

pub(super) struct Base {
    key: CheckpointKey,
    process: u32,
    /// What was known of the base when this save began.
    seen: Seen,
    /// The size of each linked pack, by its number in the new checkpoint.
    sizes: Vec<u64>,
    /// The tiles and patches that can be shared. Their records have the packs' new numbers.
    tiles: HashMap<Hash, StoredTile>,
    /// Those that must be checked first.
    due: Vec<StoredTile>,
    /// Those that a worker must check when it shares them.
    deferred: HashSet<Hash>,
    pub predecessors: Predecessors,
}

impl Base {
    /// Links the packs that the process of the same rank wrote. Where the storage cannot, or a pack
    /// is missing or cut short, its tiles are written again.
    pub fn link(
        store: ReadFolder,
        packs: &Packs<'_>,
        plan: &Plan,
        sizing: &Sizing,
    ) -> Result<Self> {
        let process = plan.process;
        let native = Native::open(store.clone())?;
        let (old_sizes, mut stored) = native.stored_by(process)?;
        let filled = (0..).zip(old_sizes.iter().copied()).filter(|&(_, size)| size > 0);
        let links: Vec<_> = filled.map(|(old, size)| (old, size, packs.next_number())).collect();
        let threads = packs.store.tuning().in_flight;
        let sizes = map_in_parallel(&links, threads, |&(number, size, new)| {
            let old = FileName::Pack { id: native.root.id, process, number }.to_string();
            if !store.open(&old).is_ok_and(|file| file.size() == size) {
                return Ok(0);
            }
            Ok(packs.store.link(&packs.name(new), &store, &old).map_or(0, |()| size))
        })?;
        let mut numbers = vec![None; old_sizes.len()];
        for (&(old, _, new), &size) in links.iter().zip(&sizes) {
            numbers[old as usize] = (size > 0).then_some(new);
        }
        let key = native.key();
        let seen = history::with_seen(&key, |seen| seen.clone());
        // A patch needs a request of its own, which costs as much as reading `read_gap` bytes.
        let smallest = SMALLEST_PATCHED.max(packs.store.tuning().read_gap as usize / 16);
        let predecessors = Predecessors::new(plan, &native.root.manifest, &stored, smallest);
        // Always share the first of several equal tiles. Otherwise each save could pick one that is
        // not yet due for its check.
        stored.sort_unstable_by_key(|tile| (tile.record.is_patch(), position(tile)));
        let is_bucket = packs.store.is_bucket();
        let mut tiles = HashMap::new();
        let mut due = Vec::new();
        let mut deferred = HashSet::new();
        for tile @ StoredTile { record, size, .. } in stored {
            let Some(pack) = numbers[record.pack as usize] else { continue };
            let fits = size.max(record.length as usize) <= WriteBuffer::SMALLEST;
            if fits && record.codec != Codec::Repeat && !tiles.contains_key(&record.hash) {
                let tile = StoredTile { record: Record { pack, ..record }, ..tile };
                tiles.insert(record.hash, tile);
                if is_bucket {
                    let pack_size = old_sizes[record.pack as usize];
                    due.extend(seen.is_due(process, &record, pack_size).then_some(tile));
                } else if record.length >= LARGE_TILE && sizing.allows_patches {
                    // A worker reads with the memory that it has for patches.
                    deferred.insert(record.hash);
                } else {
                    due.push(tile);
                }
            }
        }
        due.sort_unstable_by_key(position);
        Ok(Self { key, process, seen, sizes, tiles, due, deferred, predecessors })
    }

    /// Checks the tiles that are due, and all others if one of those is damaged. A damaged tile is
    /// not shared, so the save writes it again from memory.
    pub fn check(&mut self, packs: &Packs<'_>, budget: Budget, monitor: &Monitor) -> Result<()> {
        let mut damaged = find_damage(&std::mem::take(&mut self.due), packs, budget, monitor)?;
        if damaged.is_empty() {
            // A pack that could not be linked has not been checked.
            if !self.sizes.contains(&0) {
                history::with_seen(&self.key, |seen| *seen = self.seen.after_check(self.process));
            }
            return Ok(());
        }
        history::forget_all();
        self.tiles.retain(|hash, _| !damaged.contains(hash));
        let mut others: Vec<_> = self.tiles.values().copied().collect();
        others.sort_unstable_by_key(position);
        damaged.extend(find_damage(&others, packs, budget, monitor)?);
        self.tiles.retain(|hash, _| !damaged.contains(hash));
        self.deferred.clear();
        self.warn_of_damage();
        Ok(())
    }

    fn warn_of_damage(&self) {
        tracing::warn!(
            "The base {} is damaged, so this save writes the affected tiles again. \
             `shardkeep verify` shows which other checkpoints share the damage.",
            printable(&self.key.location)
        );
    }

    /// What this process will know of the new checkpoint, which takes the next turn.
    /// After damage it knows nothing, so the next save checks all.
    pub fn successor(&self) -> Seen {
        if self.predecessors.met_damage() {
            history::forget_all();
            self.warn_of_damage();
            return Seen::default();
        }
        let first_new_pack = Some(self.sizes.len() as u32);
        Seen { first_new_pack, ..self.seen.after_check(self.process) }
    }

    /// What gives a tile with this hash: a whole tile, and perhaps a patch on it.
    pub fn find(&self, hash: Hash) -> Option<impl Iterator<Item = &StoredTile> + Clone> {
        let found = self.tiles.get(&hash)?;
        let base = match found.base {
            Some(base) => Some(self.find_whole(base)?),
            None => None,
        };
        Some(base.into_iter().chain([found]))
    }

    /// Whether `tile` must still be checked before it is shared.
    pub fn is_unchecked(&self, tile: &StoredTile) -> bool {
        self.deferred.contains(&tile.record.hash)
    }

    pub fn find_whole(&self, hash: Hash) -> Option<&StoredTile> {
        self.tiles.get(&hash).filter(|tile| !tile.record.is_patch())
    }

    /// Decides which packs stay, moves the `reused` tiles of the others to new packs, and returns
    /// what remains shared.
    pub fn settle(
        mut self,
        mut reused: Vec<Record>,
        packs: &Packs<'_>,
        buffer_size: usize,
        monitor: &Monitor,
    ) -> Result<Packed> {
        reused.sort_unstable_by_key(|record| (record.pack, record.offset));
        let keep = self.worth_keeping(&reused);
        let (records, moving): (Vec<_>, Vec<_>) =
            reused.iter().partition(|r| keep[r.pack as usize]);
        if !moving.is_empty() {
            self.copy(&moving, packs, WriteBuffer::new(buffer_size)?, monitor)?;
        }
        // A link that was reported as failed may exist all the same.
        let dropped = (0..).zip(&mut self.sizes).filter(|(number, _)| !keep[*number as usize]);
        let mut names = Vec::new();
        for (number, size) in dropped {
            names.push(packs.name(number));
            *size = 0;
        }
        packs.store.remove_all(&names)?;
        Ok(Packed { sizes: self.sizes, records })
    }

    /// `reused` is sorted by position.
    fn worth_keeping(&self, reused: &[Record]) -> Vec<bool> {
        let mut live = vec![0; self.sizes.len()];
        for same in reused.chunk_by(|a, b| (a.pack, a.offset) == (b.pack, b.offset)) {
            live[same[0].pack as usize] += u64::from(same[0].length) + u64::from(same[0].padding);
        }
        let mostly_live = |&pack: &usize| {
            live[pack] > 0 && live[pack] as f64 >= LEAST_LIVE * self.sizes[pack] as f64
        };
        let mut candidates: Vec<_> = (0..live.len()).filter(mostly_live).collect();
        candidates.sort_by_key(|&pack| std::cmp::Reverse(self.sizes[pack]));
        let large = candidates.partition_point(|&pack| self.sizes[pack] >= SMALL_PACK);
        let mut keep = vec![false; live.len()];
        candidates.iter().take(large + MOST_SMALL_PACKS).for_each(|&pack| keep[pack] = true);
        keep
    }

    fn copy(
        &self,
        records: &[Record],
        packs: &Packs<'_>,
        mut buffer: WriteBuffer,
        monitor: &Monitor,
    ) -> Result<()> {
        let tiles: Vec<_> = records
            .iter()
            .map(|&record| StoredTile { record, ..self.tiles[&record.hash] })
            .collect();
        let expected = records.iter().map(|record| u64::from(record.length)).sum();
        packs.finish_aside()?;
        let mut reader = TileReader::default();
        for read in merge_reads(&tiles, packs.store.tuning().read_gap, buffer.size()) {
            monitor.check()?;
            reader.read(read, packs, |&Record { key, hash, sketch, codec, .. }, intact| {
                let stored = intact.ok_or_else(|| self.found_damaged_too_late())?.stored;
                if !buffer.has_room(stored.len()) {
                    packs.append_aside(&mut buffer, expected)?;
                }
                buffer.vacancy(stored.len())[..stored.len()].copy_from_slice(stored);
                buffer.accept(TileIdentity { key, hash, sketch }, codec, stored.len());
                Ok(())
            })?;
        }
        packs.append_aside(&mut buffer, expected)
    }

    /// By the time that tiles are moved, the save has let go of the arrays.
    fn found_damaged_too_late(&self) -> Error {
        history::forget_all();
        Error::corrupt(format!(
            "the base {} has a tile that fails its checksum. Save again, with or without a base.",
            printable(&self.key.location)
        ))
    }
}

fn position(tile: &StoredTile) -> (u32, u64) {
    (tile.record.pack, tile.record.offset)
}
