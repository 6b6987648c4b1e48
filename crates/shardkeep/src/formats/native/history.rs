//! What this process has seen of recent checkpoints, which decides how much of a base in an object
//! store to check. On a file system, a save checks all that it shares.
//!
//! A tile that the process has neither written nor read is checked before it is shared. The others
//! take turns: each pack is cut into [`ROUNDS`] stretches, and each save checks the next stretch of
//! every pack. A pack that the base wrote itself sits out one save, since most such packs are not
//! shared at all. So the tenth save after any damage has rewritten it, at the latest.
//!
//! Nothing here outlives the process, so a restart cannot skip a turn: it starts from what it reads.

use std::collections::{HashSet, VecDeque};

use shardkeep_format::native::{Record, SaveId};
use shardkeep_store::sync::{Mutex, ProcessLocal};

const ROUNDS: u64 = 9;
/// Forgetting a checkpoint only means that all of it is checked again.
const MOST_REMEMBERED: usize = 16;

/// The most recently used is last.
static HISTORY: ProcessLocal<Mutex<VecDeque<(CheckpointKey, Seen)>>> = ProcessLocal::new();

/// A copy of a checkpoint has the same id, but bytes of its own.
#[derive(Clone, PartialEq)]
pub(super) struct CheckpointKey {
    pub location: String,
    pub id: SaveId,
}

/// Where a tile is in a checkpoint.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct TilePosition {
    pub process: u32,
    pub pack: u32,
    pub offset: u64,
}

/// What this process knows of one checkpoint.
#[derive(Clone, Default)]
pub(super) struct Seen {
    /// The stretch that the next save on this base checks.
    pub round: u64,
    /// The rank all of whose tiles this process has written, or checked in their turn.
    pub known_rank: Option<u32>,
    /// The next save checks no pack from this number on, since those were just written.
    pub first_new_pack: Option<u32>,
    /// The tiles that loads have found intact.
    pub read: HashSet<TilePosition>,
}

impl Seen {
    /// Whether the next save must check this tile of `process`, in a pack of `pack_size` bytes.
    pub fn is_due(&self, process: u32, tile: &Record, pack_size: u64) -> bool {
        let position = TilePosition { process, pack: tile.pack, offset: tile.offset };
        if self.known_rank != Some(process) && !self.read.contains(&position) {
            return true;
        }
        let stretch = tile.offset / pack_size.div_ceil(ROUNDS).max(1);
        stretch == self.round % ROUNDS && self.first_new_pack.is_none_or(|first| tile.pack < first)
    }

    /// What is known of the tiles of `process` after a save has checked all that were due.
    pub fn after_check(&self, process: u32) -> Self {
        Self { round: self.round + 1, known_rank: Some(process), ..Self::default() }
    }
}

/// Gives `action` what is known of a checkpoint, to look at or to change.
pub(super) fn with_seen<T>(key: &CheckpointKey, action: impl FnOnce(&mut Seen) -> T) -> T {
    let mut history = HISTORY.get().lock();
    let known = history.iter().position(|(other, _)| other == key);
    let mut seen =
        known.and_then(|at| history.remove(at)).map(|(_, seen)| seen).unwrap_or_default();
    let result = action(&mut seen);
    if history.len() == MOST_REMEMBERED {
        history.pop_front();
    }
    history.push_back((key.clone(), seen));
    result
}

/// For a checkpoint that is never a base, so that it does not crowd out those that are.
pub(super) fn forget(key: &CheckpointKey) {
    HISTORY.get().lock().retain(|(other, _)| other != key);
}

/// For when damage has been found. Any other checkpoint may share the damaged file.
pub(super) fn forget_all() {
    HISTORY.get().lock().clear();
}
