//! Plans the removal of all that is provably garbage in a folder.
//!
//! Whoever writes a kind of file says when it is garbage. This only gathers their findings.

use std::collections::BTreeMap;

use shardkeep_format::native::{FileName, SideKind};
use shardkeep_store::is_partial;

use super::Run;
use super::names::step_name;
use super::step_folders::{NamedFolder, delete_folder, finish_deletion, half_deleted_files};
use crate::Result;
use crate::commit::claim::remove_leftovers;
use crate::commit::debris::{self, Debris};
use crate::commit::{SaveFiles, hold, owner};
use crate::folder::{Folder, TemporaryName};
use crate::formats::leftovers;
use crate::formats::orbax::write::{
    abandoned_files, backup_debris, clean_orbax_run, undo_replacement,
};
use crate::formats::state::is_half_deleted;

/// One step of a clean-up. The plan may be out of date by the time that it runs, so a step that
/// could harm a checkpoint first proves its case again.
enum Action {
    /// Removes files that no one will want again.
    RemoveFiles(Vec<String>),
    RemoveDebris(Vec<Debris>),
    /// Removes the files of conversions that were killed.
    RemoveLeftovers,
    /// Puts back the checkpoint that a killed save in a bucket was replacing.
    UndoReplacement,
    /// Removes the folder itself, if it is empty.
    RemoveFolder,
    /// Removes a step in the folder that a killed deletion had given this temporary name.
    RemoveDeletedStep(String),
    /// Ends the killed deletion of the folder itself.
    FinishDeletion,
    /// Clears up the folders that saves in Orbax's format leave beside their checkpoints.
    RemoveTemporaryFolders,
}

/// The plan to remove what killed saves, deletions and conversions have left in a folder.
pub struct Cleanup {
    /// The files that go, with their sizes.
    pub files: BTreeMap<String, u64>,
    /// Whether a save or a conversion may still be running here. Its files stay.
    pub is_busy: bool,
    folder: Folder,
    actions: Vec<Action>,
}

impl Cleanup {
    /// It changes nothing.
    pub fn plan(folder: &Folder) -> Result<Self> {
        let mut plan = Self::empty(folder);
        if let Some(listing) = SaveFiles::list(folder)? {
            plan.add_files_in(&listing)?;
        }
        plan.add_killed_deletions()?;
        if folder.can_rename() {
            plan.files.extend(abandoned_files(folder)?);
            plan.actions.push(Action::RemoveTemporaryFolders);
        }
        Ok(plan)
    }

    /// The plan to remove just these files, and then their folder if it has no others.
    pub(super) fn of_files(folder: &Folder, files: Vec<String>) -> Self {
        let mut plan = Self::empty(folder);
        plan.add_plain(files);
        plan.actions.push(Action::RemoveFolder);
        plan
    }

    /// The plan for a folder in which a running save may need every file.
    pub(super) fn busy(folder: &Folder) -> Self {
        Self { is_busy: true, ..Self::empty(folder) }
    }

    fn empty(folder: &Folder) -> Self {
        Self { files: BTreeMap::new(), is_busy: false, folder: folder.clone(), actions: Vec::new() }
    }

    pub fn run(&self) -> Result<()> {
        let folder = &self.folder;
        for action in &self.actions {
            match action {
                Action::RemoveFiles(files) => folder.remove_all(files)?,
                Action::RemoveDebris(planned) => debris::remove_planned(folder, planned)?,
                Action::RemoveLeftovers => remove_leftovers(folder.clone(), leftovers)?,
                Action::UndoReplacement => undo_replacement(folder)?,
                Action::RemoveFolder => drop(folder.remove_empty()),
                Action::RemoveDeletedStep(name) => {
                    delete_folder(NamedFolder { parent: folder.clone(), name: name.clone() })?;
                }
                Action::FinishDeletion => finish_deletion(folder)?,
                Action::RemoveTemporaryFolders => drop(clean_orbax_run(folder)?),
            }
        }
        Ok(())
    }

