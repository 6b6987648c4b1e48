//! Whether the process behind an unfinished save, or a hold, is gone.

use std::fs;
use std::time::Duration;

use crossbeam_channel::{RecvTimeoutError, Sender};
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use shardkeep_format::Hash;
use shardkeep_format::native::Owner;

use crate::folder::{Folder, ReadFolder};
use crate::{Error, Result};

/// A live save touches its marker every minute.
const SILENCE_OF_THE_DEAD: Duration = Duration::from_secs(3600);

pub(crate) fn this_process() -> Owner {
    let boot = fs::read("/proc/sys/kernel/random/boot_id").ok();
    let namespace = fs::read_link("/proc/self/ns/pid").ok();
    let host = boot.zip(namespace).map_or(0, |(boot, namespace)| {
        Hash::of_parts([&boot[..], namespace.as_os_str().as_encoded_bytes()]).0 as u64
    });
    Owner { host, pid: std::process::id() }
}

/// Whether the process ran on this host, and has ended.
pub fn has_ended(owner: Owner) -> bool {
    let is_local = owner.host != 0 && owner.host == this_process().host;
    let pid = i32::try_from(owner.pid).ok().and_then(Pid::from_raw);
    is_local && pid.is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH))
}

pub(crate) fn is_dead(owner: Owner, folder: &ReadFolder, marker: &str) -> bool {
    has_ended(owner) || is_silent(folder, marker)
}

/// Whether a file has not changed for so long that nobody can be working on it.
pub(crate) fn is_silent(folder: &ReadFolder, name: &str) -> bool {
    is_older_than(folder, name, SILENCE_OF_THE_DEAD)
}

pub(crate) fn is_older_than(folder: &ReadFolder, name: &str, limit: Duration) -> bool {
    let age = folder.modified(name).ok().and_then(|time| time.elapsed().ok());
    age.is_some_and(|age| age > limit)
}

/// Touches a file now and then, to show that its owner lives, until the result is dropped.
pub(crate) fn heartbeat(folder: Folder, name: String, every: Duration) -> Result<Sender<()>> {
    let (beating, stopped) = crossbeam_channel::bounded(0);
    let beat = move || {
        while stopped.recv_timeout(every) == Err(RecvTimeoutError::Timeout) {
            if let Err(error) = folder.store().touch(&name) {
                tracing::info!("cannot refresh the marker {name} in {folder}: {error}");
            }
        }
    };
    let thread = std::thread::Builder::new().name("sk-heartbeat".into());
    thread.spawn(beat).map(|_| beating).map_err(Error::resources)
}

/// For names that no other file has.
pub(crate) fn random() -> Result<u128> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::resources(std::io::Error::other(error.to_string())))?;
    Ok(u128::from_le_bytes(bytes))
}
