//! Deletes steps on request: first a plan that touches nothing, and then the deletion.

use std::collections::BTreeMap;

use shardkeep_format::native::ROOT;

use super::{Cleanup, Entry, Run};
use crate::commit::delete::{delete_any, in_use};
use crate::commit::{SaveFiles, debris, read_summary};
use crate::folder::Folder;
use crate::read::Source;
use crate::runtime::{Location, map_in_parallel};
use crate::{Error, Result};

/// The plan to delete one checkpoint, whole or not. Files that are not ours stay.
pub struct Deletion {
    pub location: Location,
    /// The files that go, with their sizes.
    pub files: BTreeMap<String, u64>,
    target: Target,
}

enum Target {
    /// Of a link to a checkpoint, only the link goes.
    Link {
        parent: Folder,
        name: String,
    },
    Checkpoint(Folder),
    Debris(Cleanup),
}

impl Deletion {
    /// Fails unless something of Shardkeep's is at `location`.
    pub fn plan(location: &Location) -> Result<Self> {
        let entry = Entry::at(location)?;
        let folder = location.folder()?;
        if entry.is_foreign() {
            return Err(Error::unsupported(format!(
                "{location} was written by another library, and Shardkeep deletes only its own \
                 checkpoints. Remove it yourself."
            )));
        }
        if !can_delete(&entry) {
            // Opening it says best what is there instead.
            return Err(Source::open(location).err().unwrap_or_else(|| in_use(&folder)));
        }
        let (files, target) = match location.split() {
            Some((parent, name)) if entry.is_link => {
                (BTreeMap::new(), Target::Link { parent: parent.folder()?, name })
            }
            _ if entry.was_saved() => (our_files(&folder)?, Target::Checkpoint(folder)),
            _ => {
                let cleanup = Cleanup::plan(&folder)?;
                (cleanup.files.clone(), Target::Debris(cleanup))
            }
        };
        Ok(Self { location: location.clone(), files, target })
    }

    pub fn is_link(&self) -> bool {
        matches!(self.target, Target::Link { .. })
    }

    pub fn bytes(&self) -> u64 {
        self.files.values().sum()
    }

    /// A kill leaves the checkpoint as it was, or debris that this or any clean-up removes.
    pub fn run(&self) -> Result<()> {
        match &self.target {
            Target::Link { parent, name } => parent.remove(name).and_then(|()| parent.sync()),
            Target::Checkpoint(folder) => delete_any(folder),
            Target::Debris(cleanup) => cleanup.run(),
        }
    }
}

/// Debris that a link leads to is someone else's to clear up.
fn can_delete(entry: &Entry) -> bool {
    entry.was_saved() || (entry.is_native() && !entry.is_link)
}

impl Run {
    /// Plans the deletion of every step above `target`.
    ///
    /// The highest comes last. So after a kill, a restart resumes where it would have before, and
    /// never from a step in between.
    pub fn plan_rollback(&self, target: u64) -> Result<Vec<Deletion>> {
        let run = &self.location;
        let steps = self.steps()?;
        let Some(kept) = steps.get(&target).filter(|entry| entry.was_saved()) else {
            return Err(Error::not_found(format!("{run} has no step {target} to roll back to")));
        };
        // The later steps may be the only good ones.
        Source::open(&run.join(&kept.name))?;
        let later = steps.iter().filter(|&(&number, entry)| number > target && can_delete(entry));
        later.map(|(_, entry)| Deletion::plan(&run.join(&entry.name))).collect()
    }
}

fn our_files(folder: &Folder) -> Result<BTreeMap<String, u64>> {
    let id = match read_summary(folder) {
        Err(Error::Corrupt(_)) => None,
        result => Some(result?.id),
    };
    let listing = SaveFiles::of(folder)?;
    if debris::has_live_rival(folder, &listing, id) {
        return Err(in_use(folder));
    }
    let mut names = listing.names(|_| true, |_| true);
    names.extend(listing.has_root.then(|| ROOT.to_owned()));
    let size = |name: &String| Ok(folder.open(name).map_or(0, |file| file.size()));
    let sizes = map_in_parallel(&names, folder.threads(), size)?;
    Ok(names.into_iter().zip(sizes).collect())
}
