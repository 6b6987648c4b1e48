//! The habits of NFS, of network shares on macOS, and of mounts of buckets.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use shardkeep::engine::array::Buffer;
use shardkeep::engine::store::{Features, LocalStore, Store};
use shardkeep::engine::{Location, delete, reclaim};

use crate::calls::Feature::{ExclusiveRename, HardLinks};
use crate::calls::{Call, FUSE_MOUNT, Outcome, lacking, watching};
use crate::disk::paths;
use crate::scenarios::{SCENARIOS, Scenario, WRITERS, generation, save};
use crate::{Bench, everywhere};

fn all_scenarios() -> impl Iterator<Item = Scenario> {
    SCENARIOS.into_iter().chain(WRITERS)
}

/// An empty folder that seems to be on a FUSE mount.
fn fuse_mount(bench: &Bench) -> PathBuf {
    let mount = bench.empty_root().join(FUSE_MOUNT);
    fs::create_dir(&mount).unwrap();
    mount
}

/// Runs `work` under `judge`, and returns the calls that it made.
fn recorded<T>(
    folder: &Path,
    judge: impl Fn(&Call) -> Outcome + Send + 'static,
    work: impl FnOnce() -> T,
) -> (T, Vec<Call>) {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let recorder = Arc::clone(&calls);
    let record = move |call: &Call| {
        recorder.lock().unwrap().push(Call { path: call.path.clone(), ..*call });
        judge(call)
    };
    let result = watching(folder, record, work);
    (result, std::mem::take(&mut calls.lock().unwrap()))
}

/// Fails unless gcsfuse could stream each file: in order, with no truncation and no sync midway.
fn assert_streamed(calls: &[Call], what: &str) {
    let mut ends = HashMap::new();
    for call in calls {
        let end = ends.entry(&call.path).or_insert(Some(0));
        match call.name {
            "write" => {
                assert!(end.is_some() && call.offset.or(*end) == *end, "{what}: {call:?}");
                *end = end.map(|end| end + call.length as u64);
            }
            "truncate" => assert_eq!(*end, Some(0), "{what}: {call:?}"),
            "sync" => *end = None,
            _ => {}
        }
    }
    assert!(calls.iter().any(|call| call.offset.is_some()), "{what}");
}

#[test]
fn every_writer_streams_its_files_to_a_fuse_mount() {
    let bench = Bench::new();
    for scenario in all_scenarios() {
        let mount = fuse_mount(&bench);
        (scenario.prepare)(&mount, bench.0.path()).unwrap();
        let act = || (scenario.act)(&mount, bench.0.path());
        let (result, calls) = recorded(&mount, |_| Outcome::Done, act);
        result.unwrap();
        assert_streamed(&calls, scenario.name);
        let found: Vec<_> =
            scenario.paths.iter().map(|path| generation(&mount.join(path)).unwrap()).collect();
        assert_eq!(Some(&&found[..]), scenario.states.last(), "{}", scenario.name);
        assert!(paths(&mount).iter().all(|path| path.extension() != Some("partial".as_ref())));
    }
}

#[test]
fn appends_from_many_threads_reach_a_fuse_mount_in_order() {
    let bench = Bench::new();
    let mount = fuse_mount(&bench);
    let writer = LocalStore::new(mount.clone(), Features::default()).create("pack", 0).unwrap();
    // Together they pass the size at which a file on a disk is synced.
    let piece = Buffer::paged(256 << 10).unwrap();
    let append = || (0..34).for_each(|_| assert!(writer.append(&piece).is_ok()));
    let work = || std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(append))));
    assert_streamed(&recorded(&mount, |_| Outcome::Done, work).1, "a pack");
}

