//! Lets a command that writes end in order on Ctrl-C or SIGTERM.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use shardkeep::engine::Monitor;
use shardkeep::{Error, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{flag, low_level};

use crate::session::Session;

/// As [`Session::watch`]. The first signal cancels `work`, and ends the process once that has
/// returned. The second ends the process at once. A process calls this only once.
pub fn watch<T>(
    session: &Session,
    verb: &'static str,
    work: impl FnOnce(&Monitor) -> Result<T>,
) -> Result<T> {
    let signal = catch_signals();
    let poll = |monitor: &Monitor| {
        if signal.load(SeqCst) != 0 {
            monitor.cancel();
        }
    };
    let result = session.watch_with(verb, poll, work);
    if let Err(Error::Cancelled) = result {
        // A shell's loop stops only for a command that the signal itself has ended.
        let _ = low_level::emulate_default_handler(signal.load(SeqCst) as i32);
    }
    result
}

fn catch_signals() -> Arc<AtomicUsize> {
    let caught = Arc::<AtomicUsize>::default();
    let is_stopping = Arc::<AtomicBool>::default();
    for signal in [SIGINT, SIGTERM] {
        // Without a handler the signal kills, which leaves debris but harms nothing.
        let _ = flag::register_conditional_default(signal, Arc::clone(&is_stopping))
            .and_then(|_| flag::register(signal, Arc::clone(&is_stopping)))
            .and_then(|_| flag::register_usize(signal, Arc::clone(&caught), signal as usize));
    }
    caught
}
