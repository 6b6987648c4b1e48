//! Metrics that are added to a checkpoint after its commit.
//!
//! Each addition is a file of its own, which appears whole and never changes. So writers need no
//! lock and lose none of each other's values, and the root stays as it is.

use shardkeep_array::Buffer;
use shardkeep_format::native::{AddedMetrics, METRICS_BYTES, Metrics, SaveId, SideFile};
use shardkeep_store::{ReadStore, Store};

use super::debris::{best_effort, remove_side_files};
use super::{Folder, owner, read_summary};
use crate::error::{During, if_there, place};
use crate::{Error, Result};

fn gone(store: &dyn ReadStore) -> Error {
    Error::NotFound(format!("{} was deleted or replaced", place(store)))
}

/// Lists a folder that must still be a checkpoint. One that is gone must not pass for one that has
/// no added metrics.
pub(crate) fn list_checkpoint(store: &dyn ReadStore) -> Result<Folder> {
    Folder::list(store)?.filter(|folder| folder.has_root).ok_or_else(|| gone(store))
}

/// The files of save `id`'s added metrics, earliest first.
pub(crate) fn files_of(folder: &Folder, id: SaveId) -> Vec<&SideFile> {
    let mut files: Vec<_> =
        folder.side.iter().filter(|file| file.id == id && file.sequence().is_some()).collect();
    files.sort_by_key(|file| (file.sequence(), &file.name));
    files
}

fn read_file(store: &dyn ReadStore, name: &str) -> Result<Vec<u8>> {
    let opened = if_there(store.open(name)).during("open", store, name)?;
    let mut reader = opened.ok_or_else(|| gone(store))?;
    // One byte more than the limit is enough for the decoder to refuse the file.
    let size = reader.size().min(METRICS_BYTES as u64 + 1);
    Ok(reader.read(0..size, &mut Buffer::default()).during("read", store, name)?.to_vec())
}

/// The metrics that have been added to save `id`, by the files that `folder` lists.
pub(crate) fn read_added(store: &dyn ReadStore, folder: &Folder, id: SaveId) -> Result<Metrics> {
    let mut metrics = Metrics::new();
    for SideFile { name, .. } in files_of(folder, id) {
        let added = AddedMetrics::decode(&read_file(store, name)?);
        metrics.extend(added.map_err(|error| Error::decoding(store, name, error))?.metrics);
    }
    Ok(metrics)
}

/// Adds metrics to the checkpoint in `store`, durably, and all or none of them. They replace earlier
/// values of the same names.
pub fn add_metrics(store: &dyn Store, metrics: Metrics) -> Result<()> {
    let (id, added) = (read_summary(store)?.id, AddedMetrics { metrics });
    let bytes =
        added.encode().map_err(|why| Error::Unsupported(format!("the file of metrics {why}")))?;
    let folder = list_checkpoint(store)?;
    // Every process of a job may add the same values.
    let is_known = read_added(store, &folder, id).is_ok_and(|known| {
        added.metrics.iter().all(|(name, value)| known.get(name) == Some(value))
    });
    if is_known {
        return store.sync_folder().during("sync", store, "");
    }
    let latest = files_of(&folder, id).last().and_then(|file| file.sequence());
    let sequence = latest.map_or(0, |latest| latest.saturating_add(1));
    write_file(store, &SideFile::metrics(id, sequence, owner::random()? as u64), &bytes)
}

/// Gives `to` the added metrics that only `from` has, if both are copies of one save.
pub fn copy_added_metrics(from: &dyn ReadStore, to: &dyn Store) -> Result<()> {
    let source = Folder::list(from)?.unwrap_or_default();
    if source.side.is_empty() {
        return Ok(());
    }
    let id = match read_summary(to) {
        Err(Error::NotFound(_) | Error::Corrupt(_) | Error::Unsupported(_)) => return Ok(()),
        result => result?.id,
    };
    let target = list_checkpoint(to)?;
    let mut missing = files_of(&source, id).into_iter().filter(|file| !target.side.contains(file));
    missing.try_for_each(|file| write_file(to, file, &read_file(from, &file.name)?))
}

fn write_file(store: &dyn Store, file: &SideFile, bytes: &[u8]) -> Result<()> {
    // If the name is taken, it is by these bytes.
    let written = store.swap(&file.name, None, bytes).and_then(|_| store.sync_folder());
    match read_summary(store) {
        Ok(summary) if summary.id == file.id => written.during("create", store, &file.name),
        Ok(_) | Err(Error::NotFound(_)) => {
            // The deletion may have listed the folder before this file was there.
            best_effort(remove_side_files(store, [file].into_iter()));
            let _ = store.remove_folder();
            Err(gone(store))
        }
        Err(error) => Err(error),
    }
}
