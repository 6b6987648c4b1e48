//! Lets a background save give way to training, until someone waits for it.
//!
//! Without privileges, a thread can lower its priority and never raise it again. So a worker keeps
//! its own, and hands its steps to a second thread for as long as they should yield.

use std::panic;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use shardkeep_store::Stop;
use shardkeep_store::sync::ProcessLocal;

use crate::Result;

/// Beside a busy thread of the usual priority, this leaves a tenth of a core. So a save that nobody
/// waits for still ends.
#[cfg(target_os = "linux")]
const NICENESS: i32 = 10;

static URGENCIES: ProcessLocal<AtomicUsize> = ProcessLocal::new();

/// While one exists, no work of this process yields.
pub struct Urgency(&'static AtomicUsize);

impl Urgency {
    pub fn begin() -> Self {
        let count = URGENCIES.get();
        count.fetch_add(1, Relaxed);
        Self(count)
    }

    pub(super) fn exists() -> bool {
        URGENCIES.get().load(Relaxed) > 0
    }
}

impl Drop for Urgency {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// Calls `step` until it returns false, at a low priority whenever `should_yield` holds.
pub(super) fn repeat(
    should_yield: impl Fn() -> bool + Sync,
    mut step: impl FnMut() -> Result<bool> + Send,
) -> Result<()> {
    loop {
        let yielded = should_yield().then(|| while_yielding(&should_yield, &mut step)).flatten();
        if !yielded.unwrap_or_else(&mut step)? {
            return Ok(());
        }
    }
}

/// Returns whether steps are left, or `None` if no thread could start.
fn while_yielding(
    should_yield: &(impl Fn() -> bool + Sync),
    step: &mut (impl FnMut() -> Result<bool> + Send),
) -> Option<Result<bool>> {
    let stop = Stop::current();
    let steps = || {
        lower_this_thread();
        while should_yield() {
            if !step()? {
                return Ok(false);
            }
        }
        Ok(true)
    };
    thread::scope(|scope| {
        let builder = thread::Builder::new().name("sk-background".into());
        let thread = builder.spawn_scoped(scope, || stop.applied(steps)).ok()?;
        Some(thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload)))
    })
}

/// Only Linux keeps a niceness for each thread. Elsewhere the call would slow the whole process.
fn lower_this_thread() {
    #[cfg(target_os = "linux")]
    if let Err(error) = rustix::process::nice(NICENESS) {
        tracing::debug!("a background save cannot lower its priority: {error}");
    }
}

#[cfg(target_os = "linux")]
#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;
    use crate::runtime::Monitor;

    fn niceness() -> i32 {
        rustix::process::getpriority_process(None).unwrap()
    }

    #[test]
    fn steps_yield_only_in_the_background_and_while_nothing_is_urgent() {
        let usual = niceness();
        let low = (usual + NICENESS).min(19);
        let monitor = Monitor::default();
        let mut urgency = None;
        let mut seen = Vec::new();
        let step = || {
            seen.push(niceness());
            match seen.len() {
                1 => monitor.send_to_background(),
                3 => urgency = Some(Urgency::begin()),
                5 => drop(urgency.take()),
                _ => {}
            }
            Ok(seen.len() < 6)
        };
        repeat(|| monitor.should_yield(), step).unwrap();
        assert_eq!(seen, [usual, low, low, usual, usual, low]);
        assert_eq!(niceness(), usual);
    }

    #[test]
    fn the_error_of_a_step_that_yields_comes_back() {
        assert!(matches!(repeat(|| true, || Err(Error::Cancelled)), Err(Error::Cancelled)));
    }
}
