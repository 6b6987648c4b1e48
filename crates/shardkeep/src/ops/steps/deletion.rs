//! Deletes steps on request: first a plan that touches nothing, and then the deletion.

use std::collections::HashSet;

use shardkeep_format::native::{FileName, ROOT};

use super::listing::{StepState, list_steps_except, step_state};
use crate::commit::{SaveFiles, debris, owner, read_summary};
use crate::folder::Folder;
use crate::ops::clean::clean;
use crate::read::Source;
use crate::runtime::{Location, map_in_parallel};
use crate::{Error, Result};

/// The deletion of one checkpoint, whole or not. Files that are not ours stay.
pub struct Deletion {
    pub location: Location,
    /// Of a link to a checkpoint, only the link goes.
    pub is_link: bool,
    /// The files that go, with their sizes.
    pub files: Vec<(String, u64)>,
    store: Folder,
}

impl Deletion {
    /// Fails unless something of Shardkeep's is at `location`.
    pub fn plan(location: &Location) -> Result<Self> {
        let state = step_state(location)?;
        let is_link = location.local().is_some_and(|path| path.is_symlink());
        let (location, store) = (location.clone(), location.folder()?);
        let files = match state {
            StepState::Committed | StepState::Damaged if is_link => Vec::new(),
            StepState::Committed | StepState::Damaged => our_files(&store)?,
            StepState::Unfinished if !is_link => clean(&store, true)?.debris,
            StepState::Foreign => {
                return Err(Error::unsupported(format!(
                    "{location} was written by another library, and Shardkeep deletes only its own \
                     checkpoints. Remove it yourself."
                )));
            }
            // Opening it says best what is there instead.
            _ => return Err(Source::open(&location).err().unwrap_or_else(|| in_use(&store))),
        };
        Ok(Self { location, is_link, files, store })
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|(_, size)| size).sum()
    }

    /// A kill leaves the checkpoint as it was, or debris that this or any clean-up removes.
    pub fn run(&self) -> Result<()> {
        let Some((parent, name)) = self.location.split().filter(|_| self.is_link) else {
            return delete_any(&self.store);
        };
        let parent = parent.folder()?;
        parent.remove(&name).and_then(|()| parent.sync())
    }
}

/// Deletes the checkpoint in `store` even if it is damaged, or else the debris that is there.
pub fn delete_any(store: &Folder) -> Result<()> {
    let folder = SaveFiles::list(store)?.unwrap_or_default();
    if debris::reclaim_dead(store, &folder)? {
        let _ = store.remove_empty();
    }
    let folder = SaveFiles::list(store)?.unwrap_or_default();
    match read_summary(store) {
        Ok(summary) => {
            // What replaced saves have left would pass for a damaged step once the root is gone.
            if folder.ours.iter().any(|file| file.id() != summary.id) {
                store.sync()?;
                debris::sweep(store, summary.id)?;
            }
            debris::delete_save(store, summary.id)?.then_some(()).ok_or_else(|| in_use(store))
        }
        Err(Error::Corrupt(_)) if folder.has_pending() => Err(in_use(store)),
        Err(Error::Corrupt(_)) => debris::delete_damaged(store, &folder),
        Err(Error::NotFound(_)) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Plans the deletion of every step above `target`, but for the entries in `ignored`.
///
/// The highest comes last. So after a kill, a restart resumes where it would have before, and never
/// from a step in between.
pub fn plan_rollback(
    run: &Location,
    target: u64,
    ignored: &HashSet<String>,
) -> Result<Vec<Deletion>> {
    let steps = list_steps_except(run, ignored)?;
    let Some(kept) = steps.iter().find(|step| step.number == target && step.state.was_saved())
    else {
        return Err(Error::not_found(format!("{run} has no step {target} to roll back to")));
    };
    // The later steps may be the only good ones.
    Source::open(&run.join(&kept.name))?;
    let later = steps.iter().filter(|step| {
        let is_debris = step.state == StepState::Unfinished && !step.is_link;
        step.number > target && (step.state.was_saved() || is_debris)
    });
    later.map(|step| Deletion::plan(&run.join(&step.name))).collect()
}

fn in_use(store: &Folder) -> Error {
    Error::already_exists(format!("{store} is not deleted, since a save is replacing it"))
}

fn our_files(store: &Folder) -> Result<Vec<(String, u64)>> {
    let id = match read_summary(store) {
        Err(Error::Corrupt(_)) => None,
        result => Some(result?.id),
    };
    let folder = SaveFiles::list(store)?.unwrap_or_default();
    let is_rival = |file: &FileName| {
        matches!(*file, FileName::Pending { id: other, owner }
            if Some(other) != id && !owner::is_dead(owner, store, &file.to_string()))
    };
    if folder.ours.iter().any(is_rival) {
        return Err(in_use(store));
    }
    let mut names: Vec<_> = folder.ours.iter().map(FileName::to_string).collect();
    names.extend(folder.side.into_iter().map(|file| file.name));
    names.extend(folder.has_root.then(|| ROOT.to_owned()));
    names.sort();
    let threads = store.threads();
    map_in_parallel(&names, threads, |name| {
        Ok((name.clone(), store.open(name).map_or(0, |file| file.size())))
    })
}
