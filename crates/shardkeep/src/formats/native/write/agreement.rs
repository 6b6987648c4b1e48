//! Shows that all processes have the same values in the arrays that each has a copy of.

use shardkeep_format::native::Tile;
use shardkeep_format::{Hash, KeyPath, abridge};

use super::Plan;
use crate::{Error, Result};

const MOST_NAMED: usize = 8;

/// A tile's part in its array's digest, which is the XOR of these, so that tiles may come in any order.
pub(crate) fn tile_digest(tile: &Tile, hash: Hash) -> u128 {
    Hash::of_parts([&tile.number.to_le_bytes()[..], &hash.0.to_le_bytes()]).0
}

/// Fails, naming the leaves, unless every process had the same values in its host arrays. `digests`
/// has, by rank, those of the compared arrays in the plan's order.
pub(crate) fn check_agreement(plan: &Plan, digests: &[&[Hash]], advice: &str) -> Result<()> {
    let is_compared =
        |&array: &usize| plan.compare[array] && plan.manifest.arrays[array].info.nbytes() > 0;
    let mut dissenter = vec![None; plan.compare.len()];
    for (slot, array) in (0..plan.shared).filter(is_compared).enumerate() {
        dissenter[array] = digests.iter().position(|own| own.get(slot) != digests[0].get(slot));
    }
    let mut lines = Vec::new();
    plan.manifest.tree.walk(&mut |path, node| {
        if let Some(rank) = node.as_array().and_then(|&array| dissenter[array]) {
            lines
                .push(format!("{}: process {rank} has other values than process 0", KeyPath(path)));
        }
        true
    });
    if lines.is_empty() {
        return Ok(());
    }
    let count = lines.len();
    Err(Error::mismatch(format!(
        "host values differ between processes:\n  {}\n  {advice}",
        abridge(lines, count, MOST_NAMED).join("\n  ")
    )))
}
