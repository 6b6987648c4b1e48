//! A static value that a forked child does not inherit.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

/// A `T` that each process makes for itself on first use.
///
/// No lock guards it, since a fork could copy one while it is held. What a parent had is never
/// dropped in the child: its threads are not there, and its sockets are still its own.
#[derive(Default)]
pub struct ProcessLocal<T> {
    current: AtomicPtr<Owned<T>>,
    /// Threads share the `T`, so this is `Sync` only if that is.
    shared: PhantomData<T>,
}

struct Owned<T> {
    pid: u32,
    value: T,
}

impl<T: Default> ProcessLocal<T> {
    pub const fn new() -> Self {
        Self { current: AtomicPtr::new(std::ptr::null_mut()), shared: PhantomData }
    }

    pub fn get(&self) -> &T {
        let pid = std::process::id();
        loop {
            let seen = self.current.load(Acquire);
            // SAFETY: it is null, or comes from a box that is never freed.
            if let Some(owned) = unsafe { seen.as_ref() }.filter(|owned| owned.pid == pid) {
                return &owned.value;
            }
            let fresh = Box::into_raw(Box::new(Owned { pid, value: T::default() }));
            let _ = self.current.compare_exchange(seen, fresh, AcqRel, Acquire);
        }
    }
}
