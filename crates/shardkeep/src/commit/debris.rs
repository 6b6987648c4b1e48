//! Removes the files of saves that are not, and can never become, the folder's checkpoint.
//!
//! A save can commit only while its marker exists. So everything here first sees the marker gone,
//! then reads the root, and only then deletes.
//!
//! A first save that is aborted leaves a tombstone if a write may still land, so that late files
//! are not taken for a damaged step. A tombstone covers only its own save's files. On a file system
//! the last process to stop removes it, or the primary, which waits up to 5 s for the others.
//! Otherwise it stays for an hour, or until a save commits there.

use std::io::ErrorKind;

use shardkeep_format::native::{FileName, ROOT, SaveId, SideFile};
use shardkeep_store::Stop;

use super::{SaveFiles, owner, read_summary};
use crate::folder::Folder;
use crate::{Error, Result};

/// What a tombstone holds if it must outlast its save's files. Any other is empty.
const LATE_FILES: &[u8] = b"more files of this save may arrive\n";

/// Logs the failure of a clean-up that no caller waits for.
pub(crate) fn best_effort(cleaned: Result<()>) {
    if let Err(error) = cleaned {
        tracing::info!("files are left for a later clean-up: {error}");
    }
}

pub(crate) fn remove_side_files<'a>(
    folder: &Folder,
    mut files: impl Iterator<Item = &'a SideFile>,
) -> Result<()> {
    files.try_for_each(|file| folder.remove(&file.name))
}

/// Whether the root may name save `id`. One that cannot be decoded may.
pub(crate) fn may_be_committed(folder: &Folder, id: SaveId) -> Result<bool> {
    match folder.open(ROOT) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        Ok(root) if root.size() == 0 => return Ok(false),
        _ => {}
    }
    match read_summary(folder) {
        Ok(summary) => Ok(summary.id == id),
        Err(Error::Corrupt(_) | Error::Unsupported(_)) => Ok(true),
        Err(error) => Err(error),
    }
}

/// Rules out the commit of save `id`, and removes its files unless it has committed, or is past
/// being stopped.
pub(crate) fn discard(folder: &Folder, id: SaveId, marker: Option<&str>) -> Result<()> {
    let tombstone = FileName::Discarded { id }.to_string();
    if marker.is_some() {
        // With this, whoever comes next can finish the job. A full disk must not stop it, though.
        let _ = folder.put(&tombstone, &[]);
    }
    remove_data(folder, id, marker)?;
    folder.remove(&tombstone)
}

/// As [`discard`], for a save of which more files may yet arrive. In a folder without a root they
/// would pass for a damaged checkpoint, so the tombstone stays to say what they are.
pub(crate) fn discard_with_late_files(folder: &Folder, id: SaveId, marker: &str) -> Result<()> {
    let tombstone = FileName::Discarded { id }.to_string();
    let written = folder.put(&tombstone, LATE_FILES);
    // A full disk still makes the file. A bucket may not have, and then the marker must stay.
    if folder.capabilities().retries_requests {
        written?;
    }
    remove_data(folder, id, Some(marker))
}

/// Whether `file` is a tombstone that must stay, because more files of its save may yet arrive.
fn awaits_late_files(folder: &Folder, listing: &SaveFiles, file: FileName) -> bool {
    let name = file.to_string();
    matches!(file, FileName::Discarded { .. })
        && !listing.has_root
        && folder.open(&name).is_ok_and(|tombstone| tombstone.size() > 0)
        && !owner::is_silent(folder, &name)
}

fn remove_data(folder: &Folder, id: SaveId, marker: Option<&str>) -> Result<()> {
    let revoke = |marker| folder.revoke(marker, ROOT);
    if marker.map_or(Ok(true), revoke)? && !may_be_committed(folder, id)? {
        let listing = SaveFiles::of(folder)?;
        remove_side_files(folder, listing.side.iter().filter(|file| file.id == id))?;
        let is_data = |file: &FileName| file.id() == id && file.process().is_some();
        folder.remove_all(listing.ours.into_iter().filter(is_data))?;
    }
    Ok(())
}

