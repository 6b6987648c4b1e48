//! Finds the cheaper way to the newest version: by patches alone, or from a full version.

use std::collections::{HashSet, VecDeque};

use shardkeep_format::live::{FullName, Patch, RecordName, Version};
use shardkeep_format::native::SaveId;

use super::log::{Log, LogListing};
use crate::runtime::map_in_parallel;
use crate::{Error, Result};

/// A version, and where the log has it.
pub(super) struct Entry {
    pub position: u64,
    pub version: Version,
}

impl Entry {
    pub fn name(&self) -> FullName {
        FullName { position: self.position, id: self.version.id }
    }
}

/// What to read, in order. It is empty if there is no newer version.
#[derive(Default)]
pub(super) struct Route {
    pub full: Option<Entry>,
    pub patches: VecDeque<Entry>,
}

/// What could not be read, by the ids of the versions.
#[derive(Default)]
pub(super) struct Unreadable {
    pub fulls: HashSet<SaveId>,
    pub patches: HashSet<SaveId>,
}

/// Walks back from the newest version, for a subscriber that has `current`.
pub(super) fn find_route(
    log: &Log,
    listing: &LogListing,
    current: Option<FullName>,
    unreadable: &Unreadable,
) -> Result<Route> {
    // The patches that lead to the newest version from where the walk has got to.
    let mut chain = VecDeque::<Entry>::new();
    // How many of them follow the newest full version, once the walk has met one.
    let mut patches_after_full = None;
    // Bytes in the patches that the full version would spare.
    let mut spared = 0;
    let mut obstacle = None;
    for found in versions_backwards(log, listing, current.map_or(0, |name| name.position)) {
        let base = chain.front().and_then(|next| next.version.patch.as_ref()).map(|it| it.base);
        let entry = match found {
            Ok(entry) if base.is_none_or(|base| base == entry.version.id) => entry,
            Ok(_) => break,
            Err(error @ Error::Corrupt(_)) => {
                obstacle = Some(error);
                break;
            }
            Err(error) => return Err(error),
        };
        let Version { id, nbytes, ref patch, .. } = entry.version;
        if current.is_some_and(|name| name.id == id) {
            return Ok(Route { full: None, patches: chain });
        }
        if listing.fulls.contains(&entry.name()) && !unreadable.fulls.contains(&id) {
            patches_after_full.get_or_insert(chain.len());
        }
        let patch = patch.as_ref().filter(|_| !unreadable.patches.contains(&id));
        if patches_after_full.is_some() {
            spared += patch.map_or(0, Patch::size);
        }
        // A full version of bfloat16 weights compresses to about two thirds.
        let is_dearer =
            patches_after_full.is_some() && (current.is_none() || spared > nbytes / 3 * 2);
        let base = patch.filter(|_| !is_dearer).map(|patch| patch.base);
        chain.push_front(entry);
        let Some(base) = base else { break };
        if current.is_some_and(|name| name.id == base) {
            return Ok(Route { full: None, patches: chain });
        }
    }
    if let Some(count) = patches_after_full {
        let patches = chain.split_off(chain.len() - count);
        return Ok(Route { full: chain.pop_back(), patches });
    }
    match (obstacle, chain.back()) {
        (Some(error), _) => Err(error),
        (None, None) => Ok(Route::default()),
        (None, Some(newest)) => Err(Error::corrupt(format!(
            "{}: a file that version {} needs is missing",
            log.folder, newest.version.number
        ))),
    }
}

/// The versions from the newest back. Several records are read at once, but those above `known`
/// apart from the others, which are seldom needed.
fn versions_backwards(
    log: &Log,
    listing: &LogListing,
    known: u64,
) -> impl Iterator<Item = Result<Entry>> {
    let threads = log.folder.threads();
    let positions = Vec::from_iter(listing.positions.iter().rev().copied());
    let sides = positions.chunk_by(|&a, &b| (a > known) == (b > known));
    let batches = Vec::from_iter(sides.flat_map(|side| side.chunks(threads)).map(<[u64]>::to_vec));
    let read = move |&position: &u64| {
        let missing = || log.folder.missing(&RecordName(position).to_string());
        let record = log.record(position).and_then(|record| record.ok_or_else(missing));
        if matches!(record, Err(Error::Corrupt(_))) && log.is_reserved(position)? {
            return Ok(None);
        }
        Ok(record.map(|record| Some(Entry { position, version: record.weights? })).transpose())
    };
    batches.into_iter().flat_map(move |batch| {
        let found = map_in_parallel(&batch, threads, read);
        found.unwrap_or_else(|error| vec![Some(Err(error))]).into_iter().flatten()
    })
}
