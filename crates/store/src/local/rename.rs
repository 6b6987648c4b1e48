//! Renames on file systems that lack an exclusive rename or any at all, or that misreport one.

use std::fs;
use std::io;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use tracing::debug;

use super::os::{self, FileSystem};
use super::{LocalStore, cannot_commit};
use crate::Store;

impl LocalStore {
    /// Renames unless `to` exists, by the best means that the file system has, or by `last_resort`.
    /// The best may be a hard link, so the caller removes `from` afterwards.
    pub(super) fn rename_exclusively(
        &self,
        from: &Path,
        to: &Path,
        last_resort: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        if self.features.exclusive_rename {
            match os::rename_exclusively(from, to) {
                Err(error) if os::is_refusal(&error) => {
                    debug!(
                        "an exclusive rename to {to:?} was refused, so a hard link is tried: {error}"
                    );
                }
                result => return result,
            }
        }
        match self.hard_link(from, to) {
            Err(error) if os::is_refusal(&error) => {
                debug!("a hard link at {to:?} was refused, so a plain rename is used: {error}");
                last_resort()
            }
            result => result,
        }
    }

    /// Fails if this is a mount that cannot rename files, which it tries once, with an empty file.
    /// `folder` is empty, or ends with a slash.
    pub(super) fn check_rename(&self, folder: &str) -> io::Result<()> {
        if self.file_system != FileSystem::Fuse || self.can_rename.load(Relaxed) {
            return Ok(());
        }
        let (from, to) = (hidden_name(folder)?, hidden_name(folder)?);
        let renamed = self.put(&from, &[]).and_then(|()| {
            let renamed = fs::rename(self.path(&from), self.path(&to));
            renamed.map_err(|error| cannot_commit("rename a file", error))
        });
        let _ = self.remove(if renamed.is_ok() { &to } else { &from });
        renamed.inspect(|()| self.can_rename.store(true, Relaxed))
    }
}

/// The result of a rename, where a failure counts only if the file has not arrived. An NFS
/// client that sends a request again is told that it failed, since the first one succeeded.
pub(super) fn confirmed(
    renamed: io::Result<()>,
    has_arrived: impl FnOnce() -> bool,
) -> io::Result<()> {
    match renamed {
        Err(error) if has_arrived() => {
            debug!("a rename took effect, although it reported an error: {error}");
            Ok(())
        }
        result => result,
    }
}

/// Whether the file at `path` has exactly these contents.
pub(super) fn holds(path: &Path, bytes: &[u8]) -> bool {
    path.metadata().is_ok_and(|file| file.len() == bytes.len() as u64)
        && fs::read(path).is_ok_and(|found| found == bytes)
}

pub(super) fn random_id() -> io::Result<String> {
    let id = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
    Ok(format!("{id:016x}"))
}

/// A new name for a file that is not whole yet. `folder` is empty, or ends with a slash.
pub(super) fn hidden_name(folder: &str) -> io::Result<String> {
    Ok(format!("{folder}.shardkeep-{}.partial", random_id()?))
}

/// Whether this is the name under which a local store stages a file that is not whole yet.
pub fn is_partial(name: &str) -> bool {
    let id = name.strip_prefix(".shardkeep-").and_then(|rest| rest.strip_suffix(".partial"));
    id.is_some_and(|id| id.len() == 16 && id.bytes().all(|digit| digit.is_ascii_hexdigit()))
}
