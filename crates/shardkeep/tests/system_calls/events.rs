//! Each fallback, and each clean-up that fails, is logged, at a level that is hidden by default.

use std::fmt::Debug;
use std::sync::Mutex;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::Bench;
use crate::calls::Feature::{DirectIo, ExclusiveRename, HardLinks, Preallocation};
use crate::calls::{Call, Outcome, lacking};
use crate::scenarios::{OVERWRITE, SAVE};

static EVENTS: Mutex<Vec<(Level, String)>> = Mutex::new(Vec::new());

struct Collector;

impl Subscriber for Collector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &Field, value: &dyn Debug| {
            let entry = (*event.metadata().level(), format!("{value:?}"));
            EVENTS.lock().unwrap().push(entry);
        });
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn fallbacks_and_failed_clean_ups_are_logged() {
    tracing::subscriber::set_global_default(Collector).unwrap();
    let bench = Bench::new();
    // Other tests log meanwhile, about folders of their own.
    let assert_logged = |words: &str| {
        let (events, root) = (EVENTS.lock().unwrap().clone(), bench.root().display().to_string());
        let found = events.iter().find(|(_, text)| text.contains(words) && text.contains(&root));
        assert!(matches!(found, Some((Level::DEBUG | Level::INFO, _))), "{words}: {found:?}");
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
