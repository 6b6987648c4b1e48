//! Calls on whole folders.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::rename::confirmed;
use super::{LocalStore, os, sync_folder};
use crate::{ReadStore, RenameStore, optional};

impl RenameStore for LocalStore {
    fn move_here(&self, name: &str, source: &dyn ReadStore, source_name: &str) -> io::Result<()> {
        let from = source.local_path(source_name).ok_or(ErrorKind::CrossesDevices)?;
        rename_by(&from, &self.path(name), |from, to| {
            if self.features.exclusive_rename {
                match os::rename_exclusively(from, to) {
                    Err(error) if os::is_refusal(&error) => {}
                    result => return result,
                }
            }
            // A plain rename replaces no folder that holds anything.
            fs::rename(from, to).map_err(|error| match error.kind() {
                ErrorKind::DirectoryNotEmpty | ErrorKind::NotADirectory => {
                    ErrorKind::AlreadyExists.into()
                }
                _ => error,
            })
        })
    }

    fn exchange(&self, first: &str, second: &str) -> io::Result<()> {
        rename_by(&self.path(first), &self.path(second), |from, to| {
            if !self.features.exclusive_rename {
                return Err(ErrorKind::Unsupported.into());
            }
            match os::exchange(from, to) {
                Err(error) if os::is_refusal(&error) => {
                    Err(io::Error::new(ErrorKind::Unsupported, error))
                }
                result => result,
            }
        })
    }

    fn remove_tree(&self, name: &str) -> io::Result<()> {
        let path = self.path(name);
        let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
        optional(removed).map(drop)
    }

    fn sync_tree(&self) -> io::Result<()> {
        sync_tree(&self.folder)
    }
}

/// Calls `rename`, whose failure counts only if `from` has not arrived at `to`.
fn rename_by(
    from: &Path,
    to: &Path,
    rename: impl FnOnce(&Path, &Path) -> io::Result<()>,
) -> io::Result<()> {
    let identity = |path: &Path| path.symlink_metadata().map(|found| (found.dev(), found.ino()));
    let ours = identity(from)?;
    confirmed(rename(from, to), || identity(to).is_ok_and(|found| found == ours))
}

fn sync_tree(folder: &Path) -> io::Result<()> {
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
