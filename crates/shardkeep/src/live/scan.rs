//! Brings the publisher's host copy up to a new version, a tile at a time, and notes what changed.

use std::collections::{BTreeMap, HashMap};

use shardkeep_array::{Buffer, Cast, Casting, DType};
use shardkeep_format::Hash;
use shardkeep_format::live::{Change, ChangeFinder, TileChange};
use shardkeep_format::native::Tile;
use shardkeep_store::sync::Mutex;

use super::host_copy::HostCopy;
use super::uploads::PartWriter;
use crate::formats::native::write::agreement::tile_digest;
use crate::formats::native::write::{HeldPiece, Plan};
use crate::read::Contents;
use crate::{Error, Result};

/// Elements that are cast and compared at a time, so that they stay in the nearest cache.
const RUN: usize = 4 << 10;

/// What the workers have found.
#[derive(Default)]
pub(super) struct Findings {
    pub tiles: usize,
    /// Bytes in the words that changed, of the tiles that this process writes.
    pub changed: u64,
    /// Bytes in those tiles in which most words changed.
    replaced: usize,
    /// The slots of such tiles that are in no part yet.
    pub deferred: Vec<usize>,
    /// For each array that all processes must have alike, a sum over its tiles.
    pub digests: BTreeMap<usize, u128>,
}

pub(super) struct Scan<'a> {
    plan: &'a Plan,
    copy: &'a HostCopy,
    /// Whether `copy` has the previous version.
    has_base: bool,
    /// Whole tiles beyond so many bytes wait until it is known that this is no full version.
    most_replaced: usize,
    /// By the dtype that is fed.
    casts: HashMap<DType, Cast>,
    pub findings: Mutex<Findings>,
}

/// What one worker keeps between tiles.
#[derive(Default)]
pub(super) struct Scratch {
    buffers: Buffers,
    finder: ChangeFinder,
}

#[derive(Default)]
struct Buffers {
    gathered: Buffer,
    cast: Buffer,
}

impl<'a> Scan<'a> {
    /// `fed` is `plan` with the dtypes in which the arrays come.
    pub fn new(plan: &'a Plan, fed: &Plan, copy: &'a HostCopy, has_base: bool) -> Self {
        let mut casts = HashMap::new();
        for (from, to) in fed.manifest.arrays.iter().zip(&plan.manifest.arrays) {
            let [from, to] = [from, to].map(|array| array.info.dtype);
            if from != to {
                casts.entry(from).or_insert_with(|| Cast::new(from, to, Casting::Checked));
            }
        }
        let most_replaced = plan.manifest.nbytes() as usize / plan.processes as usize / 64;
        Self { plan, copy, has_base, most_replaced, casts, findings: Mutex::default() }
    }

    /// Puts a tile of the new version in the host copy, and adds its changes to `parts`.
    pub fn take(
        &self,
        held: &HeldPiece,
        tile: &Tile,
        Scratch { buffers, finder }: &mut Scratch,
        parts: &mut PartWriter<'_>,
    ) -> Result<()> {
        let array = held.array;
        let key = (array, tile.number);
        let slot = self.copy.slot(key).ok_or_else(|| Error::mismatch("a tile is not planned"))?;
        let width = self.plan.manifest.arrays[array].info.dtype.component().size();
        let is_patched = self.has_base && tile.writer == self.plan.process;
        let mut is_sparse = is_patched;
        finder.clear();
        self.copy.change(slot, |own| {
            let size = own.len();
            self.for_each_run(held, tile, buffers, |offset, new| {
                let old = &mut own[offset..offset + new.len()];
                if is_sparse {
                    finder.compare(old, new, width);
                    is_sparse = 2 * finder.changed * width <= size;
                }
                old.copy_from_slice(new);
            })
        })??;

        // Hashes are of the trainer's own values, so they check how the changes were found too.
        let new = self.copy.get(slot);
        let new = new.as_ref();
        let is_compared = self.has_base && self.plan.compare[array];
        let digest = is_compared.then(|| tile_digest(tile, Hash::of(new)));
        let mut findings = self.findings.lock();
        findings.tiles += 1;
        if let Some(digest) = digest {
            *findings.digests.entry(array).or_default() ^= digest;
        }
        let change = if is_sparse {
            findings.changed += (finder.changed * width) as u64;
            finder.change()
        } else if is_patched {
            findings.changed += new.len() as u64;
            findings.replaced += new.len();
            let is_deferred = findings.replaced > self.most_replaced;
            findings.deferred.extend(is_deferred.then_some(slot));
            (!is_deferred).then(|| Change::whole(new))
        } else {
            None
        };
        drop(findings);
        change.map_or(Ok(()), |change| parts.add(&TileChange::new(key, change, new)))
    }

    /// Visits the new elements of a tile in the dtype that is published, with their offset in bytes.
    fn for_each_run(
        &self,
        held: &HeldPiece,
        tile: &Tile,
        buffers: &mut Buffers,
        mut visit: impl FnMut(usize, &[u8]),
    ) -> Result<()> {
        let &HeldPiece { array, ref piece, .. } = held;
        let source = held.as_ref();
        let from = piece.view.dtype();
        let to = self.plan.manifest.arrays[array].info.dtype;
        let slices = match piece.view.slices(source, &tile.region) {
            Some(slices) => slices,
            None => {
                let gathered = buffers.gathered.reserve(tile.region.len() * from.size());
                let gathered = gathered.map_err(Error::resources)?;
                piece.view.gather(source, &tile.region, gathered);
                vec![&*gathered]
            }
        };
        let cast = self.casts.get(&from);
        let room = buffers.cast.reserve(RUN * to.size()).map_err(Error::resources)?;
        let mut offset = 0;
        for mut run in slices.into_iter().flat_map(|slice| slice.chunks(RUN * from.size())) {
            if let Some(cast) = cast {
                let out = &mut room[..run.len() / from.size() * to.size()];
                cast.run(run, out).map_err(|lossy| {
                    let tree = self.plan.manifest.tree.clone();
                    let name = Contents::bare(tree, Vec::new()).name_of(array);
                    Error::mismatch(format!("cannot publish {name}: {lossy}"))
                })?;
                run = out;
            }
            visit(offset, run);
            offset += run.len();
        }
        Ok(())
    }
}
