//! Turns the process's exit status from 0 into 1 while a failed save has not been reported.
//!
//! Python's own exit hooks can neither read the status nor change it, except by ending the process
//! before the other hooks have run and files are flushed. The C library's hooks run after all that.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use pyo3::prelude::*;

const MESSAGE: &str = "shardkeep: a save failed in the background, and the program never asked for \
    its outcome, so it does not exit with status 0. The logger \"shardkeep\" has logged the error.\n";

/// The id of the process that must not exit with 0, or 0 for none. So a forked child is not affected.
static FAILED_PROCESS: AtomicU32 = AtomicU32::new(0);
static HAS_HOOK: AtomicBool = AtomicBool::new(false);

#[pyfunction]
pub fn set_failure_at_exit(has_failed: bool) {
    FAILED_PROCESS.store(if has_failed { std::process::id() } else { 0 }, Ordering::SeqCst);
    if has_failed && !HAS_HOOK.swap(true, Ordering::SeqCst) {
        register_hook();
    }
}

/// Returns whether this process has a failure, after saying so on standard error.
fn report_failure() -> bool {
    let has_failed = FAILED_PROCESS.load(Ordering::SeqCst) == std::process::id();
    if has_failed {
        // The status says it too, if standard error is closed.
        let _ = std::io::stderr().write_all(MESSAGE.as_bytes());
    }
    has_failed
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn register_hook() {
    unsafe extern "C" {
        fn on_exit(hook: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        fn exit(status: c_int) -> !;
    }

    extern "C" fn hook(status: c_int, _: *mut c_void) {
        // The parent sees only the lowest byte.
        if status & 0xff == 0 && report_failure() {
            // SAFETY: glibc lets a hook call `exit`. It runs the other hooks, and takes the new status.
            unsafe { exit(1) }
        }
    }

    // SAFETY: Python never unloads an extension module, so `hook` exists until the process ends.
    unsafe { on_exit(hook, std::ptr::null_mut()) };
}

/// Other C libraries do not tell a hook the status, so there any status becomes 1.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn register_hook() {
    unsafe extern "C" {
        fn atexit(hook: extern "C" fn()) -> c_int;
        fn fflush(stream: *mut c_void) -> c_int;
        fn _exit(status: c_int) -> !;
    }

    extern "C" fn hook() {
        if report_failure() {
            // SAFETY: A null stream stands for all streams, and `_exit` may be called at any time.
            unsafe {
                fflush(std::ptr::null_mut());
                _exit(1)
            }
        }
    }

    // SAFETY: Python never unloads an extension module, so `hook` exists until the process ends.
    unsafe { atexit(hook) };
}
