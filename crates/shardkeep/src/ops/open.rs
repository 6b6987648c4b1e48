//! Opens a checkpoint of any format.

use std::io::ErrorKind;
use std::sync::Arc;

use shardkeep_format::native::{Metrics, SaveId};

use crate::commit::metrics::{list_checkpoint, read_added};
use crate::folder::ReadFolder;
use crate::formats::detect;
use crate::formats::native::read::Native;
use crate::read::{Format, Source};
use crate::run::Run;
use crate::runtime::Location;
use crate::{Error, Result};

impl Source {
    /// Opens the checkpoint at `location`, which is a folder or a file of any format.
    pub fn open(location: &Location) -> Result<Self> {
        let source = match Self::in_store(location.folder()?.read_only()) {
            Err(error @ Error::NotFound(_)) => detect::open(location, latest_step)?.ok_or(error),
            result => result,
        }?;
        let format = source.contents().format;
        let arrays = source.contents().arrays.len();
        tracing::debug!(place = source.place(), %format, arrays, "opened a checkpoint");
        Ok(source)
    }

    /// The metrics that were saved with the checkpoint, and those that have been added since.
    pub fn metrics(&self) -> Result<Metrics> {
        let contents = self.contents();
        let mut metrics = contents.notes.metrics.clone();
        let id = SaveId::parse(&contents.identity).filter(|_| contents.format == Format::Shardkeep);
        // A step on the hosts has no added metrics, and its files cannot be listed.
        let Some(id) = id.filter(|_| self.store().can_list()) else { return Ok(metrics) };
        match list_checkpoint(self.store()) {
            // One may be allowed to read a checkpoint's files, but not to list them.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                tracing::info!("added metrics are left out, as {} cannot be listed", self.place());
            }
            folder => metrics.extend(read_added(self.store(), &folder?, id)?),
        }
        Ok(metrics)
    }

    /// Opens a checkpoint of our own format.
    pub fn in_store(store: ReadFolder) -> Result<Self> {
        let native = Native::open(store.clone())?;
        let place = store.to_string();
        Ok(Self::new(store, place, native.contents(), Arc::new(native)))
    }
}

/// Where the latest step is, if `run` is the folder of a training run.
fn latest_step(run: &Location) -> Result<Option<Location>> {
    let latest = Run::new(run)?.saved_steps()?.pop_last();
    Ok(latest.map(|(_, entry)| run.join(&entry.name)))
}
