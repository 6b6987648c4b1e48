//! Clears a run of debris, and moves steps out of the way.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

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
        return Err(Error::Mismatch(format!("{step} is not in the folder of a run")));
    };
    let store = run.store()?;
    let is_taken = |target: &Location| match target.local() {
        Some(path) => Ok::<_, Error>(path.symlink_metadata().is_ok()),
        None => Ok(!names(&*target.store()?)?.is_empty()),
    };
    let mut target = run.join(&format!("{name}.{why}"));
    for count in 1_u64.. {
        if !is_taken(&target)? {
            break;
        }
        target = run.join(&format!("{name}.{why}{count}"));
    }
    let Some((from, to)) = step.local().zip(target.local()) else {
        return relocate(&*step.store()?, &*target.store()?).map(|()| target);
    };
    match move_path(from, to, &|from, to| fs::rename(from, to)) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        result => result.and_then(|()| store.sync_folder()).during("move", &*store, &name)?,
    }
    Ok(target)
}

/// Renames a file or a folder. Where folders cannot be renamed, as on gcsfuse, it moves their files
/// one by one. A step that a kill leaves half moved is damaged, and is set aside again.
fn move_path(
    from: &Path,
    to: &Path,
    rename: &dyn Fn(&Path, &Path) -> io::Result<()>,
) -> io::Result<()> {
    let renamed = rename(from, to);
    if renamed.is_ok() || !from.symlink_metadata()?.is_dir() {
        return renamed;
    }
    let entries = fs::read_dir(from)?.collect::<io::Result<Vec<_>>>()?;
    fs::create_dir(to)?;
    for entry in entries {
        // The new folder goes again if nothing could be moved into it.
        move_path(&entry.path(), &to.join(entry.file_name()), rename)
            .inspect_err(|_| drop(fs::remove_dir(to)))?;
    }
    // An empty folder that stays does not keep the step from being saved again.
    let _ = fs::remove_dir(from);
    Ok(())
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;

    #[test]
    fn a_step_moves_where_only_files_can_be_renamed() {
        let run = tempfile::tempdir().unwrap();
        let (step, aside) = (run.path().join("2"), run.path().join("2.damaged"));
        let files = ["root.shardkeep", "a.pack", "notes/mine.txt"];
        fs::create_dir_all(step.join("notes")).unwrap();
        files.iter().for_each(|name| fs::write(step.join(name), name).unwrap());

        assert!(move_path(&step, &aside, &|_, _| Err(Errno::ROFS.into())).is_err());
        assert!(!aside.exists());
        let as_gcsfuse = |from: &Path, to: &Path| match from.is_dir() {
            true => Err(Errno::MFILE.into()),
            false => fs::rename(from, to),
        };
        move_path(&step, &aside, &as_gcsfuse).unwrap();
        assert!(!step.exists());
        assert_eq!(files.map(|name| fs::read_to_string(aside.join(name)).unwrap()), files);
    }
}
