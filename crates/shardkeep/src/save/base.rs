//! Shares the unchanged tiles of an earlier checkpoint, by linking its packs into the new one.
//!
//! Packs are linked before the first tile is looked at, so the base may be deleted meanwhile. At the
//! end, those that turn out mostly dead give up their live tiles and are unlinked again.

use std::collections::HashMap;
use std::sync::Arc;

use shardkeep_array::Buffer;
use shardkeep_format::codec::{Codec, Decoder};
use shardkeep_format::native::{FileName, Record};
use shardkeep_format::{Hash, printable};
use shardkeep_store::Store;

use super::encode::Chunk;
use super::packs::{Packed, Packs};
use crate::control::Monitor;
use crate::error::During;
use crate::load::Native;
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
        let (mut sizes, mut numbers) = (Vec::new(), Vec::new());
        for (number, &size) in (0..).zip(&old_sizes) {
            let old = FileName::Pack { id: native.root.id, process, number }.to_string();
            let whole = size > 0 && store.open(&old).is_ok_and(|file| file.size() == size);
            let name = packs.name(sizes.len() as u32);
            let linked = whole && packs.store.link(&name, &*store, &old).is_ok();
            numbers.push(linked.then(|| packs.next_number()));
            sizes.extend(linked.then_some(size));
        }
        let shareable = tiles.into_iter().filter_map(|(record, size)| {
            let pack = numbers[record.pack as usize].filter(|_| record.codec != Codec::Repeat)?;
            let fits = size.max(record.length as usize) <= Chunk::SMALLEST;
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
        chunk_size: usize,
        monitor: &Monitor,
    ) -> Result<Packed> {
        reused.sort_unstable_by_key(|record| (record.pack, record.offset));
        let keep = self.worth_keeping(&reused);
        let (records, moving): (Vec<_>, Vec<_>) =
            reused.iter().partition(|r| keep[r.pack as usize]);
        if !moving.is_empty() {
            self.copy(&moving, packs, Chunk::new(chunk_size)?, monitor)?;
        }
        for (number, size) in
            (0..).zip(&mut self.sizes).filter(|(number, _)| !keep[*number as usize])
        {
            let name = packs.name(number);
            packs.store.remove(&name).during("remove", packs.store, &name)?;
            *size = 0;
        }
        Ok(Packed { sizes: self.sizes, records })
    }

    /// `reused` is sorted by position.
    fn worth_keeping(&self, reused: &[Record]) -> Vec<bool> {
        let mut live = vec![0; self.sizes.len()];
        for same in reused.chunk_by(|a, b| (a.pack, a.offset) == (b.pack, b.offset)) {
            live[same[0].pack as usize] += u64::from(same[0].length) + u64::from(same[0].padding);
        }
        let mostly_live = |&pack: &usize| live[pack] as f64 >= LEAST_LIVE * self.sizes[pack] as f64;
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
        mut chunk: Chunk,
        monitor: &Monitor,
    ) -> Result<()> {
        let (mut scratch, mut decoder, mut tile) =
            (Buffer::default(), Decoder::default(), Vec::new());
        for of_pack in records.chunk_by(|a, b| a.pack == b.pack) {
            let name = packs.name(of_pack[0].pack);
            let mut reader = packs.store.open(&name).during("open", packs.store, &name)?;
            for record in of_pack {
                monitor.check()?;
                let range = record.offset..record.offset + u64::from(record.length);
                let stored = reader.read(range, &mut scratch).during("read", packs.store, &name)?;
                tile.resize(self.tiles[&record.hash].1, 0);
                if decoder.decode(record.codec, stored, &mut tile).is_err()
                    || Hash::of(&tile) != record.hash
                {
                    return Err(Error::Corrupt(format!(
                        "the base {} has a tile that fails its checksum. Save again without a base.",
                        self.location
                    )));
                }
                if !chunk.has_room(stored.len()) {
                    packs.append(0, &mut chunk)?;
                }
                chunk.vacancy(stored.len())[..stored.len()].copy_from_slice(stored);
                chunk.accept(record.key, record.hash, record.codec, stored.len());
            }
        }
        packs.append(0, &mut chunk)
    }
}
