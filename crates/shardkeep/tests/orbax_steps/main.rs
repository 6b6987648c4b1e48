//! Steps in Orbax's format under a fault at every operation, on a file system and as in a bucket.
#![allow(clippy::unwrap_used, clippy::panic)]

mod folders;
#[path = "../support/orbax.rs"]
mod orbax;
mod saves;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use shardkeep::engine::store::faulty::{FaultyStore, Operation, Outcome};
use shardkeep::engine::store::{Features, LocalStore};
use shardkeep::engine::{Cleanup, Folder, Placement};
use shardkeep::{Array, Error, LoadOptions, Result, Tree, Value};

/// A fault, and whether it is a crash, after which every operation fails.
const FAULTS: [(Outcome, bool); 2] = [(Outcome::Fail, false), (Outcome::FailAfter, true)];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Storage {
    Disk,
    /// As NFS is.
    DiskWithoutExchange,
    Bucket,
}

/// The folder `run`, in which the checkpoint is called `1`.
fn faulty(
    run: &Path,
    storage: Storage,
    judge: impl Fn(usize, &Operation) -> Outcome + Send + Sync + 'static,
) -> FaultyStore {
    let features = Features {
        exclusive_rename: storage != Storage::DiskWithoutExchange,
        ..Features::default()
    };
    let store = FaultyStore::new(LocalStore::new(run.to_owned(), features), judge);
    if storage == Storage::Bucket { store.posing_as_bucket() } else { store }
}

fn sound(run: &Path, storage: Storage) -> FaultyStore {
    faulty(run, storage, |_, _| Outcome::Succeed)
}

fn save(run: FaultyStore, storage: Storage, generation: u8, force: bool) -> Result<()> {
    let run = Folder::new(run);
    let placement = match storage {
        Storage::Bucket => Placement::InPlace(run.child("1")),
        _ => Placement::Beside(run, "1".into()),
    };
    orbax::save(placement, &[("a", vec![generation; 5000]), ("b", vec![generation])], force)
}

/// The generation that loads whole, or `None` if no checkpoint is there.
fn generation(run: &Path) -> Option<u8> {
    let loaded = match shardkeep::load(run.join("1"), &LoadOptions::default()) {
        Err(Error::NotFound(_)) => return None,
        result => result.unwrap_or_else(|error| panic!("{error}: {:?}", files(run))),
    };
    let leaf =
        |name| loaded.get("state")?.get(name).and_then(Tree::as_array).and_then(Array::bytes);
    let found = leaf("b").unwrap()[0];
    assert_eq!(leaf("a").unwrap(), [found; 5000]);
    match loaded.get("own").and_then(|item| item.get("file")) {
        Some(Tree::Value(Value::Bytes(bytes))) => assert_eq!(bytes[..], [found]),
        file => assert_eq!(file.and_then(Tree::as_array).and_then(Array::bytes).unwrap(), [found]),
    }
    Some(found)
}

fn entries(path: &Path) -> Vec<PathBuf> {
    let inside = fs::read_dir(path).into_iter().flatten().map(|entry| entry.unwrap().path());
    inside.flat_map(|path| [entries(&path), vec![path]].concat()).collect()
}

fn files(path: &Path) -> Vec<PathBuf> {
    entries(path).into_iter().filter(|path| path.is_file()).collect()
}

/// Makes every unfinished save look as if it had been silent for long.
fn let_time_pass(run: &Path) {
    for path in entries(run).iter().filter(|path| path.extension() == Some("pending".as_ref())) {
        File::open(path).unwrap().set_modified(UNIX_EPOCH).unwrap();
    }
}

fn clean_up(run: &Path, storage: Storage) {
    let store = Folder::new(sound(run, storage));
    Cleanup::plan(&store.child("1")).and_then(|plan| plan.run()).unwrap();
    Cleanup::plan(&store).and_then(|plan| plan.run()).unwrap();
}

/// Thousands of syncs cost nothing in memory.
fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

/// As [`faulty`], with one of the [`FAULTS`] at the operation of this number.
fn failing_at(run: &Path, storage: Storage, at: usize, fault: (Outcome, bool)) -> FaultyStore {
    let (outcome, crash) = fault;
    faulty(run, storage, move |number, _| match number {
        _ if number == at => outcome,
        _ if number > at && crash => Outcome::Fail,
        _ => Outcome::Succeed,
    })
}
