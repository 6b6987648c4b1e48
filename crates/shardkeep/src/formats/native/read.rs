//! The catalog of Shardkeep's own format: from the root to the index pages that a read needs.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use shardkeep_array::{Buffer, Region};
use shardkeep_format::Hash;
use shardkeep_format::native::{
    FileName, Index, IndexRef, Record, Root, StoredArray, Tile, TileKey,
};
use shardkeep_store::sync::Mutex;

use super::history::{self, CheckpointKey, TilePosition};
use crate::commit::{read_root, read_summary};
use crate::error::During;
use crate::folder::ReadFolder;
use crate::read::{Block, Blocks, Catalog, Coding, Contents, DataFile, Format, Item, Patch, Split};
use crate::runtime::map_in_parallel;
use crate::{Error, Result};

/// Tiles that are looked up at a time.
const BATCH: usize = 1 << 17;
/// Planning for this many costs too little to be worth opening indexes first.
const FEW_TILES: u64 = 1 << 12;

pub(crate) struct Native {
    store: ReadFolder,
    pub root: Root,
    /// By process: what has been read of its index, so that a load in several passes reads it once.
    indexes: Vec<Mutex<Option<OpenIndex>>>,
}

/// A tile or a patch, with what the rest of the checkpoint says about it.
#[derive(Clone, Copy)]
pub(crate) struct StoredTile {
    pub record: Record,
    /// A position in the manifest.
    pub array: usize,
    /// Decoded bytes.
    pub size: usize,
    /// For a patch, the hash of its base.
    pub base: Option<Hash>,
}

struct OpenIndex {
    header: Index,
    pages: HashMap<usize, Vec<Record>>,
}

impl OpenIndex {
    /// The record of a tile, and that of its patch if it has one.
    fn find(&self, key: TileKey) -> Option<(&Record, Option<&Record>)> {
        let page = self.pages.get(&self.header.page_of(key)?)?;
        let first = page.partition_point(|record| record.key < key);
        let mut records = page[first..].iter().take_while(|record| record.key == key);
        Some((records.next()?, records.next()))
    }
}

impl Native {
    pub fn open(store: ReadFolder) -> Result<Self> {
        let root = read_root(&store, Root::decode)?;
        Ok(Self::with_root(store, root))
    }

    pub fn with_root(store: ReadFolder, root: Root) -> Self {
        let indexes = root.indexes.iter().map(|_| Mutex::default()).collect();
        Self { store, root, indexes }
    }

    pub fn contents(&self) -> Contents {
        Contents {
            format: Format::Shardkeep,
            tree: self.root.manifest.tree.clone(),
            arrays: self.root.manifest.arrays.iter().map(|array| array.info.clone()).collect(),
            notes: self.root.notes.clone(),
            identity: self.root.id.to_string(),
            created: Some(self.root.created),
            unchecked: None,
            item: self.root.notes.item.clone().map(Item::Only),
        }
    }

    pub(super) fn key(&self) -> CheckpointKey {
        CheckpointKey { location: self.store.location(), id: self.root.id }
    }

    fn index_name(&self, process: u32) -> String {
        FileName::Index { id: self.root.id, process }.to_string()
    }

    fn damaged_index(&self, process: u32, why: &str) -> Error {
        Error::corrupt(format!("{}: {} {why}", self.store, self.index_name(process)))
    }

