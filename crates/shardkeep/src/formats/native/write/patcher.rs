//! Stores a tile in which few elements changed as a patch on its predecessor in the base.
//!
//! A patch always applies to a whole tile, never to another patch, so it holds all changes since that
//! tile was written and grows from save to save. Once it has grown too large, the tile is written
//! whole again. The base's tile is read back and checked before each patch is made, so a new patch
//! never rests on damage.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};

use shardkeep_array::DType;
use shardkeep_format::codec::{Codec, Sketch, patch};
use shardkeep_format::native::{Manifest, Record, TileKey};
use shardkeep_format::{Container, Hash, Tree, Value};

use super::Plan;
use super::check::TileReader;
use super::encode::{TileIdentity, WriteBuffer};
use super::packs::Packs;
use crate::formats::native::read::StoredTile;
use crate::{Error, Result};

/// A patch may take at most `1 / LARGEST_PATCH` of the stored bytes of its base.
const LARGEST_PATCH: usize = 3;
/// A pack's tiles get no more patches once their patches exceed `1 / MOST_PATCHED` of their bytes.
/// They are then all written again in one save, and no pack is left half dead.
const MOST_PATCHED: u64 = 5;
/// An array is taken for dense once this many more of its patches have failed than succeeded.
const MOST_FAILURES: i32 = 2;
/// Even then, one tile in so many is tried.
const RETRY_EVERY: u64 = 8;

/// What the base has in the place of one tile of this save.
#[derive(Clone, Copy)]
pub(super) struct Predecessor {
    /// The sketch of its elements, with its patch applied.
    pub sketch: Sketch,
    /// The hash of the whole tile, unless that should get no more patches.
    pub whole: Option<Hash>,
}

/// The base's tiles by their keys in this save, and how patches on them have fared.
#[derive(Default)]
pub(super) struct Predecessors {
    tiles: HashMap<TileKey, Predecessor>,
    /// For each array, the patches that came out too large, less those that did not.
    failures: Vec<AtomicI32>,
    met_damage: AtomicBool,
    /// A store may retry for minutes before a read fails, so the first failure ends all reads.
    is_unreadable: AtomicBool,
}

impl Predecessors {
    /// Pairs arrays by name, and tiles by number. A wrong pair costs at most a read, since a patch
    /// is made from the bytes of both. In `stored`, each patch follows its base.
    pub fn new(plan: &Plan, old: &Manifest, stored: &[StoredTile], smallest: usize) -> Self {
        let tiles = stored.chunk_by(|_, next| next.record.is_patch());
        let tiles: Vec<_> = tiles.filter(|records| records[0].size >= smallest).collect();
        if tiles.is_empty() {
            return Self::default();
        }
        // For each pack, the bytes of its tiles that have patches, and of those patches.
        let mut patched_bytes = HashMap::<u32, (u64, u64)>::new();
        for records in &tiles {
            if let [whole, patch] = records {
                let (tiles, patches) = patched_bytes.entry(whole.record.pack).or_default();
                *tiles += u64::from(whole.record.length);
                *patches += u64::from(patch.record.length);
            }
        }
        let by_name = arrays_by_name(&plan.manifest.tree, plan.process);
        let positions: HashMap<_, _> = (arrays_by_name(&old.tree, plan.process).into_iter())
            .filter_map(|(name, array)| Some((array, *by_name.get(&name)? as u32)))
            .collect();
        let tiles = tiles.into_iter().filter_map(|records| {
            let (whole, latest) = (records.first()?, records.last()?);
            let key = TileKey { array: *positions.get(&whole.array)?, ..whole.record.key };
            let needs_rewrite = latest.record.is_patch()
                && patched_bytes
                    .get(&whole.record.pack)
                    .is_some_and(|(all, part)| part * MOST_PATCHED > *all);
            let whole = (!needs_rewrite).then_some(whole.record.hash);
            Some((key, Predecessor { sketch: latest.record.sketch, whole }))
        });
        let failures = plan.manifest.arrays.iter().map(|_| AtomicI32::new(0)).collect();
        Self { tiles: tiles.collect(), failures, ..Self::default() }
    }

    pub fn get(&self, key: TileKey) -> Option<Predecessor> {
        self.tiles.get(&key).copied()
    }

    /// Whether a tile that was read to be patched or shared failed its check.
    pub fn met_damage(&self) -> bool {
        self.met_damage.load(Relaxed)
    }

