//! Shares the unchanged tiles of an earlier checkpoint, by linking its packs into the new one. An
//! object store copies them, on its own side.
//!
//! Packs are linked before the first tile is looked at, so the base may be deleted meanwhile. At the
//! end, those that turn out mostly dead give up their live tiles and are unlinked again.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use shardkeep_array::Buffer;
use shardkeep_format::codec::{Codec, Decoder};
use shardkeep_format::native::{FileName, Record};
use shardkeep_format::{Hash, printable};
use shardkeep_store::Store;

use super::encode::WriteBuffer;
use super::packs::{Packed, Packs};
use crate::error::During;
use crate::formats::native::read::Native;
use crate::runtime::{Monitor, map_in_parallel};
use crate::{Error, Result};

/// A pack stays linked only while at least this share of its bytes is live.
const LEAST_LIVE: f64 = 0.5;
/// Of packs smaller than `SMALL_PACK`, only the largest few stay, or each save could add a file.
const MOST_SMALL_PACKS: usize = 16;
const SMALL_PACK: u64 = 64 << 20;

pub(super) struct Base {
    location: String,
    /// The size of each linked pack, by its number in the new checkpoint.
    sizes: Vec<u64>,
    /// By hash, each tile and its decoded size.
    tiles: HashMap<Hash, (Record, usize)>,
}

impl Base {
    /// Links the packs that the process of the same rank wrote. Where the storage cannot, or a pack
    /// is missing or cut short, its tiles are written again.
    pub fn link(store: Arc<dyn Store>, packs: &Packs<'_>, process: u32) -> Result<Self> {
        let native = Native::open(Arc::clone(&store))?;
        let (old_sizes, tiles) = native.stored_by(process)?;
        let filled = (0..).zip(old_sizes.iter().copied()).filter(|&(_, size)| size > 0);
        let links: Vec<_> = filled.map(|(old, size)| (old, size, packs.next_number())).collect();
        let threads = packs.store.tuning().in_flight;
        let sizes = map_in_parallel(&links, threads, |&(number, size, new)| {
            let old = FileName::Pack { id: native.root.id, process, number }.to_string();
            if !store.open(&old).is_ok_and(|file| file.size() == size) {
                return Ok(0);
            }
            Ok(packs.store.link(&packs.name(new), &*store, &old).map_or(0, |()| size))
        })?;
        let mut numbers = vec![None; old_sizes.len()];
        for (&(old, _, new), &size) in links.iter().zip(&sizes) {
            numbers[old as usize] = (size > 0).then_some(new);
        }
        let shareable = tiles.into_iter().filter_map(|(record, size)| {
            let pack = numbers[record.pack as usize].filter(|_| record.codec != Codec::Repeat)?;
            let fits = size.max(record.length as usize) <= WriteBuffer::SMALLEST;
            fits.then_some((record.hash, (Record { pack, ..record }, size)))
        });
        Ok(Self { location: printable(&store.location()), sizes, tiles: shareable.collect() })
    }

    pub fn find(&self, hash: Hash) -> Option<&Record> {
        self.tiles.get(&hash).map(|(record, _)| record)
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
        packs.store.remove_all(&names).during("remove packs from", packs.store, "")?;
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
        let (mut scratch, mut decoder, mut tile) =
            (Buffer::default(), Decoder::default(), Vec::new());
        let tuning = packs.store.tuning();
        for of_pack in records.chunk_by(|a, b| a.pack == b.pack) {
            let name = packs.name(of_pack[0].pack);
            let mut reader = packs.store.open(&name).during("open", packs.store, &name)?;
            let (mut window, mut fetched) = (0..0, &[][..]);
            for (position, record) in of_pack.iter().enumerate() {
                monitor.check()?;
                if end_of(record) > window.end {
                    window = one_read(&of_pack[position..], tuning.read_gap, buffer.size());
                    let read = reader.read(window.clone(), &mut scratch);
                    fetched = read.during("read", packs.store, &name)?;
                }
                let stored = &fetched[(record.offset - window.start) as usize..];
                let stored = &stored[..record.length as usize];
                tile.resize(self.tiles[&record.hash].1, 0);
                if decoder.decode(record.codec, stored, &mut tile).is_err()
                    || Hash::of(&tile) != record.hash
                {
                    return Err(Error::Corrupt(format!(
                        "the base {} has a tile that fails its checksum. Save again without a base.",
                        self.location
                    )));
                }
                if !buffer.has_room(stored.len()) {
                    packs.append(0, &mut buffer)?;
                }
                buffer.vacancy(stored.len())[..stored.len()].copy_from_slice(stored);
                buffer.accept(record.key, record.hash, record.codec, stored.len());
            }
        }
        packs.append(0, &mut buffer)
    }
}

fn end_of(record: &Record) -> u64 {
    record.offset + u64::from(record.length)
}

/// The bytes of the first of `records`, which are sorted, and of its neighbours up to `max_size`.
fn one_read(records: &[Record], max_gap: u64, max_size: usize) -> Range<u64> {
    let mut range = records[0].offset..end_of(&records[0]);
    for record in records {
        if record.offset > range.end + max_gap || end_of(record) - range.start > max_size as u64 {
            break;
        }
        range.end = range.end.max(end_of(record));
    }
    range
}
