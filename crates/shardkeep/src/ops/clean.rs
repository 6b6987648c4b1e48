//! Lists all that is provably garbage in a folder, and removes it on request.

use std::collections::{HashMap, HashSet};

use shardkeep_format::native::{FileName, Owner, ROOT, SideFile, SideKind};
use shardkeep_store::is_partial;

use super::steps::finish_deletions;
use crate::Result;
use crate::commit::claim::remove_leftovers;
use crate::commit::{SaveFiles, debris, hold, owner, read_summary};
use crate::folder::Folder;
use crate::formats::leftovers;
use crate::formats::orbax::write::{
    abandoned_files, backup_debris, clean_orbax_run, undo_replacement,
};

#[derive(Debug, Default)]
pub struct Cleaning {
    /// Files, with their sizes.
    pub debris: Vec<(String, u64)>,
    /// Whether a save or a conversion may still be running here. Its files stay.
    pub is_busy: bool,
}

/// Removes what killed saves, deletions and conversions left in a folder, and the folder if it held
/// nothing else. A `dry_run` only lists it.
pub fn clean(store: &Folder, dry_run: bool) -> Result<Cleaning> {
    let mut cleaning = clean_files(store, dry_run)?;
    cleaning.debris.extend(finish_deletions(store, dry_run)?);
    // On a file system, a save in Orbax's format leaves a folder beside its checkpoint's.
    if store.can_rename() {
        let mut files = abandoned_files(store)?;
        if !dry_run {
            clean_orbax_run(store)?;
            files.retain(|(name, _)| store.modified(name).is_err());
        }
        cleaning.debris.extend(files);
    }
    Ok(cleaning)
}

fn clean_files(store: &Folder, dry_run: bool) -> Result<Cleaning> {
    let Some(folder) = SaveFiles::list(store)? else { return Ok(Cleaning::default()) };
    let (mut doomed, is_busy) = of_saves(store, &folder)?;
    let stale = stale_side_files(store, &folder)?;
    doomed.extend(stale.iter().map(|file| file.name.clone()));
    let all = store.names()?;
    let converted = if is_busy { Vec::new() } else { leftovers(store, &all)? };
    let backup = if is_busy { Vec::new() } else { backup_debris(store, &all)? };
    let has_ended = |name: &String| !converted.is_empty() || owner::is_silent(store, name);
    let partial: Vec<_> = all.iter().filter(|name| is_partial(name) && has_ended(name)).collect();
    let is_unfinished = !doomed.is_empty() || !converted.is_empty();
    doomed.extend(converted.iter().chain(&backup).chain(partial.iter().copied()).cloned());
    doomed.retain(|name| !name.ends_with('/'));
    doomed.sort();
    doomed.dedup();
    let size = |name: &String| store.open(name).map_or(0, |file| file.size());
    let mut debris: Vec<_> = doomed.iter().map(|name| (name.clone(), size(name))).collect();
    if dry_run || debris.is_empty() {
        return Ok(Cleaning { debris, is_busy });
    }

    // The list may be out of date by now. Each of these calls proves its case again.
    debris::remove_side_files(store, stale.into_iter())?;
    debris::reclaim_dead(store, &folder)?;
    if let Ok(summary) = read_summary(store) {
        store.sync()?;
        debris::sweep(store, summary.id)?;
    }
    if converted.is_empty() {
        partial.iter().try_for_each(|name| store.remove(name))?;
    } else {
        remove_leftovers(store.clone(), leftovers)?;
    }
    if !backup.is_empty() {
        undo_replacement(store)?;
    }
    debris.retain(|(name, _)| store.modified(name).is_err());
    if is_unfinished {
        let _ = store.remove_empty();
    }
    Ok(Cleaning { debris, is_busy })
}

/// The side files of checkpoints that are gone, and those of readers and writers that have died.
fn stale_side_files<'a>(store: &Folder, folder: &'a SaveFiles) -> Result<Vec<&'a SideFile>> {
    let mut stale = Vec::new();
    for file in &folder.side {
        let has = |wanted: FileName| folder.ours.contains(&wanted);
        // Data without a root may be a copy in progress, whose metrics come before its root.
        let may_arrive = !folder.has_root
            && folder.ours.iter().any(|other| other.id() == file.id)
            && !has(FileName::Discarded { id: file.id });
        if hold::is_expired(store, file)
            || (file.kind == SideKind::Draft && owner::is_silent(store, &file.name))
            || !(may_arrive
                || file.id == hold::NO_SAVE
                || debris::may_be_committed(store, file.id)?)
        {
            stale.push(file);
        }
    }
    Ok(stale)
}

/// A dead save's commit may still be on its way to an object store.
fn may_commit(store: &Folder, owner: Owner, marker: &str) -> Result<bool> {
    if !owner::is_dead(owner, store, marker) {
        return Ok(true);
    }
    store.is_sealed(marker, ROOT)
}

/// The files of saves that have ended without being the checkpoint, and whether any has not ended.
fn of_saves(store: &Folder, folder: &SaveFiles) -> Result<(Vec<String>, bool)> {
    let (mut alive, mut marked) = (HashSet::new(), HashSet::new());
    for &file in &folder.ours {
        match file {
            FileName::Pending { id, owner } if may_commit(store, owner, &file.to_string())? => {
                alive.insert(id);
            }
            _ => marked.extend(file.process().is_none().then_some(file.id())),
        }
    }
    let has_checkpoint = folder.has_root && read_summary(store).is_ok();
    let mut is_garbage = HashMap::new();
    for id in folder.ours.iter().map(|file| file.id()).collect::<HashSet<_>>() {
        let has_ended = has_checkpoint || marked.contains(&id);
        is_garbage.insert(id, has_ended && !debris::may_be_committed(store, id)?);
    }
    let doomed = folder.ours.iter().filter(|file| {
        !alive.contains(&file.id()) && (file.process().is_none() || is_garbage[&file.id()])
    });
    let doomed = doomed.filter(|&&file| !debris::awaits_late_files(store, folder, file));
    Ok((doomed.map(ToString::to_string).collect(), !alive.is_empty()))
}