    /// Reads a tile of the base, and gives its elements to `visit`. Returns whether it was intact.
    fn read(
        &self,
        tile: &StoredTile,
        reader: &mut TileReader,
        packs: &Packs<'_>,
        mut visit: impl FnMut(&[u8]),
    ) -> Result<bool> {
        let mut is_intact = false;
        let read = reader.read(std::slice::from_ref(tile), packs, |_, intact| {
            if let Some(found) = intact {
                visit(found.elements);
                is_intact = true;
            }
            Ok(())
        });
        match read {
            Err(Error::Storage { .. }) => self.is_unreadable.store(true, Relaxed),
            result => result?,
        }
        if !is_intact {
            self.met_damage.store(true, Relaxed);
        }
        Ok(is_intact)
    }

    /// Whether a patch on `whole` is likely enough to pay for reading it.
    pub fn is_worth_trying(&self, identity: TileIdentity, size: usize, whole: &StoredTile) -> bool {
        let TileKey { array, tile } = identity.key;
        let is_dense = self.failures[array as usize].load(Relaxed) >= MOST_FAILURES;
        size == whole.size
            && identity.sketch.may_be_near(whole.record.sketch)
            && !self.is_unreadable.load(Relaxed)
            && (!is_dense || tile.is_multiple_of(RETRY_EVERY))
    }
}

/// The arrays that `process` has. What is its own alone is named as if there were no other process.
fn arrays_by_name(tree: &Tree<usize>, process: u32) -> BTreeMap<Vec<&Value>, usize> {
    let mut arrays = BTreeMap::new();
    tree.walk(&mut |path, node| {
        let Tree::Branch(Container::PerProcess, children) = node else {
            arrays.extend(node.as_array().map(|&array| (path.to_vec(), array)));
            return true;
        };
        // A plan has only the process's own child.
        if let Some((_, own)) = children.get(process as usize).or(children.first()) {
            let inner = arrays_by_name(own, process).into_iter();
            arrays.extend(inner.map(|(rest, array)| ([path, &rest].concat(), array)));
        }
        false
    });
    arrays
}

/// What one worker keeps between patches.
#[derive(Default)]
pub(super) struct Patcher {
    reader: TileReader,
    buffer: Option<WriteBuffer>,
}

impl Patcher {
    /// Reads a tile of the base back, and returns whether it may be shared.
    pub fn check(
        &mut self,
        tile: &StoredTile,
        predecessors: &Predecessors,
        packs: &Packs<'_>,
    ) -> Result<bool> {
        Ok(!predecessors.is_unreadable.load(Relaxed)
            && predecessors.read(tile, &mut self.reader, packs, |_| {})?)
    }

    /// Writes `tile` as a patch on `whole`, and returns the record that the index needs for `whole`.
    /// Returns `None`, and writes nothing, if that does not pay or `whole` cannot be read.
    pub fn patch(
        &mut self,
        (identity, tile, dtype): (TileIdentity, &[u8], DType),
        whole: &StoredTile,
        predecessors: &Predecessors,
        packs: &Packs<'_>,
    ) -> Result<Option<Record>> {
        let most = whole.record.length as usize / LARGEST_PATCH;
        if self.buffer.as_ref().is_some_and(|buffer| !buffer.has_room(most)) {
            self.flush(packs)?;
        }
        let buffer = match &mut self.buffer {
            Some(buffer) => buffer,
            None => self.buffer.insert(WriteBuffer::new(WriteBuffer::SMALLEST)?),
        };
        let mut length = None;
        let is_intact = predecessors.read(whole, &mut self.reader, packs, |old| {
            let out = &mut buffer.vacancy(most)[..most];
            length = patch::encode(old, tile, dtype.component().size(), out);
        })?;
        if !is_intact {
            return Ok(None);
        }
        let failures = &predecessors.failures[identity.key.array as usize];
        let Some(length) = length else {
            failures.fetch_add(1, Relaxed);
            return Ok(None);
        };
        failures.fetch_sub(1, Relaxed);
        buffer.accept(identity, Codec::Patch, length);
        Ok(Some(Record { key: identity.key, ..whole.record }))
    }

    pub fn flush(&mut self, packs: &Packs<'_>) -> Result<()> {
        match &mut self.buffer {
            Some(buffer) if !buffer.records.is_empty() => packs.append_aside(buffer, 0),
            _ => Ok(()),
        }
    }
}
