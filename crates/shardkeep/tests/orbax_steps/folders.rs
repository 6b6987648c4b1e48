//! Deletions, moves and copies of a step's folder.

use std::fs;
use std::path::Path;

use shardkeep::Result;
use shardkeep::engine::{
    Cause, Copier, Folder, Location, Monitor, NamedFolder, Run, State, delete_step_folder,
    empty_folder, move_folder, set_aside_in,
};

use crate::{
    FAULTS, Storage, clean_up, failing_at, files, generation, let_time_pass, save, scratch, sound,
};

const STORAGES: [Storage; 2] = [Storage::Disk, Storage::Bucket];

fn step(run: &Folder) -> NamedFolder {
    NamedFolder { parent: run.clone(), name: "1".into() }
}

fn location(path: &Path) -> Location {
    Location::new(path, &Vec::new()).unwrap()
}

/// Whether Orbax's managers list the step. One that they list must load whole.
fn is_listed(run: &Path, case: &str) -> bool {
    let state = Run::new(&location(run)).unwrap().entries(&["1".into()]).unwrap()[0].state;
    let is_finished = state == State::Committed;
    assert_eq!(generation(run), is_finished.then_some(1), "{state:?}, {case}");
    is_finished
}

/// Saves a step in `run`, and does `act` to the folder above with each fault at each operation.
/// `check` then gets that folder, the outcome and a description of the case.
fn at_every_operation(
    storage: Storage,
    prepare: impl Fn(&Path),
    act: impl Fn(&Folder) -> Result<()>,
    check: impl Fn(&Path, bool, &str),
) {
    let attempt = |at, fault| {
        let folder = scratch();
        let top = folder.path();
        let run = top.join("run");
        fs::create_dir(&run).unwrap();
        save(sound(&run, storage), storage, 1, false).unwrap();
        prepare(&run);
        let store = failing_at(top, storage, at, fault);
        let succeeded = act(&Folder::new(store.clone())).is_ok();
        let log = store.log();
        let case = format!("{storage:?}, {fault:?} at {at}, {:?}: {:?}", log.get(at), files(top));
        check(top, succeeded, &case);
        (succeeded, log)
    };
    let (succeeded, log) = attempt(usize::MAX, FAULTS[0]);
    let is_one_rename = log.iter().map(|it| it.call).eq(["move_here", "sync_folder"]);
    assert!(succeeded && (log.len() > 5 || is_one_rename));
    for (at, operation) in log.iter().enumerate() {
        // A crash at a read leaves what a crash at the last change before it does.
        let changes_nothing = ["open", "read", "list", "modified"].contains(&operation.call);
        for fault @ (_, crash) in FAULTS {
            if !(crash && changes_nothing) {
                attempt(at, fault);
            }
        }
    }
}

fn delete(top: &Folder) -> Result<()> {
    delete_step_folder(step(&top.child("run")), Cause::Retention).map(drop)
}

#[test]
fn a_deletion_leaves_the_whole_step_or_what_a_clean_up_removes() {
    for storage in STORAGES {
        let check = |top: &Path, succeeded: bool, case: &str| {
            let run = top.join("run");
            if is_listed(&run, case) {
                assert!(!succeeded, "{case}");
                clean_up(&run, storage);
                assert!(is_listed(&run, case));
                delete(&Folder::new(sound(top, storage))).unwrap();
            } else if !succeeded {
                clean_up(&run, storage);
            }
            assert!(files(top).is_empty(), "{case}");
        };
        at_every_operation(storage, |_| (), delete, check);
    }
}

#[test]
fn a_users_file_outlasts_a_deletion_and_its_clean_up() {
    for storage in STORAGES {
        let add_notes = |run: &Path| fs::write(run.join("1/notes.txt"), "mine").unwrap();
        let check = |top: &Path, _, case: &str| {
            let run = top.join("run");
            if is_listed(&run, case) {
                delete(&Folder::new(sound(top, storage))).unwrap();
            }
            clean_up(&run, storage);
            assert_eq!(files(top), [run.join("1/notes.txt")], "{case}");
        };
        at_every_operation(storage, add_notes, delete, check);
    }
}

