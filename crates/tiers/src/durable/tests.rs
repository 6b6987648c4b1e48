//! Copies and deletions on a store that fails.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use shardkeep::engine::is_commit_marker;
use shardkeep::engine::store::faulty::{FaultyStore, Operation, Outcome};
use shardkeep::engine::store::{Features, LocalStore};

use super::*;

type Contents = BTreeMap<String, Vec<u8>>;

const ORBAX: [&str; 5] = [
    "commit_success.txt",
    "_CHECKPOINT_METADATA",
    "state/_METADATA",
    "state/manifest.ocdbt",
    "state/d/0a",
];

const OLD_PACK: &str = "0000000000000000000000000000000a-p0-0.pack";
const NEW_PACK: &str = "0000000000000000000000000000000b-p0-0.pack";

fn contents(names: &[&str], fill: u8) -> Contents {
    names.iter().map(|name| (name.to_string(), vec![fill; 5000])).collect()
}

/// In memory if it can be, as these tests sync thousands of times.
fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

fn local(folder: &Path) -> LocalStore {
    LocalStore::new(folder.into(), Features::default())
}

fn write(folder: &Path, contents: &Contents) {
    for (name, bytes) in contents {
        fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
        fs::write(folder.join(name), bytes).unwrap();
    }
}

fn read(folder: &Path) -> Contents {
    let files = Inventory::list(&Folder::new(local(folder))).unwrap().files.into_iter();
    files.map(|file| (file.name.clone(), fs::read(folder.join(file.name)).unwrap())).collect()
}

fn tier(
    folder: &Path,
    judge: impl Fn(usize, &Operation) -> Outcome + Send + Sync + 'static,
) -> Durable {
    let root = Folder::new(FaultyStore::new(local(folder), judge));
    Durable { location: Location::new(folder, &Vec::new()).unwrap(), root }
}

fn key() -> Key {
    Key { execution: "run".into(), step: 1 }
}

fn publish(durable: &Durable, source: &Path, is_ours: bool) -> Result<()> {
    let source = Folder::new(local(source));
    let monitor = Monitor::default();
    durable.publish(&key(), (&source, &Inventory::list(&source)?), is_ours, &monitor, || Ok(()))
}

/// Takes the step from `old` to `new`, with a crash at each operation in turn, and then again.
fn crash_everywhere(old: &Contents, new: &Contents) {
    let source = scratch();
    write(source.path(), new);
    let change = |durable: &Durable| match new.is_empty() {
        true => durable.remove(&key()),
        false => publish(durable, source.path(), !old.is_empty()),
    };
    for crash in 0.. {
        let folder = scratch();
        let step = folder.path().join("run/1");
        write(&step, old);
        let outcome =
            move |n, _: &Operation| if n < crash { Outcome::Succeed } else { Outcome::Fail };
        let has_ended = change(&tier(folder.path(), outcome)).is_ok();

        let healthy = tier(folder.path(), |_, _| Outcome::Succeed);
        let left = read(&step);
        let is_there = |all: &Contents| {
            !all.is_empty() && all.iter().all(|(name, bytes)| left.get(name) == Some(bytes))
        };
        let is_whole = is_there(old) || is_there(new);
        let is_committed = left.keys().any(|name| is_commit_marker(name));
        let is_disowned = !is_committed && healthy.is_marked(&key()).unwrap();
        assert!(is_whole || is_disowned || left.is_empty(), "crash at {crash}");
        assert!(is_whole || !(old.contains_key(ROOT) && new.contains_key(ROOT)));

        change(&healthy).unwrap();
        assert!(read(&step) == *new, "crash at {crash}");
        assert_eq!(read(folder.path()).len(), new.len(), "crash at {crash}");
        if has_ended {
            return;
        }
    }
}

#[test]
fn a_crash_at_any_operation_leaves_nothing_that_passes_for_a_whole_step() {
    let none = Contents::new();
    let zarr = contents(&["w/.zarray", "w/0", "b/.zarray"], 1);
    crash_everywhere(&none, &contents(&ORBAX, 1));
    crash_everywhere(&contents(&ORBAX[..3], 1), &contents(&ORBAX[..3], 2));
    crash_everywhere(&contents(&ORBAX, 1), &none);
    crash_everywhere(&none, &zarr);
    crash_everywhere(&zarr, &none);
    crash_everywhere(&contents(&[ROOT, OLD_PACK], 1), &contents(&[ROOT, NEW_PACK], 2));
}

#[test]
fn data_goes_first_and_the_commit_marker_last() {
    let [source, folder] = [scratch(), scratch()];
    write(source.path(), &contents(&ORBAX, 1));
    let root = FaultyStore::new(local(folder.path()), |_, _| Outcome::Succeed);
    let durable =
        Durable { root: Folder::new(root.clone()), ..tier(folder.path(), |_, _| Outcome::Succeed) };
    publish(&durable, source.path(), false).unwrap();
    let staged = root.log().into_iter().filter(|operation| operation.call == "stage");
    assert_eq!(staged.map(|operation| operation.file).rev().collect::<Vec<_>>(), ORBAX);
}

#[test]
fn a_file_that_reads_back_wrong_stops_the_copy() {
    let [source, folder] = [scratch(), scratch()];
    write(source.path(), &contents(&[ROOT, OLD_PACK], 1));
    let pack = folder.path().join("run/1").join(OLD_PACK);
    let rot = move |_, operation: &Operation| {
        if operation.call == "open" && pack.exists() {
            fs::write(&pack, [2; 5000]).unwrap();
        }
        Outcome::Succeed
    };
    let error = publish(&tier(folder.path(), rot), source.path(), false).unwrap_err();
    assert!(error.to_string().contains("reads back with other bytes"), "{error}");
    assert!(read(&folder.path().join("run/1")).is_empty());
}

#[test]
fn a_copy_keeps_its_mark_until_it_is_on_record() {
    let (source, folder) = (scratch(), scratch());
    write(source.path(), &contents(&ORBAX, 1));
    let source = Folder::new(local(source.path()));
    let files = Inventory::list(&source).unwrap();
    let durable = tier(folder.path(), |_, _| Outcome::Succeed);
    let killed = || Err(shardkeep::Error::Cancelled);
    durable.publish(&key(), (&source, &files), false, &Monitor::default(), killed).unwrap_err();
    assert!(durable.holds(&key(), &files).unwrap());
    assert!(durable.is_marked(&key()).unwrap());
}
