//! Metrics that are added to a checkpoint after its commit.
//!
//! Each addition is a file of its own, which appears whole and never changes. So writers need no
//! lock and lose none of each other's values, and the root stays as it is.
//!
//! A new file must get a higher sequence number than all others. To list them all would make each
//! addition slower than the last. So once there are many, a writer first puts a *tally* for its
//! number, under a name that can be guessed, and the next finds the last tally by bisection.

use shardkeep_format::Hash;
use shardkeep_format::native::{AddedMetrics, METRICS_BYTES, Metrics, SaveId, SideFile};

use super::debris::{best_effort, remove_side_files};
use super::{SaveFiles, owner, read_summary};
use crate::error::if_there;
use crate::folder::{Folder, ReadFolder};
use crate::{Error, Result};

/// The first sequence number that gets a tally.
const FIRST_TALLY: u32 = 32;

fn gone(folder: &ReadFolder) -> Error {
    Error::not_found(format!("{folder} was deleted or replaced"))
}

/// Lists a folder that must still be a checkpoint. One that is gone must not pass for one that has
/// no added metrics.
pub(crate) fn list_checkpoint(folder: &ReadFolder) -> Result<SaveFiles> {
    SaveFiles::list(folder)?.filter(|listing| listing.has_root).ok_or_else(|| gone(folder))
}

/// The files of save `id`'s added metrics, earliest first.
pub(crate) fn files_of(listing: &SaveFiles, id: SaveId) -> Vec<&SideFile> {
    let mut files: Vec<_> =
        listing.side.iter().filter(|file| file.id == id && file.sequence().is_some()).collect();
    files.sort_by_key(|file| (file.sequence(), &file.name));
    files
}

fn read_file(folder: &ReadFolder, name: &str) -> Result<Vec<u8>> {
    let mut reader = if_there(folder.open(name))?.ok_or_else(|| gone(folder))?;
    // One byte more than the limit is enough for the decoder to refuse the file.
    let size = reader.size().min(METRICS_BYTES as u64 + 1);
    folder.fetch(name, &mut *reader, 0..size)
}

/// The metrics that have been added to save `id`, by the files that `listing` lists.
pub(crate) fn read_added(folder: &ReadFolder, listing: &SaveFiles, id: SaveId) -> Result<Metrics> {
    let mut metrics = Metrics::new();
    for file in files_of(listing, id).into_iter().filter(|file| !file.is_tally()) {
        metrics.extend(read_metrics(folder, file)?);
    }
    Ok(metrics)
}

fn read_metrics(folder: &ReadFolder, file: &SideFile) -> Result<Metrics> {
    let added = AddedMetrics::decode(&read_file(folder, &file.name)?);
    Ok(added.map_err(|error| Error::decoding(folder, &file.name, error))?.metrics)
}

/// Whether the newest of `files` already give these values.
fn are_known(folder: &ReadFolder, files: &[&SideFile], metrics: &Metrics) -> bool {
    let mut known = Metrics::new();
    for file in files.iter().rev().filter(|file| !file.is_tally()).take(FIRST_TALLY as usize) {
        let Ok(mut older) = read_metrics(folder, file) else { return false };
        older.append(&mut known);
        known = older;
        if metrics.keys().all(|name| known.contains_key(name)) {
            break;
        }
    }
    metrics.iter().all(|(name, value)| known.get(name) == Some(value))
}

fn exists(folder: &ReadFolder, file: &SideFile) -> Result<bool> {
    Ok(if_there(folder.open(&file.name))?.is_some())
}

/// The highest sequence number, if tallies tell it faster than a listing would.
fn last_tally(folder: &ReadFolder, id: SaveId) -> Result<Option<u32>> {
    let is_taken = |sequence| exists(folder, &SideFile::tally(id, sequence));
    if folder.capabilities().has_high_latency || !is_taken(FIRST_TALLY)? {
        return Ok(None);
    }
    let mut taken = FIRST_TALLY;
    let mut free = 2 * taken;
    while taken < free && is_taken(free)? {
        taken = free;
        free = free.saturating_mul(2);
    }
    while free - taken > 1 {
        let middle = taken.midpoint(free);
        if is_taken(middle)? {
            taken = middle;
        } else {
            free = middle;
        }
    }
    Ok(Some(taken))
}

fn put_tally(folder: &Folder, id: SaveId, sequence: u32) -> Result<()> {
    let tally = SideFile::tally(id, sequence);
    // All tallies have the same bytes, and a link costs less than a file.
    if folder.link(&tally.name, folder, &SideFile::tally(id, sequence - 1).name).is_ok() {
        return Ok(());
    }
    write_file(folder, &tally, &encode(Metrics::new())?)
}

fn encode(metrics: Metrics) -> Result<Vec<u8>> {
    let encoded = AddedMetrics { metrics }.encode();
    encoded.map_err(|why| Error::unsupported(format!("the file of metrics {why}")))
}

/// Adds metrics to the checkpoint in `folder`, durably, and all or none of them. They replace earlier
/// values of the same names.
pub fn add_metrics(folder: &Folder, metrics: Metrics) -> Result<()> {
    let id = read_summary(folder)?.id;
    let bytes = encode(metrics.clone())?;
    // Every process of a job may add the same values. Beside a tally their file is named by its
    // contents, so that the others can see it without a listing. It never gets the tally's name.
    let by_contents = |sequence| SideFile::metrics(id, sequence, Hash::of(&bytes).0 as u64 | 1);
    let latest = match last_tally(folder, id)? {
        Some(latest) if !exists(folder, &by_contents(latest))? => Some(latest),
        _ => {
            let listing = list_checkpoint(folder)?;
            let files = files_of(&listing, id);
            if are_known(folder, &files, &metrics) {
                return folder.sync();
            }
            files.last().and_then(|file| file.sequence())
        }
    };
    let sequence = latest.map_or(0, |latest| latest.saturating_add(1));
    if sequence < FIRST_TALLY {
        return write_file(
            folder,
            &SideFile::metrics(id, sequence, owner::random()? as u64),
            &bytes,
        );
    }
    put_tally(folder, id, sequence)?;
    write_file(folder, &by_contents(sequence), &bytes)
}

/// Gives `to` the added metrics that only `from` has, if both are copies of one save.
pub fn copy_added_metrics(from: &ReadFolder, to: &Folder) -> Result<()> {
    let source = SaveFiles::of(from)?;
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

fn write_file(folder: &Folder, file: &SideFile, bytes: &[u8]) -> Result<()> {
    // If the name is taken, it is by these bytes.
    let written = folder.swap(&file.name, None, bytes).and_then(|_| folder.sync());
    match read_summary(folder) {
        Ok(summary) if summary.id == file.id => written,
        Ok(_) | Err(Error::NotFound(_)) => {
            // The deletion may have listed the folder before this file was there.
            best_effort(remove_side_files(folder, [file].into_iter()));
            let _ = folder.remove_empty();
            Err(gone(folder))
        }
        Err(error) => Err(error),
    }
}
