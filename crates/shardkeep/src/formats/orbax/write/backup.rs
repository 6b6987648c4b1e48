//! Keeps the checkpoint that a save in a bucket replaces, until that save has committed.
//!
//! Data files have random names, and stay where they are. The server copies each of the others to
//! a hidden name, and then an index of both kinds appears. From then on
//! [our readers](crate::formats::orbax::committed) go by the index, and the save may overwrite
//! what it likes. Removing the index commits the save. If the save fails first, or is killed, the
//! holder of the folder's next claim puts the copies back.

use std::collections::HashSet;

use shardkeep_format::native::{FileName, ROOT, SaveId};
use shardkeep_format::orbax::{BACKUP, BackupIndex, COMMIT_MARKER, STEP_METADATA};
use shardkeep_store::IfExists;

use super::content::{content_of, is_data_file, is_under};
use crate::commit::claim::Claim;
use crate::folder::{Folder, Transfer};
use crate::formats::orbax::committed::read_index;
use crate::formats::orbax::ownership::users_entries;
use crate::runtime::{Monitor, map_in_parallel};
use crate::{Error, Result};

/// Backs up the files `copied`, which the save may overwrite, and lists those that are `kept`.
pub(super) fn make(claim: &Claim, copied: Vec<String>, kept: Vec<String>) -> Result<()> {
    let folder = claim.store();
    let id = SaveId::parse(&claim.id()).ok_or(Error::Cancelled)?;
    let index = BackupIndex { id, copied, kept };
    let bytes = index.encode().map_err(|error| Error::decoding(folder, BACKUP, error))?;
    let pairs = index.copied.iter().enumerate().map(|(n, name)| (name.clone(), index.copy_name(n)));
    copy_all(folder, folder, &pairs.collect::<Vec<_>>())?;
    claim.sync()?;
    folder.write(BACKUP, &bytes, IfExists::Fail).map(drop)
}

/// Makes the folder what it was before a save began to replace its checkpoint, if one did and has
/// not committed, and then removes the backup. `check` fails if the caller has lost its claim.
pub(super) fn put_back(folder: &Folder, check: impl Fn() -> Result<()>) -> Result<()> {
    let mut parts = folder.names()?;
    parts.retain(|name| BackupIndex::is_part(name));
    if parts.is_empty() {
        return Ok(());
    }
    if let Some(index) = read_index(folder)? {
        let doomed = written_since(folder, &index)?;
        check()?;
        folder.remove(COMMIT_MARKER)?;
        // The metadata says which files are the failed save's, so it goes last.
        folder.remove_all(doomed.into_iter().filter(|name| name != STEP_METADATA))?;
        folder.remove(STEP_METADATA)?;
        let pairs = index.copied.iter().enumerate();
        let pairs = pairs.map(|(position, name)| (index.copy_name(position), name.clone()));
        let (last, first): (Vec<_>, Vec<_>) =
            pairs.partition(|(_, name)| name == COMMIT_MARKER || name == ROOT);
        copy_all(folder, folder, &first)?;
        check()?;
        copy_all(folder, folder, &last)?;
    }
    check()?;
    folder.remove(BACKUP)?;
    folder.remove_all(parts.into_iter().filter(|name| name != BACKUP))
}

/// The files that the replacing save has written, or may have overwritten.
pub(super) fn written_since(folder: &Folder, index: &BackupIndex) -> Result<Vec<String>> {
    let users = users_entries(folder, &folder.listing("")?.unwrap_or_default())?;
    let kept: HashSet<_> = index.kept.iter().collect();
    let copied: HashSet<_> = index.copied.iter().collect();
    let is_written = |name: &String| {
        let is_ours = copied.contains(name) || is_data_file(name) || !is_under(name, &users);
        is_ours && !kept.contains(name) && FileName::parse(name).is_none()
    };
    Ok(content_of(folder)?.into_iter().map(|(name, _)| name).filter(is_written).collect())
}

/// Copies the first file of each pair, which is in `from`, to the second, in `folder`.
pub(super) fn copy_all(from: &Folder, folder: &Folder, pairs: &[(String, String)]) -> Result<()> {
    let transfer = Transfer { from, to: folder, monitor: &Monitor::default() };
    map_in_parallel(pairs, folder.threads(), |(source, target)| {
        if let Some((inner, _)) = target.rsplit_once('/') {
            folder.child(inner).create()?;
        }
        transfer.link_or_copy(source, target)
    })?;
    Ok(())
}
