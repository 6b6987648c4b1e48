//! Passes the engine's events to the `shardkeep` logger.
//!
//! Engine threads never touch Python. They queue lines, and the Python threads that wait for the
//! engine log them. The queue is a list without a lock, which a forked child could inherit as held.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicUsize};
use std::{process, ptr};

use pyo3::prelude::*;
use shardkeep::engine::{LogSink, Severity, log_to};

/// Python's levels.
const DEBUG: u8 = 10;
const INFO: u8 = 20;
const WARNING: u8 = 30;
/// Lines beyond this many, other than warnings, are dropped and counted.
const MOST_QUEUED: usize = 10_000;

/// The lowest level that the logger took when it was last asked. Warnings are always queued.
static THRESHOLD: AtomicU8 = AtomicU8::new(WARNING);
static IS_SUBSCRIBED: AtomicBool = AtomicBool::new(false);
/// Null, or the newest of a list of leaked boxes.
static NEWEST: AtomicPtr<Line> = AtomicPtr::new(ptr::null_mut());
/// Lines that were offered since the queue was last emptied.
static OFFERED: AtomicUsize = AtomicUsize::new(0);

struct Line {
    level: u8,
    text: String,
    /// A forked child must not repeat its parent's lines.
    process: u32,
    older: *mut Line,
}

struct Queue;

fn level(severity: Severity) -> u8 {
    match severity {
        Severity::Detail => DEBUG,
        Severity::Note => INFO,
        Severity::Warning => WARNING,
    }
}

impl LogSink for Queue {
    fn wants(&self, severity: Severity) -> bool {
        level(severity) >= THRESHOLD.load(Relaxed)
    }

    fn write(&self, severity: Severity, text: String) {
        if severity == Severity::Warning || OFFERED.fetch_add(1, Relaxed) < MOST_QUEUED {
            push(level(severity), text);
        }
    }
}

fn push(level: u8, text: String) {
    let process = process::id();
    let line = Box::into_raw(Box::new(Line { level, text, process, older: ptr::null_mut() }));
    let _ = NEWEST.fetch_update(Release, Relaxed, |older| {
        // SAFETY: no other thread can reach `line` until this update has succeeded.
        unsafe { (*line).older = older };
        Some(line)
    });
}

/// Empties the queue, and returns this process's lines with their levels, oldest first.
fn take_lines() -> Vec<(u8, String)> {
    let mut next = NEWEST.swap(ptr::null_mut(), Acquire);
    let mut lines = Vec::new();
    while !next.is_null() {
        // SAFETY: `push` leaked this box, and the swap gave the whole list to this thread alone.
        let line = unsafe { Box::from_raw(next) };
        next = line.older;
        if line.process == process::id() {
            lines.push((line.level, line.text));
        }
    }
    lines.reverse();
    let dropped = OFFERED.swap(0, Relaxed).saturating_sub(MOST_QUEUED);
    if dropped > 0 {
        lines.push((INFO, format!("{dropped} events came too fast to be logged")));
    }
    lines
}

/// Logs what is queued, and notes the logger's level for the events to come. Call it before, during
/// and after a wait for the engine. It runs Python code, so it may raise what a signal handler does.
pub fn forward(py: Python<'_>) -> PyResult<()> {
    // While the interpreter exits, nothing can be imported.
    let Ok(errors) = py.import("shardkeep._errors") else { return Ok(()) };
    // `getLogger` and `isEnabledFor` take the lock of all loggers, which Ctrl-C could leave held.
    let logger = errors.getattr("log")?;
    let lowest: i64 = logger.call_method0("getEffectiveLevel")?.extract()?;
    let threshold =
        [DEBUG, INFO].into_iter().find(|&level| lowest <= level.into()).unwrap_or(WARNING);
    THRESHOLD.store(threshold, Relaxed);
    // This thread holds the GIL, so no fork can come in between.
    if !IS_SUBSCRIBED.swap(true, Relaxed) {
        log_to(Queue);
    }
    take_lines().into_iter().try_for_each(|line| logger.call_method1("log", line).map(drop))
}
