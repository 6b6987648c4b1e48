//! Clears a run of debris, and moves steps out of the way.

use std::io::{self, ErrorKind};
use std::path::PathBuf;

use shardkeep_store::Store;

use super::listing::at_once;
use super::names::step_name;
use crate::commit::reclaim;
use crate::error::During;
use crate::ops::copy::relocate;
use crate::runtime::{Location, map_in_parallel, names};
use crate::{Error, Result};

/// Removes the debris of dead saves from these steps. Says of each whether it now needs no second
/// look. One step that fails does not hold up the others.
pub fn reclaim_steps(run: &Location, numbers: &[u64]) -> Result<Vec<Result<bool>>> {
    let store = run.store()?;
    map_in_parallel(numbers, at_once(&*store), |&number| {
        Ok(reclaim(&*store.child(&step_name(number))))
    })
}

/// Moves a step to the first free name of `<step>.<why>`, `<step>.<why>1` and so on, and returns
/// that place. A step that is not there is no error.
pub fn set_aside(step: &Location, why: &str) -> Result<Location> {
    let Some((run, name)) = step.split() else {
        return Err(Error::mismatch(format!("{step} is not in the folder of a run")));
    };
    Ok(run.join(&set_aside_in(&*run.store()?, &name, why)?))
}

/// As [`set_aside`], for the entry `name` of `run`. Returns its new name.
pub fn set_aside_in(run: &dyn Store, name: &str, why: &str) -> Result<String> {
    let is_taken = |target: &str| match run.local_path(target) {
        Some(path) => Ok::<_, Error>(path.symlink_metadata().is_ok()),
        None => Ok(!names(&*run.child(target))?.is_empty()),
    };
    let mut target = format!("{name}.{why}");
    for count in 1_u64.. {
        if !is_taken(&target)? {
            break;
        }
        target = format!("{name}.{why}{count}");
    }
    if run.capabilities().has_high_latency {
        relocate(&*run.child(name), &*run.child(&target))?;
        return Ok(target);
    }
    match move_entry(run, name, run, &target) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        result => result.and_then(|()| run.sync_folder()).during("move", run, name)?,
    }
    Ok(target)
}

/// Renames a file or a folder. Where folders cannot be renamed, as on gcsfuse, it moves their files
/// one by one. A step that a kill leaves half moved is damaged, and is set aside again.
fn move_entry(from: &dyn Store, name: &str, to: &dyn Store, new_name: &str) -> io::Result<()> {
    let renamed = to.move_here(new_name, from, name);
    let is_folder = |path: PathBuf| path.symlink_metadata().is_ok_and(|found| found.is_dir());
    if renamed.is_ok() || !from.local_path(name).is_some_and(is_folder) {
        return renamed;
    }
    let (old, new) = (from.child(name), to.child(new_name));
    let entries = old.list()?;
    new.restrict_like(&*old, "")?;
    new.create_folder()?;
    for entry in entries {
        // The new folder goes again if nothing could be moved into it.
        move_entry(&*old, &entry, &*new, &entry).inspect_err(|_| drop(new.remove_folder()))?;
    }
    // An empty folder that stays does not keep the step from being saved again.
    let _ = old.remove_folder();
    Ok(())
}
