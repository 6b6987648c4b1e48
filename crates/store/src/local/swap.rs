//! Replaces a small file on a condition, taking turns with other processes as TensorStore does.
//!
//! A writer locks `<name>.__lock`, writes the new contents into it, and renames it to `<name>`.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use tracing::debug;

use super::access::Access;
use super::{os, rename, write_durably};
use crate::{Stop, optional};

/// A writer holds the lock while it writes and syncs one small file.
const LONGEST_TURN: Duration = Duration::from_secs(300);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

pub(super) fn swap(path: &Path, expected: Option<&[u8]>, bytes: &[u8]) -> io::Result<bool> {
    let mut lock_path = path.as_os_str().to_owned();
    lock_path.push(".__lock");
    let lock = loop {
        let lock = File::options().write(true).create(true).truncate(false).open(&lock_path)?;
        match wait_for_lock(&lock, LONGEST_TURN) {
            Err(error) if Stop::caused(&error) => return Err(error),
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
    if let Some(access) = Access::of_private(path)? {
        access.restrict(&lock)?;
    }
    // Closing a duplicate reports what closing the file would, and keeps the lock.
    write_durably(lock.try_clone()?, bytes)?;
    rename::confirmed(fs::rename(&lock_path, path), || rename::holds(path, bytes)).map(|()| true)
}

/// Polls, since the system's own wait has no deadline and cannot be cancelled.
fn wait_for_lock(file: &File, patience: Duration) -> io::Result<()> {
    let began = Instant::now();
    loop {
        match os::try_lock(file) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Stop::check()?,
            result => return result,
        }
        if began.elapsed() > patience {
            let message = format!(
                "another writer has held its lock for {} s. End that process, and try again",
                patience.as_secs()
            );
            return Err(io::Error::new(ErrorKind::TimedOut, message));
        }
        std::thread::sleep((Duration::from_micros(200) + began.elapsed() / 8).min(LONGEST_PAUSE));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_for_a_lock_ends_if_its_holder_keeps_it() {
        let folder = tempfile::tempdir().unwrap();
        let open = || File::create(folder.path().join("lock")).unwrap();
        let holder = open();
        wait_for_lock(&holder, Duration::ZERO).unwrap();
        let error = wait_for_lock(&open(), Duration::from_millis(5)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        drop(holder);
        wait_for_lock(&open(), Duration::from_secs(60)).unwrap();
    }
}
