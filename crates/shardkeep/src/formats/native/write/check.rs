//! Reads tiles back from the packs that a save has linked, and checks them.

use std::collections::HashSet;
use std::ops::Range;

use shardkeep_array::Buffer;
use shardkeep_format::Hash;
use shardkeep_format::codec::{Codec, Decoder, patch};
use shardkeep_format::native::Record;
use shardkeep_store::Reader;
use shardkeep_store::sync::Mutex;

use super::packs::Packs;
use super::plan::TILE_BYTES;
use crate::error::During;
use crate::folder::ReadFolder;
use crate::formats::native::read::StoredTile;
use crate::runtime::{Budget, Monitor, ThreadGroup};
use crate::{Error, Result};

/// A thread's decoded tile, and the codec's planes.
const SCRATCH: usize = 2 * TILE_BYTES;

/// Those of `tiles`, which are sorted by position, that are damaged or cannot be read.
pub(super) fn find_damage(
    tiles: &[StoredTile],
    packs: &Packs<'_>,
    budget: Budget,
    monitor: &Monitor,
) -> Result<HashSet<Hash>> {
    let tuning = packs.store.tuning();
    let read_size = tuning.read_size.min(budget.memory / 4).max(TILE_BYTES);
    let reads = merge_reads(tiles, tuning.read_gap, read_size);
    let most = budget.suited_to(tuning).memory / (read_size + SCRATCH);
    let threads = (budget.threads + tuning.in_flight).min(most).min(reads.len());
    let queue = Mutex::new(reads.into_iter());
    let (damaged, unreadable) = (Mutex::new(HashSet::new()), Mutex::new(HashSet::new()));
    ThreadGroup::new(monitor).run(threads, "sk-check", |group| {
        let mut reader = TileReader::default();
        for read in std::iter::from_fn(|| queue.lock().next()) {
            group.check()?;
            let pack = read[0].record.pack;
            // A store may retry for minutes before it fails, so one failure stands for the pack.
            if unreadable.lock().contains(&pack) {
                continue;
            }
            let result = reader.read(read, packs, |record, intact| {
                if intact.is_none() {
                    damaged.lock().insert(record.hash);
                }
                Ok(())
            });
            match result {
                Err(Error::Storage { .. }) => drop(unreadable.lock().insert(pack)),
                result => result?,
            }
        }
        Ok(())
    })?;
    let (mut damaged, unreadable) = (damaged.into_inner(), unreadable.into_inner());
    let lost = tiles.iter().filter(|tile| unreadable.contains(&tile.record.pack));
    damaged.extend(lost.map(|tile| tile.record.hash));
    Ok(damaged)
}

/// Cuts `tiles`, which are sorted by position, into runs that one request each can fetch.
pub(super) fn merge_reads(
    mut tiles: &[StoredTile],
    max_gap: u64,
    max_size: usize,
) -> Vec<&[StoredTile]> {
    let mut reads = Vec::new();
    while let [first, ..] = tiles {
        let joins = |pair: &&[StoredTile]| {
            let (last, next) = (range_of(&pair[0].record), range_of(&pair[1].record));
            pair[1].record.pack == first.record.pack
                && next.start <= last.end + max_gap
                && next.end - first.record.offset <= max_size as u64
        };
        let (read, rest) = tiles.split_at(1 + tiles.windows(2).take_while(joins).count());
        reads.push(read);
        tiles = rest;
    }
    reads
}

/// A tile's bytes in its pack, with the padding that a load checks too.
fn range_of(record: &Record) -> Range<u64> {
    record.offset..record.offset + u64::from(record.length) + u64::from(record.padding)
}

/// A tile that has passed its check.
pub(super) struct IntactTile<'a> {
    pub stored: &'a [u8],
    /// Empty for a patch, which is checked without its base.
    pub elements: &'a [u8],
}

/// What one thread keeps between reads.
#[derive(Default)]
pub(super) struct TileReader {
    /// The pack that was read last, with its number.
    open: Option<(u32, Box<dyn Reader>)>,
    fetched: Buffer,
    decoded: Vec<u8>,
    decoder: Decoder,
}

impl TileReader {
    /// Fetches one run from [`merge_reads`]. `visit` gets each tile, or `None` if it is damaged.
    pub fn read(
        &mut self,
        tiles: &[StoredTile],
        packs: &Packs<'_>,
        visit: impl FnMut(&Record, Option<IntactTile<'_>>) -> Result<()>,
    ) -> Result<()> {
        self.read_pack(tiles, packs.store, &packs.name(tiles[0].record.pack), visit)
    }

    /// The same from the pack `name` in any store, which must be the same in every call.
    pub fn read_pack(
        &mut self,
        tiles: &[StoredTile],
        store: &ReadFolder,
        name: &str,
        mut visit: impl FnMut(&Record, Option<IntactTile<'_>>) -> Result<()>,
    ) -> Result<()> {
        let Record { pack, offset: start, .. } = tiles[0].record;
        let end = tiles.iter().map(|tile| range_of(&tile.record).end).fold(start, u64::max);
        let file = match self.open.take().filter(|(open, _)| *open == pack) {
            Some((_, file)) => file,
            None => store.open_immutable(name)?,
        };
        let (_, file) = self.open.insert((pack, file));
        let fetched = file.read(start..end, &mut self.fetched).during("read", store, name)?;
        for StoredTile { record, size, .. } in tiles {
            let range = range_of(record);
            let bytes = &fetched[(range.start - start) as usize..(range.end - start) as usize];
            let (stored, padding) = bytes.split_at(record.length as usize);
            let fits_hash = |elements: &&[u8]| Hash::of(elements) == record.hash;
            let elements = match record.codec {
                Codec::Raw => Some(stored).filter(fits_hash),
                Codec::Patch => patch::is_intact(stored).then_some(&[][..]),
                codec => {
                    self.decoded.resize(*size, 0);
                    let decoded = self.decoder.decode(codec, stored, &mut self.decoded);
                    decoded.ok().map(|()| &self.decoded[..]).filter(fits_hash)
                }
            };
            let elements = elements.filter(|_| padding.iter().all(|&byte| byte == 0));
            visit(record, elements.map(|elements| IntactTile { stored, elements }))?;
        }
        Ok(())
    }
}
