//! Calls on whole folders.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::rename::confirmed;
use super::{Features, os, sync_folder};

/// See [`Store::rename_folder`](crate::Store::rename_folder).
pub(super) fn rename(from: &Path, to: &Path, exchange: bool, features: Features) -> io::Result<()> {
    let identity = |path: &Path| path.symlink_metadata().map(|found| (found.dev(), found.ino()));
    let ours = identity(from)?;
    let with_flag = match (features.exclusive_rename, exchange) {
        (false, _) => Err(ErrorKind::Unsupported.into()),
        (true, false) => os::rename_exclusively(from, to),
        (true, true) => os::exchange(from, to),
    };
    let renamed = match with_flag {
        Err(error) if os::is_refusal(&error) && exchange => {
            Err(io::Error::new(ErrorKind::Unsupported, error))
        }
        // A plain rename replaces no folder that holds anything.
        Err(error) if os::is_refusal(&error) => fs::rename(from, to).map_err(|error| {
            let is_taken =
                matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::NotADirectory);
            if is_taken { ErrorKind::AlreadyExists.into() } else { error }
        }),
        result => result,
    };
    confirmed(renamed, || identity(to).is_ok_and(|found| found == ours))
}

pub(super) fn sync_tree(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let kind = entry.file_type()?;
        if kind.is_dir() {
            sync_tree(&entry.path())?;
        } else if kind.is_file() {
            os::sync(&File::open(entry.path())?)?;
        }
    }
    sync_folder(folder)
}
