//! Each fallback, and each clean-up that fails, is logged.

use std::sync::Mutex;

use shardkeep::engine::{LogSink, Severity, log_to};

use crate::Bench;
use crate::calls::Feature::{DirectIo, ExclusiveRename, HardLinks, Preallocation};
use crate::calls::{Call, Outcome, lacking};
use crate::scenarios::{OVERWRITE, SAVE};

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Collector;

impl LogSink for Collector {
    fn wants(&self, _: Severity) -> bool {
        true
    }

    fn write(&self, _: Severity, line: String) {
        LINES.lock().unwrap().push(line);
    }
}

#[test]
fn fallbacks_and_failed_clean_ups_are_logged() {
    log_to(Collector);
    let bench = Bench::new();
    // Other tests log meanwhile, about folders of their own.
    let assert_logged = |words: &str| {
        let (lines, root) = (LINES.lock().unwrap().clone(), bench.root().display().to_string());
        assert!(lines.iter().any(|line| line.contains(words) && line.contains(&root)), "{words}");
    };
    let save = || assert!(bench.run(&SAVE, false, |_, _| (Outcome::Done, true)).is_ok);
    lacking(&[ExclusiveRename, HardLinks], save);
    assert_logged("so a hard link is tried");
    assert_logged("so a plain rename is used");
    // A folder in memory gets neither direct I/O nor preallocation.
    let is_in_memory = rustix::fs::statfs(bench.root()).unwrap().f_type == libc::TMPFS_MAGIC;
    if !is_in_memory {
        lacking(&[DirectIo], save);
        assert_logged("so the page cache is used");
        lacking(&[Preallocation], save);
        assert_logged("cannot be preallocated");
    }
    let judge = |_, call: &Call| match call.name {
        "unlink" => (Outcome::Failed(libc::EIO), true),
        _ => (Outcome::Done, true),
    };
    assert!(bench.run(&OVERWRITE, false, judge).is_ok);
    assert_logged("left for a later clean-up");
}