#[test]
fn a_mount_that_cannot_commit_is_refused_before_any_data_is_written() {
    let bench = Bench::new();
    // Mountpoint for S3 refuses both. A conversion to one file has no marker to reopen.
    for (refused, errno) in [("rename", libc::ENOSYS), ("reopen", libc::EPERM)] {
        let is_new = |scenario: &Scenario| scenario.states[0] == [None];
        let has_marker = |scenario: &Scenario| {
            scenario.paths == ["run/1"] && WRITERS.iter().all(|other| other.name != scenario.name)
        };
        for scenario in
            all_scenarios().filter(|s| is_new(s) && (refused == "rename" || has_marker(s)))
        {
            let mount = fuse_mount(&bench);
            let judge = move |call: &Call| {
                if call.name == refused { Outcome::Failed(errno) } else { Outcome::Done }
            };
            let (result, calls) =
                recorded(&mount, judge, || (scenario.act)(&mount, bench.0.path()));
            let message = result.unwrap_err().to_string();
            assert!(message.contains("use the bucket's own URL: s3://"), "{message}");
            assert!(calls.iter().all(|call| call.name != "write"), "{}", scenario.name);
            assert!(paths(&mount).iter().all(|path| path.is_dir()), "{}", scenario.name);
        }
    }
}

#[test]
fn a_fuse_mount_that_caches_the_old_root_until_a_listing_loads_the_new_one() {
    let bench = Bench::new();
    let folder = fuse_mount(&bench).join("step");
    let root = folder.join("root.shardkeep");
    save(&folder, 1, None).unwrap();
    let old = fs::read(&root).unwrap();
    save(&folder, 2, None).unwrap();
    let new = fs::read(&root).unwrap();
    fs::write(&root, old).unwrap();
    let judge = move |call: &Call| {
        if call.name == "list" {
            fs::write(&root, &new).unwrap();
        }
        Outcome::Done
    };
    assert_eq!(watching(&folder, judge, || generation(&folder)).unwrap(), Some(2));
}

/// NFS has no exclusive rename. A request that it sends twice meets its own success.
#[test]
fn a_rename_or_link_that_took_effect_is_no_failure() {
    let judge = |_, call: &Call| match call.name {
        "rename" => (Outcome::FailedAfter(libc::ENOENT), true),
        "link" if call.path.extension() != Some("pack".as_ref()) => {
            (Outcome::FailedAfter(libc::EEXIST), true)
        }
        _ => (Outcome::Done, true),
    };
    everywhere(&[&[ExclusiveRename], &[ExclusiveRename, HardLinks]], |bench, scenario| {
        let trace = bench.run(scenario, false, judge);
        assert!(trace.is_ok, "{}", scenario.name);
        bench.check_trace(scenario, &trace)
    });
    let bench = Bench::new();
    for scenario in &WRITERS {
        assert!(lacking(&[ExclusiveRename], || bench.run(scenario, false, judge).is_ok));
        bench.state(scenario, &scenario.states[1..], false).unwrap();
    }
}

/// The store makes its plain `fsync` without the C library, so only the full sync is refused here.
#[test]
fn a_share_that_refuses_a_full_sync_gets_a_plain_one() {
    let bench = Bench::new();
    let judge = |_, call: &Call| match call.name {
        "sync" => (Outcome::Failed(libc::ENOTSUP), true),
        _ => (Outcome::Done, true),
    };
    for scenario in all_scenarios() {
        assert!(bench.run(&scenario, false, judge).is_ok, "{}", scenario.name);
        let last = &scenario.states[scenario.states.len() - 1..];
        bench.state(&scenario, last, false).unwrap();
    }
}

/// NFS renames a deleted file that is still open, and removes it when it is closed.
#[test]
fn a_folder_that_outlives_its_checkpoint_on_nfs_is_removed_later() {
    let bench = Bench::new();
    let folder = bench.empty_root().join("step");
    save(&folder, 1, None).unwrap();
    let (store, held) =
        (Location::new(&folder, &Vec::new()).unwrap().folder().unwrap(), ".nfs00a1");
    store.put(held, b"still open").unwrap();
    delete(&store).unwrap();
    assert!(!reclaim(&store).unwrap() && generation(&folder).unwrap().is_none());
    store.remove(held).unwrap();
    reclaim(&store).unwrap();
    assert!(!folder.exists());
}
