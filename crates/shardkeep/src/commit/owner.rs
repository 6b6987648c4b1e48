//! Whether the process behind an unfinished save is gone.

use std::fs;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use shardkeep_format::Hash;
use shardkeep_format::native::Owner;
use shardkeep_store::ReadStore;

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

pub(crate) fn is_dead(owner: Owner, store: &dyn ReadStore, marker: &str) -> bool {
    let is_local = owner.host != 0 && owner.host == this_process().host;
    let pid = i32::try_from(owner.pid).ok().and_then(Pid::from_raw);
    if is_local && pid.is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH)) {
        return true;
    }
    is_silent(store, marker)
}

/// Whether a file has not changed for so long that nobody can be working on it.
pub(crate) fn is_silent(store: &dyn ReadStore, name: &str) -> bool {
    let age = store.modified(name).ok().and_then(|time| time.elapsed().ok());
    age.is_some_and(|age| age > SILENCE_OF_THE_DEAD)
}
