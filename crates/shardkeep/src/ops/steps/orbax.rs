//! The steps of a run that is managed in Orbax's way.

use shardkeep_format::native::ROOT;
use shardkeep_format::orbax::{
    COMMIT_MARKER, Handler, METRICS, STEP_METADATA, StepMetadata, TOMBSTONE, V1_MARKER,
};

use super::listing::{StepState, classify, is_in_other_format};
use crate::commit::hold::{Hold, NO_SAVE};
use crate::folder::{ReadFolder, TemporaryName};
use crate::formats::orbax::committed::OldFolder;
use crate::formats::orbax::step::is_finished_step;
use crate::formats::orbax::whole::check_files;
use crate::runtime::{Location, map_in_parallel};
use crate::{Error, Result};

/// The folder of [`METRICS`].
const METRICS_ITEM: &str = "metrics";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FolderState {
    /// A step in Orbax's format, or in another library's that we read.
    Finished,
    /// A step in Shardkeep's format. It may be damaged.
    Native,
    /// A save in Orbax's format that is running, or was killed.
    Unfinished,
    /// What a killed deletion has left.
    HalfDeleted,
    /// Nothing, a file, a folder with no sign of a checkpoint, or an unfinished save in Shardkeep's format.
    NoStep,
}

/// The state of each of these entries of `run`.
pub fn folder_states(run: &Location, entries: &[String]) -> Result<Vec<FolderState>> {
    let store = run.folder()?;
    map_in_parallel(entries, store.threads(), |name| folder_state(run, &store, name))
}

fn folder_state(location: &Location, run: &ReadFolder, name: &str) -> Result<FolderState> {
    if name.ends_with(TOMBSTONE) {
        return Ok(FolderState::HalfDeleted);
    }
    if TemporaryName::is_unfinished(name) && run.local_path(name).is_none_or(|path| path.is_dir()) {
        return Ok(FolderState::Unfinished);
    }
    let inside = run.child(name).names()?;
    let has = |wanted: &str| inside.iter().any(|name| name == wanted);
    if has(COMMIT_MARKER) && !has(ROOT) {
        return Ok(FolderState::Finished);
    }
    if has(TOMBSTONE) && !has(ROOT) {
        return Ok(FolderState::HalfDeleted);
    }
    let is_begun = has(STEP_METADATA)
        || has(V1_MARKER)
        || inside.iter().any(|name| TemporaryName::is_unfinished(name));
    Ok(match classify(run, name)? {
        StepState::Committed | StepState::Damaged => FolderState::Native,
        StepState::Foreign => FolderState::Finished,
        StepState::Other if is_begun => FolderState::Unfinished,
        StepState::Other if is_in_other_format(&location.join(name))? => FolderState::Finished,
        _ => FolderState::NoStep,
    })
}

/// The files that say when a step was committed, and with what metrics, where it has them.
pub struct StepNotes {
    pub metadata: Option<Vec<u8>>,
    pub metrics: Option<Vec<u8>>,
    /// Whether the file of metrics fails its checksum.
    pub has_damaged_metrics: bool,
}

impl StepNotes {
    fn read(store: ReadFolder) -> Result<Self> {
        let metadata = store.read(STEP_METADATA)?;
        let metrics = store.read(METRICS)?;
        let checked = metrics.as_ref().map(|_| check_files(&store, METRICS_ITEM)).transpose();
        let has_damaged_metrics = match checked {
            Err(Error::Corrupt(_)) => true,
            checked => checked.map(|_| false)?,
        };
        Ok(Self { metadata, metrics, has_damaged_metrics })
    }
}

pub fn read_step_notes(steps: &[Location]) -> Result<Vec<StepNotes>> {
    let threads = steps.first().map(Location::folder).transpose()?.map_or(1, |it| it.threads());
    map_in_parallel(steps, threads, |step| {
        let store: ReadFolder = step.folder()?.read_only();
        let notes = StepNotes::read(store.clone())?;
        let metadata = notes.metadata.as_deref().and_then(|it| StepMetadata::decode(it).ok());
        if metadata.is_some_and(|metadata| !metadata.is_open) {
            return Ok(notes);
        }
        // A save may be replacing the step.
        OldFolder::of(store)?.map_or(Ok(notes), |old| StepNotes::read(ReadFolder::new(old)))
    })
}

/// Holds a step against retention, whether `Checkpointer`'s or that of Orbax's managers. `None` for
/// a step that neither would delete, or whose files cannot have a hold among them.
///
/// Fails with `NotFound` if the step is gone, or retention got to it first.
pub fn hold_step(step: &Location) -> Result<Option<Hold>> {
    let store = step.folder()?;
    let is_finished = || is_finished_step(store.read_only());
    match Hold::take(store.clone()) {
        Err(Error::NotFound(_)) if is_finished()? => {}
        Err(Error::NotFound(_)) if is_in_other_format(step)? => return Ok(None),
        Err(Error::Corrupt(_)) => return Ok(None),
        taken => return taken.map(Some),
    }
    let metadata = store.read(STEP_METADATA)?;
    let handler = metadata.and_then(|bytes| StepMetadata::decode(&bytes).ok()?.handler);
    // The folder is itself one item, whose reader would take the hold for a part of it.
    if handler.is_some_and(|handler| handler != Handler::Tree) {
        return Ok(None);
    }
    Hold::take_while(store.clone(), NO_SAVE, is_finished).map(Some)
}