    /// After a run: leaves only those in [`files`](Self::files) that are really gone.
    pub fn forget_files_that_stay(&mut self) {
        self.files.retain(|name, _| self.folder.modified(name).is_err());
    }

    fn add_files_in(&mut self, listing: &SaveFiles) -> Result<()> {
        let folder = &self.folder.clone();
        self.add_plain(stale_side_files(folder, listing)?);
        let survey = debris::survey(folder, listing)?;
        self.is_busy = survey.is_busy;
        let (debris, files): (Vec<_>, Vec<_>) = survey.debris.into_iter().unzip();
        self.add(Action::RemoveDebris(debris), files.concat());
        let all = folder.names()?;
        let converted = if self.is_busy { Vec::new() } else { leftovers(folder, &all)? };
        let backup = if self.is_busy { Vec::new() } else { backup_debris(folder, &all)? };
        let is_unfinished = !self.actions.is_empty() || !converted.is_empty();
        let partial = all.into_iter().filter(|name| is_partial(name));
        if converted.is_empty() {
            self.add_plain(partial.filter(|name| owner::is_silent(folder, name)).collect());
        } else {
            self.add(Action::RemoveLeftovers, converted.into_iter().chain(partial).collect());
        }
        self.add(Action::UndoReplacement, backup);
        if is_unfinished {
            self.actions.push(Action::RemoveFolder);
        }
        Ok(())
    }

    fn add_killed_deletions(&mut self) -> Result<()> {
        let inside = self.folder.listing("")?.unwrap_or_default();
        let mut files = Vec::new();
        for name in inside.0.iter().filter(|name| TemporaryName::Deleted.strip(name).is_some()) {
            files.extend(self.folder.walk_only(vec![name.clone()]).unwrap_or_default().files);
            self.actions.push(Action::RemoveDeletedStep(name.clone()));
        }
        if is_half_deleted(&inside) {
            files.extend(half_deleted_files(&self.folder, &inside)?);
            self.actions.push(Action::FinishDeletion);
        }
        self.files.extend(files.into_iter().map(|file| (file.name, file.size)));
        Ok(())
    }

    fn add_plain(&mut self, files: Vec<String>) {
        self.add(Action::RemoveFiles(files.clone()), files);
    }

    /// Adds an action, unless it has no files to remove. A name that ends in `/` is a folder.
    fn add(&mut self, action: Action, files: Vec<String>) {
        if !files.is_empty() {
            self.actions.push(action);
        }
        for name in files.into_iter().filter(|name| !name.ends_with('/')) {
            let size = self.folder.open(&name).map_or(0, |file| file.size());
            self.files.insert(name, size);
        }
    }
}

/// The side files of checkpoints that are gone, and those of readers and writers that have died.
fn stale_side_files(folder: &Folder, listing: &SaveFiles) -> Result<Vec<String>> {
    let mut stale = Vec::new();
    for file in &listing.side {
        // Data without a root may be a copy in progress, whose metrics come before its root.
        let may_arrive = !listing.has_root
            && listing.ours.iter().any(|other| other.id() == file.id)
            && !listing.ours.contains(&FileName::Discarded { id: file.id });
        if hold::is_expired(folder, file)
            || (file.kind == SideKind::Draft && owner::is_silent(folder, &file.name))
            || !(may_arrive
                || file.id == hold::NO_SAVE
                || debris::may_be_committed(folder, file.id)?)
        {
            stale.push(file.name.clone());
        }
    }
    Ok(stale)
}

impl Run {
    /// Removes the debris of dead saves from these steps. Says of each whether it now needs no
    /// second look. One step that fails does not hold up the others.
    pub fn reclaim(&self, numbers: &[u64]) -> Result<Vec<Result<bool>>> {
        self.for_each(numbers, |&n| Ok(debris::reclaim(&self.folder.child(&step_name(n)))))
    }
}
