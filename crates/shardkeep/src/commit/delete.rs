//! Deletes the checkpoint in a folder, so that a kill leaves it whole or leaves only debris.

use std::collections::HashSet;

use shardkeep_format::native::{FileName, ROOT, SaveId};

use super::debris::{Debris, discard, has_live_rival, reclaim_dead, remove_folder};
use super::{SaveFiles, read_summary};
use crate::folder::Folder;
use crate::{Error, Result};

/// Deletes the checkpoint in `folder` even if it is damaged, or else the debris that is there.
pub fn delete_any(folder: &Folder) -> Result<()> {
    let listing = SaveFiles::of(folder)?;
    if reclaim_dead(folder, &listing)? {
        let _ = folder.remove_empty();
    }
    let listing = SaveFiles::of(folder)?;
    match read_summary(folder) {
        Ok(summary) => {
            // What replaced saves have left would pass for a damaged step once the root is gone.
            if listing.ours.iter().any(|file| file.id() != summary.id) {
                Debris::Superseded { winner: summary.id }.remove(folder)?;
            }
            let is_deleted = delete_unless(folder, summary.id, |_| false)?;
            if is_deleted { Ok(()) } else { Err(in_use(folder)) }
        }
        Err(Error::Corrupt(_)) if listing.has_pending() => Err(in_use(folder)),
        Err(Error::Corrupt(_)) => delete_damaged(folder, &listing),
        Err(Error::NotFound(_)) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Deletes a checkpoint, root first. Files that are not its own stay, and then so does the folder.
pub fn delete(folder: &Folder) -> Result<()> {
    delete_unless(folder, read_summary(folder)?.id, |_| false).map(drop)
}

/// As [`delete`], but only if the checkpoint is save `id`, and no running save is about to replace
/// it. Returns whether it was deleted.
///
/// The checkpoint also stays if the folder's files show that it `is_wanted`. That is asked
/// again once the tombstone is there, so a reader that marks the folder and then sees no tombstone
/// is safe.
pub(crate) fn delete_unless(
    folder: &Folder,
    id: SaveId,
    is_wanted: impl Fn(&SaveFiles) -> bool,
) -> Result<bool> {
    let listing = SaveFiles::of(folder)?;
    if is_wanted(&listing) {
        return Ok(false);
    }
    // In this order, a rival that has committed since the listing is seen too.
    if has_live_rival(folder, &listing, Some(id)) || read_summary(folder)?.id != id {
        return Ok(false);
    }
    // A save that has not heard of its own success would try again, once the root is gone.
    let is_own_marker =
        |file: &FileName| file.id() == id && matches!(file, FileName::Pending { .. });
    folder.remove_all(listing.ours.into_iter().filter(is_own_marker))?;
    let tombstone = FileName::Discarded { id }.to_string();
    let is_full = match folder.mark(&tombstone) {
        Err(error) if error.is_storage_full() => true,
        marked => marked.map(|()| false)?,
    };
    // No storage removes a file on a condition, so the last look comes just before.
    if is_wanted(&SaveFiles::of(folder)?) || read_summary(folder)?.id != id {
        return folder.remove(&tombstone).map(|()| false);
    }
    folder.remove(ROOT)?;
    // Deleting is how a full disk gets room again, so the tombstone may have to take the root's.
    if is_full {
        let _ = folder.put(&tombstone, &[]);
    }
    folder.sync()?;
    discard(folder, id, None)?;
    remove_folder(folder, id);
    Ok(true)
}

/// Deletes what is left of a checkpoint whose root is damaged or lost, so that it has no known id.
fn delete_damaged(folder: &Folder, listing: &SaveFiles) -> Result<()> {
    let ids =
        listing.ours.iter().map(|file| file.id()).chain(listing.side.iter().map(|file| file.id));
    let ids: HashSet<_> = ids.collect();
    for &id in &ids {
        // Without it, what a kill leaves is still a damaged step, which can be deleted again.
        let _ = folder.put(&FileName::Discarded { id }.to_string(), &[]);
    }
    if listing.has_root {
        folder.remove(ROOT)?;
    }
    folder.sync()?;
    ids.iter().try_for_each(|&id| discard(folder, id, None))?;
    let _ = folder.remove_empty();
    Ok(())
}

pub(crate) fn in_use(folder: &Folder) -> Error {
    Error::already_exists(format!("{folder} is not deleted, since a save is replacing it"))
}
