//! Keeps the checkpoint that a save in a bucket replaces, until that save has committed.
//!
//! Data files have random names, and stay where they are. The server copies each of the others to
//! a hidden name, and then an index of both kinds appears. From then on
//! [our readers](crate::formats::orbax::committed) go by the index, and the save may overwrite
//! what it likes. Removing the index commits the save. If the save fails first, or is killed, the
//! holder of the folder's next claim puts the copies back.

use std::collections::HashSet;
use std::sync::Arc;

use shardkeep_format::native::{FileName, ROOT, SaveId};
use shardkeep_format::orbax::{BACKUP, BackupIndex, COMMIT_MARKER, STEP_METADATA};
use shardkeep_store::Store;

use super::content::{content_of, is_data_file, is_under, remove};
use crate::commit::claim::Claim;
use crate::error::During;
use crate::formats::conversion::file::NewFile;
use crate::formats::orbax::committed::read_index;
use crate::formats::orbax::ownership::users_entries;
use crate::runtime::{Files, Monitor, Transfer, map_in_parallel, names};
use crate::{Error, Result};

/// Backs up the files `copied`, which the save may overwrite, and lists those that are `kept`.
pub(super) fn make(claim: &Claim, copied: Vec<String>, kept: Vec<String>) -> Result<()> {
    let folder = claim.store();
    let id = SaveId::parse(&claim.id()).ok_or(Error::Cancelled)?;
    let index = BackupIndex { id, copied, kept };
    let bytes = index.encode().map_err(|error| Error::decoding(folder, BACKUP, error))?;
    let pairs = index.copied.iter().enumerate().map(|(n, name)| (name.clone(), index.copy_name(n)));
    copy_all(folder, &pairs.collect::<Vec<_>>())?;
    claim.sync()?;
    NewFile::publish(folder, BACKUP, &bytes, false).map(drop)
}

/// Makes the folder what it was before a save began to replace its checkpoint, if one did and has
/// not committed, and then removes the backup. `check` fails if the caller has lost its claim.
pub(super) fn put_back(folder: &Arc<dyn Store>, check: impl Fn() -> Result<()>) -> Result<()> {
    let mut parts = names(&**folder)?;
    parts.retain(|name| BackupIndex::is_part(name));
    if parts.is_empty() {
        return Ok(());
    }
    if let Some(index) = read_index(&Files { store: folder.clone() })? {
        let doomed = written_since(folder, &index)?;
        check()?;
        remove(&**folder, [COMMIT_MARKER.to_owned()])?;
        // The metadata says which files are the failed save's, so it goes last.
        remove(&**folder, doomed.into_iter().filter(|name| name != STEP_METADATA))?;
        remove(&**folder, [STEP_METADATA.to_owned()])?;
        let pairs = index.copied.iter().enumerate();
        let pairs = pairs.map(|(position, name)| (index.copy_name(position), name.clone()));
        let (last, first): (Vec<_>, Vec<_>) =
            pairs.partition(|(_, name)| name == COMMIT_MARKER || name == ROOT);
        copy_all(&**folder, &first)?;
        check()?;
        copy_all(&**folder, &last)?;
    }
    check()?;
    remove(&**folder, [BACKUP.to_owned()])?;
    remove(&**folder, parts.into_iter().filter(|name| name != BACKUP))
}

/// The files that the replacing save has written, or may have overwritten.
pub(super) fn written_since(folder: &Arc<dyn Store>, index: &BackupIndex) -> Result<Vec<String>> {
    let files = Files { store: folder.clone() };
    let users = users_entries(&files, &files.list("")?.unwrap_or_default())?;
    let kept: HashSet<_> = index.kept.iter().collect();
    let copied: HashSet<_> = index.copied.iter().collect();
    let is_written = |name: &String| {
        let is_ours = copied.contains(name) || is_data_file(name) || !is_under(name, &users);
        is_ours && !kept.contains(name) && FileName::parse(name).is_none()
    };
    Ok(content_of(folder)?.into_iter().map(|(name, _)| name).filter(is_written).collect())
}

/// Copies the first file of each pair to the second.
fn copy_all(folder: &dyn Store, pairs: &[(String, String)]) -> Result<()> {
    let transfer = Transfer { from: folder, to: folder, monitor: &Monitor::default() };
    let threads =
        if folder.capabilities().has_high_latency { folder.tuning().in_flight } else { 1 };
    map_in_parallel(pairs, threads, |(source, target)| {
        if let Some((inner, _)) = target.rsplit_once('/') {
            folder.child(inner).create_folder().during("create", folder, inner)?;
        }
        transfer.link_or_copy(source, target)
    })?;
    Ok(())
}
