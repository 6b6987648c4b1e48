//! The steps of a run that is managed in Orbax's way. Each is a whole folder, whoever saved it.

use std::fs;
use std::io::ErrorKind;

use shardkeep_format::native::{FileName, ROOT};
use shardkeep_format::orbax::{COMMIT_MARKER, METRICS, STEP_METADATA, TEMPORARY, V1_MARKER};
use shardkeep_store::{ReadStore, Store};

use super::deletion::delete_any;
use super::listing::{StepState, at_once, classify};
use crate::error::{During, if_there};
use crate::ops::copy::{Inventory, duplicate};
use crate::runtime::{Files, Location, map_in_parallel, names};
use crate::{Error, Result};

/// Marks a step whose deletion has begun: as the end of its folder's name, or where folders cannot
/// be renamed, as a file in it. Orbax, and our own readers, take either for an unfinished save.
const TOMBSTONE: &str = "deleted.orbax-checkpoint-tmp";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FolderState {
    /// A step in Orbax's format, or in one that we know nothing of.
    Finished,
    /// A step in Shardkeep's format. It may be damaged.
    Native,
    /// A save in Orbax's format that is running, or was killed.
    Unfinished,
    /// What a killed deletion has left.
    HalfDeleted,
    /// Nothing, a file, an empty folder, or an unfinished save in Shardkeep's format.
    NoStep,
}

/// The state of each of these entries of `run`.
pub fn folder_states(run: &Location, entries: &[String]) -> Result<Vec<FolderState>> {
    let store = run.store()?;
    map_in_parallel(entries, at_once(&*store), |name| folder_state(&*store, name))
}

fn folder_state(run: &dyn ReadStore, name: &str) -> Result<FolderState> {
    if name.ends_with(TOMBSTONE) {
        return Ok(FolderState::HalfDeleted);
    }
    if name.contains(TEMPORARY) && run.local_path(name).is_none_or(|path| path.is_dir()) {
        return Ok(FolderState::Unfinished);
    }
    let inside = names(&*run.read_child(name))?;
    let has = |wanted: &str| inside.iter().any(|name| name == wanted);
    if has(COMMIT_MARKER) && !has(ROOT) {
        return Ok(FolderState::Finished);
    }
    if has(TOMBSTONE) && !has(ROOT) {
        return Ok(FolderState::HalfDeleted);
    }
    let is_begun =
        has(STEP_METADATA) || has(V1_MARKER) || inside.iter().any(|name| name.contains(TEMPORARY));
    Ok(match classify(run, name)? {
        StepState::Committed | StepState::Damaged => FolderState::Native,
        StepState::Foreign => FolderState::Finished,
        StepState::Other if is_begun => FolderState::Unfinished,
        // On a file system Orbax commits by a rename, and old versions left no other sign.
        StepState::Other if run.local_path(name).is_some() => FolderState::Finished,
        _ => FolderState::NoStep,
    })
}

/// The files that say when a step was committed, and with what metrics, where it has them.
pub struct StepNotes {
    pub metadata: Option<Vec<u8>>,
    pub metrics: Option<Vec<u8>>,
}

pub fn read_step_notes(steps: &[Location]) -> Result<Vec<StepNotes>> {
    let threads = steps.first().map(Location::store).transpose()?.map_or(1, |it| at_once(&*it));
    map_in_parallel(steps, threads, |step| {
        let files = Files { store: step.store()? };
        Ok(StepNotes { metadata: files.read(STEP_METADATA)?, metrics: files.read(METRICS)? })
    })
}