/// One piece of garbage among the files of a folder's saves.
#[derive(PartialEq)]
pub(crate) enum Debris {
    /// An empty root, which a dead save put as its claim on a file system that has no better means.
    EmptyRoot,
    /// A save that was killed and has left its `marker`, or whose deletion was.
    Save { id: SaveId, marker: Option<String> },
    /// The data of an aborted save, whose tombstone must stay because more may arrive.
    LateFiles { id: SaveId },
    /// What other saves have left beside the checkpoint, which is save `winner`.
    Superseded { winner: SaveId },
}

impl Debris {
    /// The debris of saves that were killed or half deleted, and whether any save is still running.
    fn of_dead_saves(folder: &Folder, listing: &SaveFiles) -> (Vec<Self>, bool) {
        let is_empty = |name: &str| folder.open(name).is_ok_and(|file| file.size() == 0);
        let pending = listing.pending_saves();
        let mut found = Vec::new();
        let mut is_busy = false;
        let mut may_have_claimed = false;
        for &file in &listing.ours {
            let name = file.to_string();
            match file {
                FileName::Pending { id, owner } if owner::is_dead(owner, folder, &name) => {
                    // A save fills its marker before it claims the root.
                    may_have_claimed = may_have_claimed || !is_empty(&name);
                    found.push(Self::Save { id, marker: Some(name) });
                }
                FileName::Pending { .. } => is_busy = true,
                FileName::Discarded { id } if pending.contains(&id) => {}
                FileName::Discarded { id } if awaits_late_files(folder, listing, file) => {
                    found.push(Self::LateFiles { id });
                }
                FileName::Discarded { id } => found.push(Self::Save { id, marker: None }),
                _ => {}
            }
        }
        if !is_busy && may_have_claimed && is_empty(ROOT) {
            found.insert(0, Self::EmptyRoot);
        }
        (found, is_busy)
    }

    pub fn remove(&self, folder: &Folder) -> Result<()> {
        match self {
            Self::EmptyRoot => folder.remove(ROOT),
            Self::Save { id, marker } => discard(folder, *id, marker.as_deref()),
            Self::LateFiles { id } => remove_data(folder, *id, None),
            Self::Superseded { winner } => {
                // Until this sync a power cut could bring an older root back.
                folder.sync()?;
                sweep(folder, *winner)
            }
        }
    }

    /// Those of the folder's files that [`remove`](Self::remove) takes.
    fn files(&self, folder: &Folder, listing: &SaveFiles) -> Result<Vec<String>> {
        let is_data = |file: FileName| file.process().is_some();
        Ok(match *self {
            Self::EmptyRoot => vec![ROOT.into()],
            Self::Save { id, .. } if may_be_committed(folder, id)? => {
                listing.names(|file| file.id() == id && !is_data(file), |_| false)
            }
            Self::Save { id, .. } => listing.names(|file| file.id() == id, |file| file.id == id),
            Self::LateFiles { id } => {
                listing.names(|file| file.id() == id && is_data(file), |file| file.id == id)
            }
            Self::Superseded { winner } => {
                let pending = listing.pending_saves();
                let has_ended = |id| id != winner && !pending.contains(&id);
                listing.names(|file| has_ended(file.id()), |file| file.id != winner)
            }
        })
    }
}

/// All the debris of a folder's saves.
pub(crate) struct Survey {
    /// Each with its files, in the order in which to remove them.
    pub debris: Vec<(Debris, Vec<String>)>,
    /// Whether a save may still commit.
    pub is_busy: bool,
}

pub(crate) fn survey(folder: &Folder, listing: &SaveFiles) -> Result<Survey> {
    let (mut found, is_busy) = Debris::of_dead_saves(folder, listing);
    if listing.has_root
        && let Ok(summary) = read_summary(folder)
    {
        found.push(Debris::Superseded { winner: summary.id });
    }
    let mut survey = Survey { debris: Vec::new(), is_busy };
    for debris in found {
        // A dead save's commit may still be on its way to an object store.
        if let Debris::Save { marker: Some(marker), .. } = &debris
            && folder.is_sealed(marker, ROOT)?
        {
            survey.is_busy = true;
        } else {
            let files = debris.files(folder, listing)?;
            survey.debris.push((debris, files));
        }
    }
    Ok(survey)
}