#[test]
fn the_removal_of_a_whole_run_in_a_bucket_leaves_no_step_in_part() {
    let remove = |top: &Folder| empty_folder(&top.child("run")).map(drop);
    let check = |top: &Path, succeeded: bool, case: &str| {
        is_listed(&top.join("run"), case);
        assert!(!succeeded || files(top).is_empty(), "{case}");
    };
    at_every_operation(Storage::Bucket, |_| (), remove, check);
}

#[test]
fn a_step_that_is_moved_is_whole_in_one_place_at_least() {
    let to_trash = |top: &Folder| {
        move_folder(step(&top.child("run")), step(&top.child("trash")), Cause::Retention).map(drop)
    };
    for storage in STORAGES {
        let check = |top: &Path, succeeded: bool, case: &str| {
            let run = top.join("run");
            clean_up(&run, storage);
            if is_listed(&run, case) {
                assert!(!succeeded, "{case}");
                to_trash(&Folder::new(sound(top, storage))).unwrap();
            }
            let trash = top.join("trash");
            clean_up(&trash, storage);
            assert!(is_listed(&trash, case) && files(&run).is_empty(), "{case}");
        };
        at_every_operation(storage, |_| (), to_trash, check);
    }
}

#[test]
fn a_step_that_is_set_aside_is_whole_in_one_place_at_least() {
    let set_aside = |top: &Folder| set_aside_in(&top.child("run"), "1", "damaged").map(drop);
    for storage in STORAGES {
        let check = |top: &Path, succeeded: bool, case: &str| {
            let run = top.join("run");
            if is_listed(&run, case) {
                assert!(!succeeded, "{case}");
                return;
            }
            let aside = top.join("aside");
            fs::create_dir(&aside).unwrap();
            fs::rename(run.join("1.damaged"), aside.join("1")).unwrap();
            assert!(is_listed(&aside, case), "{case}");
        };
        at_every_operation(storage, |_| (), set_aside, check);
    }
}

/// Copies the step in `source` to the folder `copy`.
fn copy(source: &Path, top: &Folder) -> Result<()> {
    let monitor = Monitor::default();
    let copier = Copier::new(&monitor);
    copier.copy(&location(&source.join("1")), &step(&top.child("copy"))).map(drop)
}

#[test]
fn a_copy_is_whole_or_unfinished_and_then_resumes() {
    let source = scratch();
    let source = source.path();
    save(sound(source, Storage::Disk), Storage::Disk, 1, false).unwrap();
    for storage in STORAGES {
        let check = |top: &Path, succeeded: bool, case: &str| {
            let target = top.join("copy");
            assert!(is_listed(&target, case) || !succeeded, "{case}");
            copy(source, &Folder::new(sound(top, storage))).unwrap();
            assert!(is_listed(&target, case), "{case}");
            assert_eq!(files(&target).len(), files(source).len(), "{case}");
        };
        at_every_operation(storage, |_| (), |top| copy(source, top), check);
    }
}

#[test]
fn a_copy_in_our_own_format_is_whole_or_unfinished_and_then_resumes() {
    let source = scratch();
    let source = source.path();
    save(sound(source, Storage::Disk), Storage::Disk, 1, false).unwrap();
    let tree = shardkeep::load(source.join("1"), &Default::default()).unwrap();
    fs::remove_dir_all(source.join("1")).unwrap();
    shardkeep::save(source.join("1"), &tree, &Default::default()).unwrap();
    let check = |top: &Path, succeeded: bool, case: &str| {
        let target = top.join("copy");
        assert!(generation(&target).is_some() || !succeeded, "{case}");
        let_time_pass(&target);
        copy(source, &Folder::new(sound(top, Storage::Disk))).unwrap();
        assert_eq!(generation(&target), Some(1), "{case}");
        assert_eq!(files(&target).len(), files(source).len(), "{case}");
    };
    at_every_operation(Storage::Disk, |_| (), |top| copy(source, top), check);
}
