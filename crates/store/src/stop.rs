//! Tells calls that wait on a network when to give up, without a parameter on each of them.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

thread_local! {
    static CURRENT: RefCell<Stop> = RefCell::default();
}

/// The flags that stop a thread's calls on object stores. Calls on local folders always run to their end.
#[derive(Clone, Debug, Default)]
pub struct Stop {
    flags: Vec<Arc<AtomicBool>>,
    is_brief: bool,
}

impl Stop {
    /// This thread's, to hand on to the threads that work for it.
    pub fn current() -> Self {
        CURRENT.with_borrow(Self::clone)
    }

    pub fn or(mut self, flag: &Arc<AtomicBool>) -> Self {
        self.flags.push(Arc::clone(flag));
        self
    }

    /// Runs `work`, whose calls fail with `Interrupted` soon after a flag is set.
    pub fn applied<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Restore(Stop);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(std::mem::take(&mut self.0));
            }
        }
        let _restore = Restore(CURRENT.replace(self.clone()));
        work()
    }

    /// Runs the clean-up after a failure. No flag stops it, but a request gets only a few seconds.
    pub fn briefly<T>(clean_up: impl FnOnce() -> T) -> T {
        Self { flags: Vec::new(), is_brief: true }.applied(clean_up)
    }

    /// Whether a call failed because it was told to stop.
    pub fn caused(error: &io::Error) -> bool {
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(inner) => Self::caused(inner),
            None => error.kind() == ErrorKind::Interrupted && error.raw_os_error().is_none(),
        }
    }

    pub(crate) fn check() -> io::Result<()> {
        match CURRENT.with_borrow(|stop| stop.flags.iter().any(|flag| flag.load(Relaxed))) {
            true => Err(io::Error::new(ErrorKind::Interrupted, "cancelled")),
            false => Ok(()),
        }
    }

    pub(crate) fn is_brief() -> bool {
        CURRENT.with_borrow(|stop| stop.is_brief)
    }
}
