//! Saves, forced or not.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Once;

use shardkeep::engine::store::faulty::{Operation, Outcome};
use shardkeep::{Error, Result};

use crate::{
    FAULTS, Storage, clean_up, failing_at, faulty, files, generation, let_time_pass, save, scratch,
    sound,
};

/// Saves generation 2 with each fault at each operation, over generation 1 if there is an `old` one.
fn at_every_operation(storage: Storage, old: Option<u8>) {
    let folder = scratch();
    let run = &folder.path().join("run");
    let first = sound(run, storage);
    save(first.clone(), storage, 1, false).unwrap();
    let whole = files(run).len();
    // On a disk, all saves are alike until their commits, so one of them is swept from its start.
    let is_commit = |it: &Operation| it.call == "move_here";
    let start = match (storage, old) {
        (Storage::Bucket, _) | (Storage::Disk, Some(_)) => 0,
        _ => first.log().iter().position(is_commit).unwrap() - 5,
    };
    for (outcome, crash) in FAULTS {
        for at in start.. {
            fs::remove_dir_all(run).unwrap();
            fs::create_dir(run).unwrap();
            old.inspect(|&old| save(sound(run, storage), storage, old, false).unwrap());
            let store = failing_at(run, storage, at, (outcome, crash));
            let result = save(store.clone(), storage, 2, old.is_some());
            let log = store.log();
            let case =
                format!("{storage:?}, {outcome:?} at {at}, {:?}: {:?}", log.get(at), files(run));
            let found = generation(run);
            let may_be_gone = storage == Storage::DiskWithoutExchange && crash;
            let is_allowed = found == old || (found.is_none() && may_be_gone);
            assert!(found == Some(2) || (is_allowed && result.is_err()), "{case}");
            if found.is_none() && !crash {
                assert!(files(run).is_empty(), "{case}");
            }

            let_time_pass(run);
            clean_up(run, storage);
            let after = generation(run);
            assert_eq!(after, found.or(old), "{case}");
            // Orbax knows nothing of backups, and needs every file under its own name.
            if let Some(generation) = after {
                assert_eq!(fs::read(run.join("1/own/file")).unwrap(), [generation], "{case}");
                assert!(run.join("1/commit_success.txt").exists(), "{case}");
                assert!(!run.join("1/.shardkeep-old").exists(), "{case}");
            }
            // In a bucket, data that a forced save has left behind may stay until the next one.
            if storage != Storage::Bucket || old.is_none() {
                assert_eq!(files(run).len(), after.map_or(0, |_| whole), "{case}");
            }
            if crash {
                save(sound(run, storage), storage, 3, after.is_some()).unwrap();
                assert_eq!((generation(run), files(run).len()), (Some(3), whole), "{case}");
            }
            if log.len() <= at {
                assert!(at > 20 && result.is_ok(), "{case}");
                break;
            }
        }
    }
}

#[test]
fn a_fault_anywhere_leaves_nothing_or_the_checkpoint() {
    at_every_operation(Storage::Disk, None);
    at_every_operation(Storage::Bucket, None);
}

#[test]
fn a_fault_anywhere_in_a_forced_save_leaves_the_old_or_the_new_checkpoint() {
    at_every_operation(Storage::Disk, Some(1));
    at_every_operation(Storage::DiskWithoutExchange, Some(1));
}

#[test]
fn a_fault_anywhere_in_a_forced_save_in_a_bucket_leaves_the_old_or_the_new_checkpoint() {
    at_every_operation(Storage::Bucket, Some(1));
}

/// Runs `meanwhile` once, when a save of generation 2 has stored its data.
fn interrupted(run: &Path, storage: Storage, meanwhile: fn(&Path, Storage)) -> Result<()> {
    let (path, once) = (run.to_owned(), Once::new());
    let store = faulty(run, storage, move |_, operation| {
        if operation.call == "finish" && operation.file.starts_with("d/") {
            once.call_once(|| meanwhile(&path, storage));
        }
        Outcome::Succeed
    });
    save(store, storage, 2, false)
}

#[test]
fn a_running_save_is_left_alone_and_one_that_was_taken_for_dead_cannot_commit() {
    for storage in [Storage::Disk, Storage::Bucket] {
        let [alive, dead] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        interrupted(alive.path(), storage, clean_up).unwrap();
        assert_eq!(generation(alive.path()), Some(2));
        let declare_dead = |run: &Path, storage| {
            let_time_pass(run);
            clean_up(run, storage);
        };
        interrupted(dead.path(), storage, declare_dead).unwrap_err();
        assert_eq!(generation(dead.path()), None);
    }
}

#[test]
fn of_two_saves_to_one_path_only_one_commits() {
    for storage in [Storage::Disk, Storage::DiskWithoutExchange] {
        let run = tempfile::tempdir().unwrap();
        let rival = |run: &Path, storage| save(sound(run, storage), storage, 3, false).unwrap();
        let result = interrupted(run.path(), storage, rival);
        assert!(matches!(result, Err(Error::AlreadyExists(_))), "{result:?}");
        assert_eq!(
            (generation(run.path()), fs::read_dir(run.path()).unwrap().count()),
            (Some(3), 1)
        );
    }
}

#[test]
fn in_a_bucket_a_save_takes_over_from_one_on_another_host_only() {
    let run = tempfile::tempdir().unwrap();
    let rivals = |run: &Path, storage| {
        let refused = save(sound(run, storage), storage, 3, false);
        assert!(matches!(refused, Err(Error::AlreadyExists(_))), "{refused:?}");
        let is_marker = |path: &PathBuf| path.extension() == Some("pending".as_ref());
        let marker = files(run).into_iter().find(is_marker).unwrap();
        let id = marker.file_name().unwrap().to_str().unwrap().split('-').next().unwrap();
        fs::rename(&marker, marker.with_file_name(format!("{id}-{:016x}-1.pending", 7))).unwrap();
        save(sound(run, storage), storage, 3, false).unwrap();
    };
    interrupted(run.path(), Storage::Bucket, rivals).unwrap_err();
    assert_eq!(generation(run.path()), Some(3));
}

#[test]
fn in_a_bucket_a_save_that_stalls_in_its_commit_cannot_harm_one_that_took_over() {
    let run = tempfile::tempdir().unwrap();
    let (path, once) = (run.path().to_owned(), Once::new());
    let store = faulty(run.path(), Storage::Bucket, move |_, operation| {
        if operation.file == "manifest.ocdbt" {
            once.call_once(|| {
                let_time_pass(&path);
                save(sound(&path, Storage::Bucket), Storage::Bucket, 3, false).unwrap();
            });
        }
        Outcome::Succeed
    });
    save(store, Storage::Bucket, 2, false).unwrap_err();
    assert_eq!(generation(run.path()), Some(3));
}
