//! Replaces a small file on a condition, taking turns with other processes as TensorStore does.
//!
//! A writer locks `<name>.__lock`, writes the new contents into it, and renames it to `<name>`.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use tracing::debug;

use super::{os, rename, write_durably};
use crate::optional;

pub(super) fn swap(path: &Path, expected: Option<&[u8]>, bytes: &[u8]) -> io::Result<bool> {
    let mut lock_path = path.as_os_str().to_owned();
    lock_path.push(".__lock");
    let lock = loop {
        let lock = File::options().write(true).create(true).truncate(false).open(&lock_path)?;
        match os::lock(&lock) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) if os::is_refusal(&error) || error.raw_os_error() == Some(libc::ENOLCK) => {
                // Without locks the file is still never torn, but a rival's change can be lost.
                debug!("{path:?} cannot be locked, so it is replaced without a lock: {error}");
                let _ = fs::remove_file(&lock_path);
                lock_path.push(format!(".{}", rename::random_id()?));
                break File::create_new(&lock_path)?;
            }
            result => result?,
        }
        // Whoever held it before has probably renamed it.
        if optional(fs::metadata(&lock_path))?.map(|now| now.ino()) == Some(lock.metadata()?.ino())
        {
            break lock;
        }
    };
    if optional(fs::read(path))?.as_deref() != expected {
        return fs::remove_file(&lock_path).map(|()| false);
    }
    lock.set_len(0)?;
    // Closing a duplicate reports what closing the file would, and keeps the lock.
    write_durably(lock.try_clone()?, bytes)?;
    rename::confirmed(fs::rename(&lock_path, path), || rename::holds(path, bytes)).map(|()| true)
}
