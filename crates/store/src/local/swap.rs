//! Replaces a small file on a condition, taking turns with other processes as TensorStore does.
//!
//! A writer locks `<name>.__lock`, writes the new contents into it, and renames it to `<name>`.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::os;

pub(super) fn swap(path: &Path, expected: Option<&[u8]>, bytes: &[u8]) -> io::Result<bool> {
    let mut lock_path = path.as_os_str().to_owned();
    lock_path.push(".__lock");
    let mut lock = loop {
        let lock = File::options().write(true).create(true).truncate(false).open(&lock_path)?;
        match os::lock(&lock) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) if os::is_refusal(&error) || error.raw_os_error() == Some(libc::ENOLCK) => {
                // Without locks the file is still never torn, but a rival's change can be lost.
                let _ = fs::remove_file(&lock_path);
                let id = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
                lock_path.push(format!(".{id:016x}"));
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
    lock.write_all(bytes)?;
    lock.sync_all()?;
    fs::rename(&lock_path, path).map(|()| true)
}

fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