    /// Reads the header of an index and the pages that `choose` picks, unless `cache` has them.
    fn read_index<'a>(
        &self,
        process: u32,
        entry: &IndexRef,
        cache: &'a mut Option<OpenIndex>,
        choose: impl FnOnce(&Index) -> Vec<usize>,
    ) -> Result<&'a OpenIndex> {
        let store = &self.store;
        let name = self.index_name(process);
        let damaged = |error| Error::decoding(store, &name, error);
        let mut reader = None;
        let mut scratch = Buffer::default();
        let mut read = |range| -> Result<Vec<u8>> {
            let reader = match &mut reader {
                Some(reader) => reader,
                None => {
                    let opened = store.open_exactly(&name, Some(entry.size))?;
                    reader.insert(opened.map_err(|why| self.damaged_index(process, &why))?)
                }
            };
            Ok(reader.read(range, &mut scratch).during("read", store, &name)?.to_vec())
        };
        let index = match cache {
            Some(index) => index,
            None => {
                let header = Index::decode(&read(0..entry.header.min(entry.size))?, entry);
                cache.insert(OpenIndex { header: header.map_err(damaged)?, pages: HashMap::new() })
            }
        };
        let mut pages = choose(&index.header);
        pages.retain(|page| !index.pages.contains_key(page));
        pages.sort_unstable();
        pages.dedup();
        for run in pages.chunk_by(|a, b| a + 1 == *b) {
            let start = index.header.page_range(run[0]).start;
            let bytes = read(start..index.header.page_range(run[run.len() - 1]).end)?;
            for &page in run {
                let range = index.header.page_range(page);
                let bytes = &bytes[(range.start - start) as usize..(range.end - start) as usize];
                index.pages.insert(page, index.header.decode_page(page, bytes).map_err(damaged)?);
            }
        }
        Ok(index)
    }

    /// Looks up tiles that `process` wrote, and adds their blocks to `found`.
    fn look_up(&self, process: u32, tiles: &[(usize, Tile)], found: &Mutex<Blocks>) -> Result<()> {
        let arrays = &self.root.manifest.arrays;
        let key = |(array, tile): &(usize, Tile)| TileKey {
            array: arrays[*array].key,
            tile: tile.number,
        };
        let Some(entry) = &self.root.indexes[process as usize] else {
            return Err(self.damaged_index(process, "is needed, but the root does not list it"));
        };
        let mut cache = self.indexes[process as usize].lock();
        let pages =
            |header: &Index| tiles.iter().filter_map(|tile| header.page_of(key(tile))).collect();
        let index = self.read_index(process, entry, &mut cache, pages)?;
        let mut found = found.lock();
        let first_file = found.files.len();
        found.files.extend((0..).zip(&index.header.packs).map(|(number, &size)| DataFile {
            name: FileName::Pack { id: self.root.id, process, number }.to_string(),
            size: Some(size),
            content: None,
        }));
        for wanted @ (array, tile) in tiles {
            let (record, patch) = index
                .find(key(wanted))
                .ok_or_else(|| self.damaged_index(process, "lacks a tile"))?;
            let &Record { pack, offset, length, padding, codec, hash, .. } = record;
            let locate = |&Record { pack, offset, length, padding, .. }: &Record| {
                Box::new(Patch {
                    file: first_file + pack as usize,
                    offset,
                    length: length.into(),
                    padding,
                })
            };
            found.blocks.push(Block {
                array: *array,
                region: tile.region.clone(),
                file: first_file + pack as usize,
                offset,
                length: length.into(),
                padding,
                coding: patch
                    .map_or(Coding::Tile(codec), |patch| Coding::Patched(codec, locate(patch))),
                hash: Some(patch.map_or(hash, |patch| patch.hash)),
            });
        }
        Ok(())
    }

    /// Returns how many `tiles` there were.
    fn look_up_all(
        &self,
        tiles: impl Iterator<Item = (usize, Tile)>,
        threads: usize,
        found: &Mutex<Blocks>,
    ) -> Result<usize> {
        let mut by_writer: BTreeMap<u32, Vec<(usize, Tile)>> = BTreeMap::new();
        tiles.for_each(|(array, tile)| {
            by_writer.entry(tile.writer).or_default().push((array, tile))
        });
        let work: Vec<_> = by_writer.into_iter().collect();
        let counts = map_in_parallel(&work, threads, |(process, tiles)| {
            match self.look_up(*process, tiles, found) {
                Err(error @ Error::Corrupt(_)) => found.lock().damage.push(error),
                result => result?,
            }
            Ok(tiles.len())
        })?;
        Ok(counts.iter().sum())
    }

    /// The sizes of the packs of one process, and its tiles. A patch follows its base.
    pub fn stored_by(&self, process: u32) -> Result<(Vec<u64>, Vec<StoredTile>)> {
        let Some(Some(entry)) = self.root.indexes.get(process as usize) else {
            return Ok(Default::default());
        };
        let manifest = &self.root.manifest;
        // Only arrays that different processes hold alone can have one key.
        let holds: Vec<_> = manifest.layouts.iter().map(|l| l.holders.contains(&process)).collect();
        let arrays = manifest.arrays.iter().enumerate().filter(|(_, array)| holds[array.layout]);
        let by_key: HashMap<_, _> = arrays.map(|(position, array)| (array.key, position)).collect();
        let mut cache = None;
        let index = self
            .read_index(process, entry, &mut cache, |header| (0..header.page_count()).collect())?;
        let mut last_hash = None;
        let sized = index.pages.values().flatten().filter_map(|record| {
            let base = last_hash.replace(record.hash).filter(|_| record.is_patch());
            let &array = by_key.get(&record.key.array)?;
            let elements = manifest.tiling(array).region_of(record.key.tile)?.len();
            Some(StoredTile {
                record: *record,
                array,
                base,
                size: elements * manifest.arrays[array].info.dtype.size(),
            })
        });
        Ok((index.header.packs.clone(), sized.collect()))
    }
}

