//! Reads and changes the file in a run's `directory` that says which local steps count.

use std::ops::RangeInclusive;
use std::sync::Arc;

use shardkeep_format::native::{RUN_FILE, RunFile};
use shardkeep_store::Store;

use crate::commit::owner;
use crate::error::{During, place};
use crate::runtime::Files;
use crate::{Error, Result};

/// How often a change starts again, because another process changed the file first.
const ATTEMPTS: usize = 40;

/// `None` if the run has never had local steps.
pub fn read_run_file(directory: &Arc<dyn Store>) -> Result<Option<RunFile>> {
    directory.refresh();
    Files { store: directory.clone() }.decode(RUN_FILE, RunFile::decode)
}

/// The run's file. One that is missing or damaged is made anew, and then admits no earlier step.
pub fn ensure_run_file(directory: &Arc<dyn Store>) -> Result<RunFile> {
    let fresh = RunFile::new(owner::random()? as u64);
    directory.create_folder().during("create", &**directory, "")?;
    Ok(change(directory, |found| found.or(Some(fresh.clone())))?.unwrap_or(fresh))
}

/// Notes that the hosts have a step of `run`, unless that run has ended or deleted steps since.
pub fn note_local_steps(directory: &Arc<dyn Store>, run: &RunFile) -> Result<Option<RunFile>> {
    change(directory, |found| {
        let mut found = found.filter(|found| (found.id, found.epoch) == (run.id, run.epoch))?;
        found.has_local_steps = true;
        Some(found)
    })
}

/// Makes sure that no job resumes from these local steps. `leaves_none` says that the hosts may
/// have no others. It does nothing to a run that has never had local steps.
pub fn disown_local_steps(
    directory: &Arc<dyn Store>,
    steps: RangeInclusive<u64>,
    leaves_none: bool,
) -> Result<Option<RunFile>> {
    change(directory, |found| {
        let mut found = found?;
        found.remove(*steps.start(), *steps.end());
        found.has_local_steps &= !leaves_none;
        Some(found)
    })
}

/// Durably stores what `edit` makes of the file, unless that is `None`. A damaged file counts as none.
fn change(
    directory: &Arc<dyn Store>,
    edit: impl Fn(Option<RunFile>) -> Option<RunFile>,
) -> Result<Option<RunFile>> {
    let (files, store) = (Files { store: directory.clone() }, &**directory);
    for _ in 0..ATTEMPTS {
        store.refresh();
        let old = files.read(RUN_FILE)?;
        let decoded = old.as_deref().map(RunFile::decode).transpose();
        let found = match decoded.map_err(|error| Error::decoding(store, RUN_FILE, error)) {
            Err(Error::Corrupt(_)) => None,
            result => result?,
        };
        let Some(new) = edit(found.clone()) else { return Ok(None) };
        let bytes = new.encode().map_err(|error| Error::decoding(store, RUN_FILE, error))?;
        if found.as_ref() == Some(&new)
            || store.swap(RUN_FILE, old.as_deref(), &bytes).during("write", store, RUN_FILE)?
        {
            return store.sync_folder().during("sync", store, "").map(|()| Some(new));
        }
    }
    Err(Error::AlreadyExists(format!("other processes keep changing {}/{RUN_FILE}", place(store))))
}
