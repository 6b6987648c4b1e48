//! Reads a checkpoint that has several copies: what one lacks, or has damaged, comes from the next.

use std::collections::HashSet;
use std::sync::Arc;

use shardkeep_array::Region;

use super::catalog::{Block, Blocks, Catalog};
use super::loader::Damage;
use crate::folder::ReadFolder;
use crate::{Error, Result};

/// One copy of a checkpoint. All copies have the same blocks, though perhaps at other offsets.
#[derive(Clone)]
pub(crate) struct StoredCopy {
    pub store: ReadFolder,
    pub catalog: Arc<dyn Catalog>,
}

/// The copies of a checkpoint, best first.
pub(crate) trait Copies: Send + Sync {
    /// `None` past the last. A copy is opened only once those before it have fallen short.
    fn open(&self, position: usize) -> Result<Option<StoredCopy>>;

    /// Learns that a file of a copy is damaged or missing.
    fn note_damage(&self, position: usize, file: &str);
}

/// What became of the blocks that were asked of one copy.
pub(super) struct Attempt {
    pub asked: Blocks,
    pub damage: Vec<Damage>,
}

/// Calls `read` on one copy after another, until every block has been read intact from one of them.
/// `read` also gets a test for the blocks that are still needed.
pub(super) fn read_from_each(
    copies: &dyn Copies,
    describe: impl Fn(&Damage) -> String,
    mut read: impl FnMut(&StoredCopy, &dyn Fn(&Block) -> bool) -> Result<Attempt>,
) -> Result<()> {
    let mut intact = HashSet::<(usize, Region)>::new();
    let key = |block: &Block| (block.array, block.region.clone());
    // Known once the catalog of some copy has listed all blocks.
    let mut lacking = None::<HashSet<_>>;
    let mut first_failure = None;
    let mut outage = None;
    for position in 0.. {
        let is_needed = |block: &Block| intact.is_empty() || !intact.contains(&key(block));
        let attempt = copies.open(position).transpose().map(|copy| read(&copy?, &is_needed));
        let Attempt { asked, damage } = match attempt {
            None => break,
            Some(Ok(attempt)) => attempt,
            Some(Err(error @ Error::Storage { .. })) => {
                outage.get_or_insert(error);
                continue;
            }
            Some(Err(error @ Error::Corrupt(_))) => {
                first_failure.get_or_insert(error.to_string());
                continue;
            }
            Some(Err(error)) => return Err(error),
        };
        if asked.damage.is_empty() && damage.is_empty() {
            return Ok(());
        }
        damage.iter().for_each(|found| copies.note_damage(position, &asked.files[found.file].name));
        let failed: HashSet<_> = damage.iter().map(|d| (d.array, d.region.clone())).collect();
        intact.extend(asked.blocks.iter().map(key).filter(|block| !failed.contains(block)));
        if asked.damage.is_empty() {
            lacking = Some(failed);
        }
        if lacking.as_ref().is_some_and(|lacking| lacking.is_subset(&intact)) {
            return Ok(());
        }
        let in_catalog = asked.damage.first().map(ToString::to_string);
        first_failure = first_failure.or(in_catalog).or(damage.first().map(&describe));
    }
    // A copy that is out of reach may be whole, so the checkpoint is not known to be damaged.
    if let Some(outage) = outage {
        return Err(outage);
    }
    let why = first_failure.unwrap_or_default();
    Err(Error::corrupt(format!("{why}, and no other copy makes up for that.")))
}
