//! Removes what no subscriber can need any more.
//!
//! All from the second newest full version on stays, so a subscriber has another way if the newest
//! is damaged. That depends only on what is in the folder, so anyone may sweep at any time.

use std::collections::HashSet;

use shardkeep_format::live::{FullName, PartName, RecordName};
use shardkeep_format::native::ROOT;
use shardkeep_store::sync::Mutex;

use super::log::{Log, LogListing};
use crate::commit::debris::best_effort;
use crate::commit::delete::{delete_any, delete_unless};
use crate::commit::hold::is_held;
use crate::commit::{owner, read_summary};
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Sweeper {
    /// The full versions that the last sweep found whole. They need no second look.
    whole: Mutex<HashSet<FullName>>,
}

impl Sweeper {
    /// Returns the position of the newest full version. What cannot be removed is left for later.
    pub fn sweep(&self, log: &Log, listing: &LogListing) -> Result<Option<u64>> {
        let known = self.whole.lock().clone();
        let mut whole = Vec::new();
        let mut garbage = Vec::new();
        for &name in &listing.fulls {
            if known.contains(&name) {
                whole.push(name);
                continue;
            }
            match is_committed(log, name)? {
                Some(true) if has_root(log, name)? => whole.push(name),
                Some(false) => garbage.push(name),
                _ => {}
            }
        }
        *self.whole.lock() = whole.iter().copied().collect();
        let start = whole.iter().rev().nth(1).map_or(0, |name| name.position);
        garbage.retain(|name| name.position >= start);
        garbage.extend(listing.fulls.iter().filter(|name| name.position < start));
        best_effort(remove_patches(log, listing, start));
        garbage.into_iter().for_each(|name| best_effort(remove_full(log, name)));
        let abandoned = listing.partial.iter().filter(|name| owner::is_silent(&log.folder, name));
        abandoned.for_each(|name| best_effort(log.folder.remove(name)));
        Ok(whole.last().map(|name| name.position))
    }
}

/// Whether two full versions follow `position`, so that a file of it that has gone is no damage.
pub(super) fn may_be_swept(log: &Log, position: u64) -> Result<bool> {
    Ok(log.list()?.fulls.iter().filter(|name| name.position > position).count() >= 2)
}

/// Whether the record at its position names this version. `None` if there is no intact record.
fn is_committed(log: &Log, name: FullName) -> Result<Option<bool>> {
    match log.record(name.position) {
        Err(Error::Corrupt(_) | Error::Unsupported(_)) => Ok(None),
        found => Ok(found?.map(|record| record.weights.is_some_and(|it| it.id == name.id))),
    }
}

/// On some file systems an empty root only claims the name.
fn has_root(log: &Log, name: FullName) -> Result<bool> {
    Ok(log.full(name).open_if_there(ROOT)?.is_some_and(|root| root.size() > 0))
}

/// The records go last, so that the next sweep takes over from one that was killed.
fn remove_patches(log: &Log, listing: &LogListing, start: u64) -> Result<()> {
    if listing.positions.first().is_none_or(|&first| first >= start) {
        return Ok(());
    }
    let mut parts = log.patches.names()?;
    parts.retain(|name| PartName::parse(name).is_some_and(|part| part.position < start));
    log.patches.remove_all(parts)?;
    log.folder.remove_all(listing.positions.range(..start).map(|&position| RecordName(position)))
}

/// One that a subscriber holds stays, and so does one that is still being written.
fn remove_full(log: &Log, name: FullName) -> Result<()> {
    if log.folder.is_link(&name.to_string()) {
        return Ok(());
    }
    let full = log.full(name);
    match read_summary(&full) {
        Ok(_) => drop(delete_unless(&full, name.id, |files| is_held(&full, files, name.id))?),
        Err(Error::NotFound(_) | Error::Corrupt(_)) => delete_any(&full)?,
        Err(error) => return Err(error),
    }
    let _ = full.remove_empty();
    Ok(())
}
