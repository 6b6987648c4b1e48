//! Moves steps out of the way.

use crate::folder::Folder;
use crate::runtime::Location;
use crate::{Error, Result};

/// Moves a step to the first free name of `<step>.<why>`, `<step>.<why>1` and so on, and returns
/// that place. A step that is not there is no error.
pub fn set_aside(step: &Location, why: &str) -> Result<Location> {
    let (run, name) = step.split_step()?;
    Ok(run.join(&set_aside_in(&run.folder()?, &name, why)?))
}

/// As [`set_aside`], for the entry `name` of `run`. Returns its new name.
pub fn set_aside_in(run: &Folder, name: &str, why: &str) -> Result<String> {
    let is_taken = |target: &str| match run.local_path(target) {
        Some(path) => Ok::<_, Error>(path.symlink_metadata().is_ok()),
        None => Ok(!run.child(target).names()?.is_empty()),
    };
    let mut target = format!("{name}.{why}");
    for count in 1_u64.. {
        if !is_taken(&target)? {
            break;
        }
        target = format!("{name}.{why}{count}");
    }
    run.move_entry(name, &target)?;
    Ok(target)
}