/// Removes as much of the `planned` debris as is still garbage. Since the plan was made, a save may
/// have put a real root in place of an empty one, or a copy may have resumed with a dead one's files.
pub(crate) fn remove_planned(folder: &Folder, planned: &[Debris]) -> Result<()> {
    let listing = SaveFiles::of(folder)?;
    let found = survey(folder, &listing)?.debris.into_iter().map(|(debris, _)| debris);
    found.filter(|debris| planned.contains(debris)).try_for_each(|debris| debris.remove(folder))
}

/// Discards the saves that were killed or half deleted. Returns whether there were any.
pub(crate) fn reclaim_dead(folder: &Folder, listing: &SaveFiles) -> Result<bool> {
    let (dead, _) = Debris::of_dead_saves(folder, listing);
    dead.iter().try_for_each(|debris| debris.remove(folder))?;
    Ok(dead.iter().any(|debris| matches!(debris, Debris::Save { .. })))
}

/// Whether a save other than `id` is running, and may be about to replace the checkpoint.
pub(crate) fn has_live_rival(folder: &Folder, listing: &SaveFiles, id: Option<SaveId>) -> bool {
    listing.ours.iter().any(|file| {
        matches!(*file, FileName::Pending { id: other, owner }
            if Some(other) != id && !owner::is_dead(owner, folder, &file.to_string()))
    })
}

/// After save `winner` has committed: removes the files of every other save that is not running.
pub(crate) fn sweep(folder: &Folder, winner: SaveId) -> Result<()> {
    let Some(mut seen) = SaveFiles::list(folder)? else { return Ok(()) };
    seen.ours.retain(|file| file.id() != winner);
    seen.side.retain(|file| file.id != winner);
    if seen.ours.is_empty() && seen.side.is_empty() {
        return Ok(());
    }
    // A listing is no snapshot: it can miss a marker and show files that came after it. A second
    // listing cannot miss the marker of any save that the first one showed.
    let Some(listing) = SaveFiles::list(folder)? else { return Ok(()) };
    let pending = listing.pending_saves();
    if read_summary(folder)?.id != winner {
        // A later save has replaced this one, and does its own sweeping.
        return Ok(());
    }
    remove_side_files(folder, seen.side.iter())?;
    folder.remove_all(seen.ours.into_iter().filter(|file| !pending.contains(&file.id())))?;
    reclaim_dead(folder, &listing).map(drop)
}

/// Runs `write`, which is one process's part in the save whose marker is `marker`. If that fails, or
/// the save was aborted meanwhile, removes what it wrote: the primary may have finished cleaning up.
pub fn take_part<T>(
    folder: &Folder,
    (id, marker): (SaveId, &str),
    process: u32,
    write: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let still_pending = |share| folder.modified(marker).map(|_| share);
    write().and_then(still_pending).inspect_err(|_| {
        let ours = |file: FileName| file.id() == id && file.process() == Some(process);
        let remove = || folder.remove_all(SaveFiles::of(folder)?.names(ours, |_| false));
        best_effort(Stop::briefly(remove));
    })
}

/// Removes the debris of dead saves from a folder, and the folder if it held nothing else. Returns
/// whether it had a checkpoint and no marker of any kind.
pub fn reclaim(folder: &Folder) -> Result<bool> {
    let Some(listing) = SaveFiles::list(folder)? else {
        // In Azure Data Lake an emptied directory has no listing, but is still in its parent's.
        let _ = folder.remove_empty();
        return Ok(false);
    };
    if reclaim_dead(folder, &listing)?
        && let Some(file) = listing.ours.first()
    {
        remove_folder(folder, file.id());
    }
    Ok(listing.has_root && listing.ours.iter().all(|file| file.process().is_some()))
}

/// Removes the folder that held save `id`, if nothing else is in it. NFS keeps a deleted file under
/// a hidden name while it is open. Then a tombstone tells the next clean-up to try again.
pub(super) fn remove_folder(folder: &Folder, id: SaveId) {
    let is_held = |names: Vec<String>| names.iter().all(|name| name.starts_with(".nfs"));
    if folder.remove_empty().is_err_and(|error| error.kind() == ErrorKind::DirectoryNotEmpty)
        && folder.list().is_ok_and(is_held)
    {
        let _ = folder.put(&FileName::Discarded { id }.to_string(), &[]);
    }
}
