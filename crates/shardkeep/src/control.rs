//! What bounds, watches and stops the threads of one operation.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, Scope};

use parking_lot::Mutex;

use crate::{Error, Result};

/// The working memory and the threads that one operation may use.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub memory: usize,
    /// Threads that hash, encode and decode. Those that only wait for storage come on top.
    pub threads: usize,
}

impl Budget {
    /// All cores, or as many as `SHARDKEEP_THREADS` says; and by default enough memory for them.
    pub fn new(memory_limit: Option<usize>) -> Result<Self> {
        let threads = match std::env::var("SHARDKEEP_THREADS") {
            Ok(text) => text.trim().parse().ok().filter(|&n| n > 0).ok_or_else(|| {
                Error::Mismatch(format!(
                    "SHARDKEEP_THREADS must be a positive number, not {text:?}"
                ))
            })?,
            Err(_) => thread::available_parallelism().map_or(1, usize::from),
        };
        Ok(Self { memory: memory_limit.unwrap_or((threads.clamp(16, 64) * 8) << 20), threads })
    }
}

/// Shared between an operation and whoever watches it.
#[derive(Debug, Default)]
pub struct Monitor {
    done: AtomicU64,
    total: AtomicU64,
    cancelled: AtomicBool,
}

impl Monitor {
    /// Bytes of arrays handled so far, and known to need handling.
    pub fn progress(&self) -> (u64, u64) {
        (self.done.load(Relaxed), self.total.load(Relaxed))
    }

    /// Makes the operation end soon with [`Error::Cancelled`].
    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
    }

    pub fn check(&self) -> Result<()> {
        if self.cancelled.load(Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }

    pub(crate) fn expect(&self, bytes: u64) {
        self.total.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn advance(&self, bytes: u64) {
        self.done.fetch_add(bytes, Relaxed);
    }
}

/// Threads that stop together at the first error.
pub(crate) struct Crew<'a> {
    monitor: &'a Monitor,
    failed: AtomicBool,
    error: Mutex<Option<Error>>,
}

impl<'a> Crew<'a> {
    pub fn new(monitor: &'a Monitor) -> Self {
        Self { monitor, failed: AtomicBool::new(false), error: Mutex::new(None) }
    }

    /// Fails if the work should stop.
    pub fn check(&self) -> Result<()> {
        if self.failed.load(Relaxed) { Err(Error::Cancelled) } else { self.monitor.check() }
    }

    /// Keeps the first error, and tells the other threads to stop.
    pub fn report(&self, result: Result<()>) {
        if let Err(error) = result {
            self.error.lock().get_or_insert(error);
            self.failed.store(true, Relaxed);
        }
    }

    pub fn spawn<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        name: &str,
        work: impl FnOnce() -> Result<()> + Send + 'scope,
    ) {
        let guarded = || {
            // Were a bug to end this thread unnoticed, the others could wait for it for ever.
            let result = panic::catch_unwind(AssertUnwindSafe(work));
            self.failed.fetch_or(result.is_err(), Relaxed);
            self.report(result.unwrap_or_else(|payload| panic::resume_unwind(payload)));
        };
        let spawned = thread::Builder::new().name(name.into()).spawn_scoped(scope, guarded);
        self.report(spawned.map(drop).map_err(Error::resources));
    }

    /// Runs `work` on `count` threads, this one included, and waits for them.
    pub fn run(
        self,
        count: usize,
        name: &str,
        work: impl Fn(&Self) -> Result<()> + Sync,
    ) -> Result<()> {
        thread::scope(|scope| {
            (1..count).for_each(|_| self.spawn(scope, name, || work(&self)));
            self.report(work(&self));
        });
        self.finish()
    }

    pub fn finish(self) -> Result<()> {
        self.error.into_inner().map_or(Ok(()), Err)
    }
}