/// Deletes a step's folder with all that is in it, or of a link to a step only the link. After a
/// kill the step is either whole, or no longer listed. One that is not there is no error.
///
/// Returns the bytes in its files, or zero if links among them leave that open.
pub fn delete_folder(step: &Location) -> Result<u64> {
    let (run, name) = split(step)?;
    let is_hidden = name.ends_with(TOMBSTONE);
    let hidden = if is_hidden { step.clone() } else { run.join(&format!("{name}.{TOMBSTONE}")) };
    let Some((from, to)) = step.local().zip(hidden.local()) else {
        return delete_in_place(&*step.store()?);
    };
    let remove = || {
        let bytes = Inventory::list(&*hidden.store()?).map_or(0, |files| files.bytes() as u64);
        if_there(fs::remove_dir_all(to)).during_at("remove", to.display()).map(|_| bytes)
    };
    let left_before = remove()?;
    match fs::rename(from, to) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(left_before),
        // Mounts of buckets, such as gcsfuse, may not rename folders.
        Err(_) if !from.is_symlink() => delete_in_place(&*step.store()?),
        renamed => {
            let store = run.store()?;
            renamed.and_then(|()| store.sync_folder()).during("remove", &*store, &name)?;
            remove()
        }
    }
}

fn delete_in_place(step: &dyn Store) -> Result<u64> {
    let inside = names(step)?;
    if inside.is_empty() {
        return Ok(0);
    }
    if !inside.iter().any(|name| name == TOMBSTONE) {
        let marked = step.put(TOMBSTONE, &[]).and_then(|()| step.sync_folder());
        marked.during("create", step, TOMBSTONE)?;
    }
    let mut inventory = Inventory::list(step)?;
    if inside.iter().any(|name| name == ROOT || FileName::parse(name).is_some()) {
        delete_any(step)?;
    }
    inventory.files.retain(|file| file.name != TOMBSTONE);
    inventory.remove_contents(step)?;
    step.remove(TOMBSTONE).during("remove", step, TOMBSTONE)?;
    let _ = step.remove_folder();
    Ok(inventory.bytes() as u64)
}

/// Moves a step to `target`, in place of what is there.
pub fn move_folder(step: &Location, target: &Location) -> Result<()> {
    if let Some((from, to)) = step.local().zip(target.local()) {
        let (run, parent) = (split(step)?.0.store()?, split(target)?.0.store()?);
        delete_folder(target)?;
        parent.create_folder().during("create", &*parent, "")?;
        if fs::rename(from, to).is_ok() {
            let synced = parent.sync_folder().and_then(|()| run.sync_folder());
            return synced.during_at("move", step);
        }
    }
    copy_folder(step, target)?;
    delete_folder(step).map(drop)
}

/// Copies a step to `target`, in place of what is there. The bytes are shared if storage can do so.
pub fn copy_folder(step: &Location, target: &Location) -> Result<()> {
    delete_folder(target)?;
    duplicate(&*step.store()?, &*target.store()?)
}

fn split(step: &Location) -> Result<(Location, String)> {
    step.split().ok_or_else(|| Error::Mismatch(format!("{step} is not in the folder of a run")))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use shardkeep_store::faulty::{FaultyStore, Outcome};
    use shardkeep_store::{Features, LocalStore};

    use super::*;

    #[test]
    fn a_step_whose_deletion_stops_at_any_call_is_whole_or_not_listed() {
        let files = [COMMIT_MARKER, STEP_METADATA, METRICS, "item/_METADATA", "item/d/data"];
        let store = |path: &Path| LocalStore::new(path.to_owned(), Features::default());
        for last_call in 0.. {
            let run = tempfile::tempdir().unwrap();
            let step = run.path().join("1");
            for file in files.map(|name| step.join(name)) {
                fs::create_dir_all(file.parent().unwrap()).unwrap();
                fs::write(file, "{}").unwrap();
            }
            let dying = FaultyStore::new(store(&step), move |call, _| {
                if call >= last_call { Outcome::Fail } else { Outcome::Succeed }
            });
            let has_ended = delete_in_place(&dying).is_ok();
            let is_whole = files.iter().all(|name| step.join(name).exists());
            let state = folder_state(&store(run.path()), "1").unwrap();
            assert_eq!(state == FolderState::Finished, is_whole, "{last_call}");
            assert_eq!(classify(&store(run.path()), "1").unwrap().was_saved(), is_whole);
            if has_ended {
                assert!(state == FolderState::NoStep && last_call > files.len());
                return;
            }
            delete_in_place(&store(&step)).unwrap();
            assert!(names(&store(&step)).unwrap().is_empty());
        }
    }
}
