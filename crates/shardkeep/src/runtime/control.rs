//! What bounds, watches and stops the threads of one operation.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};
use shardkeep_store::sync::Mutex;
use shardkeep_store::{Stop, Tuning};

use super::host;
use super::priority::{self, Urgency};
use crate::{Error, Result};

/// How often a waiting thread looks whether it should stop.
pub(crate) const POLL: Duration = Duration::from_millis(20);

/// The working memory and the threads that one operation may use.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub memory: usize,
    /// Threads that hash, encode and decode. Those that only wait for storage come on top.
    pub threads: usize,
    /// Whether the user set `memory`.
    pub is_limited: bool,
}

impl Budget {
    /// This process's share of the cores, or as many as `SHARDKEEP_THREADS` says; and by default
    /// enough memory for them.
    pub fn new(memory_limit: Option<usize>) -> Result<Self> {
        let threads = match std::env::var("SHARDKEEP_THREADS") {
            Ok(text) => text.trim().parse().ok().filter(|&n| n > 0).ok_or_else(|| {
                Error::mismatch(format!(
                    "SHARDKEEP_THREADS must be a positive number, not {text:?}"
                ))
            })?,
            Err(_) => host::cores(),
        };
        let memory = memory_limit.unwrap_or_else(|| default_memory(threads, host::free_memory));
        Ok(Self { memory, threads, is_limited: memory_limit.is_some() })
    }

    /// Unless it is limited, with the memory for the many large requests that an object store needs.
    pub(crate) fn suited_to(self, tuning: Tuning) -> Self {
        if self.is_limited || tuning.part_size == 0 {
            return self;
        }
        Self { memory: self.memory.max(bucket_memory(host::free_memory())), ..self }
    }
}

/// An eighth of the `free` memory, since a snapshot may need most of it, or a quarter if there is
/// little. Requests take it only as their number grows.
fn bucket_memory(free: Option<u64>) -> usize {
    const USUAL: u64 = 512 << 20;
    const MOST: u64 = 6 << 30;
    free.map_or(USUAL, |free| (free / 8).clamp(USUAL, MOST).min(free / 4)) as usize
}

/// Enough for each thread to have buffers of full size, as far as a quarter of the `free` memory goes.
pub(crate) fn default_memory(threads: usize, free: impl FnOnce() -> Option<u64>) -> usize {
    const PER_THREAD: usize = 8 << 20;
    const LEAST: usize = 128 << 20;
    let wanted = threads.saturating_mul(PER_THREAD);
    if wanted <= LEAST {
        return LEAST;
    }
    free().map_or(wanted, |free| (free as usize / 4).clamp(LEAST, wanted))
}

/// Shared between an operation and whoever watches it.
#[derive(Debug, Default)]
pub struct Monitor {
    done: AtomicU64,
    total: AtomicU64,
    cancelled: Arc<AtomicBool>,
    is_background: AtomicBool,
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

    /// Says that the caller has gone back to its own work, to which the operation should give way.
    pub fn send_to_background(&self) {
        self.is_background.store(true, Relaxed);
    }

    /// Whether the operation is in the background, and there is no [`Urgency`].
    pub fn should_yield(&self) -> bool {
        self.is_background.load(Relaxed) && !Urgency::exists()
    }

    /// Runs `work` so that cancelling also ends its waits for an object store.
    pub fn watching<T>(&self, work: impl FnOnce() -> T) -> T {
        Stop::current().or(&self.cancelled).applied(work)
    }

    pub fn check(&self) -> Result<()> {
        if self.cancelled.load(Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }

    /// Waits, unless the operation is cancelled meanwhile.
    pub(crate) fn sleep(&self, pause: Duration) -> Result<()> {
        let started = Instant::now();
        while let Some(left) = pause.checked_sub(started.elapsed()) {
            self.check()?;
            thread::sleep(left.min(POLL));
        }
        Ok(())
    }

    /// A monitor that is cancelled with this one, for work whose bytes do not count as progress.
    pub(crate) fn uncounted(&self) -> Self {
        let cancelled = Arc::clone(&self.cancelled);
        let is_background = self.is_background.load(Relaxed).into();
        Self { cancelled, is_background, ..Self::default() }
    }

    pub(crate) fn expect(&self, bytes: u64) {
        self.total.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn advance(&self, bytes: u64) {
        self.done.fetch_add(bytes, Relaxed);
    }
}

/// Threads that stop together at the first error.
pub(crate) struct ThreadGroup<'a> {
    monitor: &'a Monitor,
    failed: Arc<AtomicBool>,
    stop: Stop,
    error: Mutex<Option<Error>>,
}

impl<'a> ThreadGroup<'a> {
    pub fn new(monitor: &'a Monitor) -> Self {
        let failed = Arc::default();
        let stop = Stop::current().or(&monitor.cancelled).or(&failed);
        Self { monitor, failed, stop, error: Mutex::new(None) }
    }

    /// Fails if the work should stop.
    pub fn check(&self) -> Result<()> {
        if self.failed.load(Relaxed) { Err(Error::Cancelled) } else { self.monitor.check() }
    }

    /// Calls `step` until it returns false, at the priority that the operation has at each call.
    pub fn repeat(&self, step: impl FnMut() -> Result<bool> + Send) -> Result<()> {
        priority::repeat(|| self.monitor.should_yield(), step)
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
            let result = panic::catch_unwind(AssertUnwindSafe(|| self.stop.applied(work)));
            self.failed.fetch_or(result.is_err(), Relaxed);
            self.report(result.unwrap_or_else(|payload| panic::resume_unwind(payload)));
        };
        let spawned = thread::Builder::new().name(name.into()).spawn_scoped(scope, guarded);
        self.report(spawned.map(drop).map_err(Error::resources));
    }

    /// Runs `work` on this thread, as one of the group.
    pub fn run_here(&self, work: impl FnOnce() -> Result<()>) {
        self.report(self.stop.applied(work));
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
            self.run_here(|| work(&self));
        });
        self.finish()
    }

    pub fn finish(self) -> Result<()> {
        self.error.into_inner().map_or(Ok(()), Err)
    }
}

/// The next item, or `None` once its senders are gone. The wait ends if `group` fails.
pub(crate) fn receive<T>(group: &ThreadGroup<'_>, channel: &Receiver<T>) -> Result<Option<T>> {
    loop {
        group.check()?;
        match channel.recv_timeout(POLL) {
            Ok(item) => return Ok(Some(item)),
            Err(RecvTimeoutError::Disconnected) => return Ok(None),
            Err(RecvTimeoutError::Timeout) => {}
        }
    }
}

/// What `work` makes of each item, in their order, from up to `threads` threads. For requests that
/// mostly wait.
pub fn map_in_parallel<T: Sync, U: Send>(
    items: &[T],
    threads: usize,
    work: impl Fn(&T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let next = AtomicUsize::new(0);
    let done = Mutex::new(Vec::with_capacity(items.len()));
    ThreadGroup::new(&Monitor::default()).run(threads.min(items.len()), "sk-request", |group| {
        loop {
            let position = next.fetch_add(1, Relaxed);
            let Some(item) = items.get(position) else { return Ok(()) };
            group.check()?;
            let result = work(item)?;
            done.lock().push((position, result));
        }
    })?;
    let mut done = done.into_inner();
    done.sort_unstable_by_key(|(position, _)| *position);
    Ok(done.into_iter().map(|(_, result)| result).collect())
}
