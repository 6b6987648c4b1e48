//! The holds and the added metrics of a step, and the deletion that heeds them.

use shardkeep_format::Hash;
use shardkeep_format::native::{Metrics, SaveId};
use shardkeep_format::orbax::{Handler, STEP_METADATA, StepMetadata};

use super::notes::{if_readable, readers};
use crate::commit::SaveFiles;
use crate::commit::delete::delete_unless;
use crate::commit::hold::{Hold, NO_SAVE, is_held};
use crate::commit::metrics::{files_of, list_checkpoint, read_added};
use crate::folder::{Folder, ReadFolder};
use crate::formats::orbax::step::is_finished_step;
use crate::formats::state;
use crate::runtime::{Location, map_in_parallel};
use crate::{Error, Result};

/// What a step's side files say.
pub struct SideFiles {
    pub added_metrics: Metrics,
    /// Changes whenever metrics are added.
    pub revision: String,
    pub is_held: bool,
}

impl SideFiles {
    fn read(step: &ReadFolder, id: SaveId) -> Result<Self> {
        let listing = list_checkpoint(step)?;
        Ok(Self {
            added_metrics: read_added(step, &listing, id)?,
            revision: revision(&listing, id),
            is_held: is_held(step, &listing, id),
        })
    }
}

fn revision(listing: &SaveFiles, id: SaveId) -> String {
    let names = files_of(listing, id).into_iter().map(|file| file.name.as_bytes());
    Hash::of_parts(names).to_string()
}

/// For each step and its save's id. `None` for one that is gone, or has damaged metrics.
pub fn read_side_files(steps: &[(Location, SaveId)]) -> Result<Vec<Option<SideFiles>>> {
    let threads = readers(steps.iter().map(|(step, _)| step))?;
    map_in_parallel(steps, threads, |(step, id)| {
        if_readable(SideFiles::read(&*step.folder()?, *id))
    })
}

/// Deletes a step that retention has let go, and returns whether it did. The step stays if it is
/// another save by now, if a reader holds it, or if it has gained metrics since it was judged.
pub fn retire_step(folder: &Folder, id: SaveId, judged_revision: Option<&str>) -> Result<bool> {
    delete_unless(folder, id, |listing| {
        is_held(folder, listing, id)
            || judged_revision.is_some_and(|it| it != revision(listing, id))
    })
}

/// Holds a step against retention, whether `Checkpointer`'s or that of Orbax's managers. `None` for
/// a step that neither would delete, or whose files cannot have a hold among them.
///
/// Fails with `NotFound` if the step is gone, or retention got to it first.
pub fn hold_step(step: &Location) -> Result<Option<Hold>> {
    let folder = step.folder()?;
    let is_finished = || is_finished_step(folder.read_only());
    match Hold::take(folder.clone()) {
        Err(Error::NotFound(_)) if is_finished()? => {}
        Err(Error::NotFound(_)) if state::by_opening(step)?.is_some() => return Ok(None),
        Err(Error::Corrupt(_)) => return Ok(None),
        taken => return taken.map(Some),
    }
    let metadata = folder.read(STEP_METADATA)?;
    let handler = metadata.and_then(|bytes| StepMetadata::decode(&bytes).ok()?.handler);
    // The folder is itself one item, whose reader would take the hold for a part of it.
    if handler.is_some_and(|handler| handler != Handler::Tree) {
        return Ok(None);
    }
    Hold::take_while(folder.clone(), NO_SAVE, is_finished).map(Some)
}
