//! Reads the times and the metrics of steps. They cost requests, so a listing leaves them out.

use serde_json::Value as Json;
use shardkeep_format::json;
use shardkeep_format::native::{Metrics, Summary};
use shardkeep_format::orbax::{METRICS, STEP_METADATA};

use crate::commit::metrics::{list_checkpoint, read_added};
use crate::commit::read_summary;
use crate::folder::ReadFolder;
use crate::formats::orbax::committed::OldFolder;
use crate::formats::orbax::whole::check_files;
use crate::runtime::{Location, map_in_parallel};
use crate::{Error, Result};

/// The folder of [`METRICS`].
const METRICS_ITEM: &str = "metrics";

/// What a step of any format says of its save. The times are in nanoseconds from 1970.
pub struct StepNotes {
    pub began: Option<u64>,
    pub committed: Option<u64>,
    pub metrics: StepMetrics,
}

pub enum StepMetrics {
    Absent,
    /// Those in a root, with those that have been added since.
    Native(Metrics),
    /// Orbax's file, which may hold any JSON.
    Json(Vec<u8>),
    /// Orbax's file fails its checksum.
    Damaged,
}

impl StepNotes {
    /// A damaged step must not keep a manager from opening its run, so damage is no error.
    fn read(folder: &ReadFolder) -> Result<Self> {
        let metadata = folder.read(STEP_METADATA)?;
        let text = metadata.as_deref().map(json::spell_out_surrogates);
        let fields = text.and_then(|text| json::parse::<Json>(&text).ok());
        let time = |field: &str| fields.as_ref()?.get(field)?.as_u64();
        let mut notes = Self {
            began: time("init_timestamp_nsecs"),
            committed: time("commit_timestamp_nsecs"),
            metrics: StepMetrics::Absent,
        };
        if metadata.is_none()
            && let Some(summary) = if_readable(read_summary(folder))?
        {
            notes.committed = summary.created.checked_mul(1_000_000);
            let added = list_checkpoint(folder).and_then(|it| read_added(folder, &it, summary.id));
            if let Some(added) = if_readable(added)? {
                let all = summary.notes.metrics.into_iter().chain(added);
                notes.metrics = StepMetrics::Native(all.collect());
            }
        }
        if let Some(bytes) = folder.read(METRICS)? {
            notes.metrics = match check_files(folder, METRICS_ITEM) {
                Err(Error::Corrupt(_)) => StepMetrics::Damaged,
                checked => checked.map(|_| StepMetrics::Json(bytes))?,
            };
        }
        Ok(notes)
    }
}

pub fn read_step_notes(steps: &[Location]) -> Result<Vec<StepNotes>> {
    map_in_parallel(steps, readers(steps)?, |step| {
        let folder = step.folder()?.read_only();
        let notes = StepNotes::read(&folder)?;
        if notes.committed.is_some() {
            return Ok(notes);
        }
        // A save may be replacing the step.
        OldFolder::of(folder)?.map_or(Ok(notes), |old| StepNotes::read(&ReadFolder::new(old)))
    })
}

/// What the root of each step says. `None` for a root that is gone, or cannot be decoded.
pub fn summarize_steps(steps: &[Location]) -> Result<Vec<Option<Summary>>> {
    map_in_parallel(steps, readers(steps)?, |step| if_readable(read_summary(&*step.folder()?)))
}

/// How many of these steps, which may be in several tiers, to read side by side.
pub(super) fn readers<'a>(steps: impl IntoIterator<Item = &'a Location>) -> Result<usize> {
    let remote = steps.into_iter().find(|step| step.local().is_none());
    Ok(remote.map(Location::folder).transpose()?.map_or(1, |folder| folder.threads()))
}

/// `None` for what is gone, or cannot be decoded.
pub(super) fn if_readable<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Corrupt(_) | Error::NotFound(_) | Error::Unsupported(_)) => Ok(None),
        result => result.map(Some),
    }
}