impl Catalog for Native {
    fn blocks(&self, wanted: &[(usize, &Region)], threads: usize) -> Result<Blocks> {
        let manifest = &self.root.manifest;
        let found = Mutex::new(Blocks::default());
        // The array that uses each record. If several could share one, a small index could make a
        // load of any size.
        let mut users = HashMap::with_capacity(wanted.len());
        let mut misused = None;
        let mut tiles = wanted.iter().flat_map(|&(array, region)| {
            manifest.tiling(array).into_overlapping(region).map(move |tile| (array, tile))
        });
        let mut asked = 0;
        // Only the indexes prove that tiles exist, so the search ends once most turn out not to.
        while misused.is_none() && asked <= 2 * found.lock().blocks.len() + BATCH {
            let is_new = |(array, tile): &(usize, Tile)| {
                let user =
                    users.insert((tile.writer, manifest.arrays[*array].key, tile.number), *array);
                misused = misused.or(user.filter(|user| user != array).map(|_| tile.writer));
                user.is_none() || misused.is_some()
            };
            match self.look_up_all(tiles.by_ref().filter(is_new).take(BATCH), threads, &found)? {
                BATCH => asked += BATCH,
                _ => break,
            }
        }
        let mut found = found.into_inner();
        let why = "cannot tell apart two arrays to which the root gives one key";
        found.damage.extend(misused.map(|process| self.damaged_index(process, why)));
        Ok(found)
    }

    fn ensure_plausible(&self, arrays: &[usize]) -> Result<()> {
        let fewest_records = |&array: &usize| {
            let StoredArray { info, tile, .. } = &self.root.manifest.arrays[array];
            (info.region().len() / tile.iter().product::<usize>()) as u64
        };
        let distinct = BTreeSet::from_iter(arrays).into_iter();
        let mut unlisted = distinct.map(fewest_records).fold(0, u64::saturating_add);
        if unlisted <= FEW_TILES {
            return Ok(());
        }
        let mut why = format!("{}: the root declares more tiles than its indexes list", self.store);
        for (process, entry) in (0..).zip(&self.root.indexes) {
            let Some(entry) = entry.as_ref().filter(|_| unlisted > 0) else { continue };
            match self.store.open_exactly(&self.index_name(process), Some(entry.size))? {
                Ok(_) => unlisted = unlisted.saturating_sub(entry.most_records()),
                Err(damage) => why = self.damaged_index(process, &damage).to_string(),
            }
        }
        if unlisted == 0 { Ok(()) } else { Err(Error::corrupt(why)) }
    }

    fn edges(&self, array: usize) -> Vec<Vec<usize>> {
        self.root.manifest.tiling(array).edges()
    }

    fn split(&self, array: usize) -> Split {
        let stored = &self.root.manifest.arrays[array];
        let layout = &self.root.manifest.layouts[stored.layout];
        let distinct = |holders: &[u32]| BTreeSet::from_iter(holders.iter().copied()).into_iter();
        Split {
            shard: layout.shard_shape(&stored.info.shape),
            holders: layout
                .holders
                .chunks(layout.replicas())
                .map(|h| distinct(h).collect())
                .collect(),
            sharding: layout.sharding.clone(),
        }
    }

    fn stored_bytes(&self, _threads: usize) -> Result<u64> {
        Ok(self.root.data_bytes())
    }

    fn note_intact(&self, found: &Blocks) {
        let files: Vec<_> = found.files.iter().map(|file| FileName::parse(&file.name)).collect();
        let positions = found.blocks.iter().flat_map(Block::extents).filter_map(|(file, range)| {
            match files[file]? {
                FileName::Pack { process, number, .. } => {
                    Some(TilePosition { process, pack: number, offset: range.start })
                }
                _ => None,
            }
        });
        history::with_seen(&self.key(), |seen| seen.read.extend(positions));
    }

    fn note_damage(&self) {
        history::forget_all();
    }

    fn is_gone(&self) -> bool {
        match read_summary(&self.store) {
            Ok(summary) => summary.id != self.root.id,
            Err(error) => matches!(error, Error::NotFound(_)),
        }
    }
}
