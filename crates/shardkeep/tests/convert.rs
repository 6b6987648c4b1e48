//! Conversion under a fault at every operation of its source and of its target.
#![allow(clippy::unwrap_used, clippy::panic)]

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use shardkeep::engine::store::faulty::{FaultyStore, Operation, Outcome};
use shardkeep::engine::store::{Features, LocalStore};
use shardkeep::engine::{Cleanup, ConvertTarget, Folder, Location, Monitor, Source, convert_to};
use shardkeep::{Array, ConvertOptions, DType, Error, Format, LoadOptions, SaveOptions, Tree};
use tempfile::TempDir;

const FILE: &str = "weights.safetensors";
/// The first takes two batches under the smallest memory limit.
const ARRAYS: [(&str, usize); 3] = [("a", 1_100_000), ("b", 1000), ("c", 10)];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Native,
    Orbax,
    File,
    Folder,
    Shards,
}
const KINDS: [Kind; 5] = [Kind::Native, Kind::Orbax, Kind::File, Kind::Folder, Kind::Shards];

/// Two generations of a checkpoint to convert, and a place for targets.
struct Bench(TempDir);

impl Bench {
    fn new() -> Self {
        let bench = Self(tempfile::tempdir().unwrap());
        for generation in [1, 2] {
            let array = |(name, length)| {
                let array = Array::new(DType::UInt8, &[length], vec![generation; length]);
                (name, Tree::Array(array.unwrap()))
            };
            let tree = Tree::dict(ARRAYS.map(array));
            shardkeep::save(bench.source(generation), &tree, &SaveOptions::default()).unwrap();
        }
        bench
    }

    fn source(&self, generation: u8) -> PathBuf {
        self.0.path().join(generation.to_string())
    }

    fn fresh_target(&self) -> PathBuf {
        let target = self.0.path().join("target");
        let _ = fs::remove_dir_all(&target);
        target
    }

    fn convert(
        &self,
        generation: u8,
        folder: Folder,
        kind: Kind,
        overwrite: bool,
    ) -> shardkeep::Result<()> {
        convert(local(&self.source(generation)), folder, kind, overwrite, &Monitor::default())
    }
}

fn convert(
    source: Folder,
    folder: Folder,
    kind: Kind,
    overwrite: bool,
    monitor: &Monitor,
) -> shardkeep::Result<()> {
    let mut options = ConvertOptions::default();
    options.to = match kind {
        Kind::Native => Format::Shardkeep,
        Kind::Orbax => Format::Orbax,
        _ => Format::Safetensors,
    };
    options.max_shard_size = (kind == Kind::Shards).then_some(2000);
    (options.overwrite, options.memory_limit) = (overwrite, Some(1));
    let location = Location::new(folder.location(), &Vec::new())?;
    let target =
        ConvertTarget { location, folder, file: (kind == Kind::File).then(|| FILE.into()) };
    convert_to(&Source::in_store(source.read_only())?, target, &options, monitor).map(drop)
}

fn local(path: &Path) -> Folder {
    Folder::new(LocalStore::new(path.to_owned(), Features::default()))
}

fn faulty(
    path: &Path,
    judge: impl Fn(usize, &Operation) -> Outcome + Send + Sync + 'static,
) -> FaultyStore {
    FaultyStore::new(LocalStore::new(path.to_owned(), Features::default()), judge)
}

/// The generation that loads whole, or `None` if no checkpoint is there.
fn generation(folder: &Path, kind: Kind) -> Option<u8> {
    let path = if kind == Kind::File { folder.join(FILE) } else { folder.to_owned() };
    let loaded = match shardkeep::load(path, &LoadOptions::default()) {
        Err(Error::NotFound(_)) => return None,
        result => result.unwrap_or_else(|error| panic!("{error}: {:?}", files(folder))),
    };
    let leaf = |name| loaded.get(name).and_then(Tree::as_array).and_then(Array::bytes).unwrap();
    assert!(ARRAYS.iter().all(|&(name, length)| leaf(name) == vec![leaf("c")[0]; length]));
    Some(leaf("c")[0])
}

fn files(path: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(path).into_iter().flatten().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// Makes every unfinished save look as if it had been silent for long.
fn let_time_pass(folder: &Path) {
    for marker in files(folder).iter().filter(|file| file.extension() == Some("pending".as_ref())) {
        fs::File::open(marker).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
}

/// Converts generation 2 to `kind` with each fault at each operation, over generation 1 as `old`. A
/// crash is a fault after which every operation fails.
fn at_every_operation(bench: &Bench, old: Option<Kind>, kind: Kind) {
    let count_files = |kind| {
        let target = bench.fresh_target();
        bench.convert(1, local(&target), kind, false).unwrap();
        files(&target).len()
    };
    let (before, after) = (old.map_or(0, count_files), count_files(kind));
    for (outcome, crash) in
        [(Outcome::Fail, false), (Outcome::FailAfter, false), (Outcome::FailAfter, true)]
    {
        for at in 0.. {
            let target = bench.fresh_target();
            old.into_iter().for_each(|old| bench.convert(1, local(&target), old, false).unwrap());
            let store = faulty(&target, move |number, _| match number {
                _ if number == at => outcome,
                _ if number > at && crash => Outcome::Fail,
                _ => Outcome::Succeed,
            });
            let result = bench.convert(2, Folder::new(store.clone()), kind, old.is_some());
            let case = format!("{old:?} to {kind:?}, {outcome:?} at {:?}", store.log().get(at));
            let found = generation(&target, kind);
            assert!(found == Some(2) || (found == old.map(|_| 1) && result.is_err()), "{case}");
            if found.is_none() && !crash {
                assert!(files(&target).is_empty(), "{case}: {:?}", files(&target));
            }

            let_time_pass(&target);
            Cleanup::plan(&local(&target)).and_then(|plan| plan.run()).unwrap();
            assert_eq!(generation(&target, kind), found, "{case}");
            // Between two layouts there is a moment at which both are whole.
            let both = if old.is_some_and(|old| old != kind) { before + after } else { usize::MAX };
            let wanted = if found == Some(2) { after } else { before };
            assert!([wanted, both].contains(&files(&target).len()), "{case}: {:?}", files(&target));
            if store.log().len() <= at {
                assert!(at > 4 && result.is_ok(), "{case}");
                break;
            }
        }
    }
}

#[test]
fn a_fault_anywhere_leaves_nothing_or_the_checkpoint() {
    let bench = Bench::new();
    KINDS.into_iter().for_each(|kind| at_every_operation(&bench, None, kind));
}

#[test]
fn a_fault_anywhere_in_an_overwrite_leaves_the_old_or_the_new_checkpoint() {
    use Kind::{File, Folder, Native, Shards};
    let bench = Bench::new();
    for (old, new) in
        [(Native, Native), (File, File), (Shards, Shards), (Folder, Shards), (Shards, Folder)]
    {
        at_every_operation(&bench, Some(old), new);
    }
}

#[test]
fn a_fault_or_a_cancellation_at_any_read_of_the_source_leaves_nothing() {
    let bench = Bench::new();
    for (kind, cancel) in KINDS.into_iter().flat_map(|kind| [(kind, false), (kind, true)]) {
        for at in 0.. {
            let (target, monitor) = (bench.fresh_target(), Arc::<Monitor>::default());
            let watcher = Arc::clone(&monitor);
            let source = faulty(&bench.source(2), move |number, _| {
                if number == at && cancel {
                    watcher.cancel();
                }
                if number == at && !cancel { Outcome::Fail } else { Outcome::Succeed }
            });
            match convert(Folder::new(source.clone()), local(&target), kind, false, &monitor) {
                Ok(()) => assert_eq!(generation(&target, kind), Some(2)),
                Err(error) => {
                    assert_eq!(matches!(error, Error::Cancelled), cancel, "{error}");
                    assert!(!target.exists(), "{kind:?} at {at}: {:?}", files(&target));
                }
            }
            if source.log().len() <= at {
                assert!(at > 4 && target.exists());
                break;
            }
        }
    }
}

#[test]
fn the_next_conversion_clears_up_after_one_that_crashed() {
    let bench = Bench::new();
    for kind in [Kind::Native, Kind::Orbax, Kind::Shards] {
        let (target, has_crashed) = (bench.fresh_target(), std::sync::OnceLock::new());
        let store = faulty(&target, move |_, operation| {
            if has_crashed.get().is_some() {
                return Outcome::Fail;
            }
            if operation.call == "finish" {
                has_crashed.set(()).unwrap();
            }
            Outcome::Succeed
        });
        bench.convert(1, Folder::new(store), kind, false).unwrap_err();
        let debris = files(&target);
        let cleanup = Cleanup::plan(&local(&target)).unwrap();
        cleanup.run().unwrap();
        assert!(debris.len() > 1 && cleanup.is_busy);
        assert_eq!(files(&target), debris);
        let_time_pass(&target);
        bench.convert(2, local(&target), kind, false).unwrap();
        assert_eq!(generation(&target, kind), Some(2));
        assert_eq!(Cleanup::plan(&local(&target)).unwrap().files, [].into());
    }
}

#[test]
fn a_second_conversion_keeps_out_of_a_folder_that_is_being_written() {
    let bench = Bench::new();
    for kind in [Kind::Orbax, Kind::Shards] {
        let target = bench.fresh_target();
        let (source, path, once) = (bench.source(1), target.clone(), std::sync::Once::new());
        let store = faulty(&target, move |_, operation| {
            if operation.call == "finish" {
                once.call_once(|| {
                    let second =
                        convert(local(&source), local(&path), kind, true, &Monitor::default());
                    assert!(matches!(second, Err(Error::AlreadyExists(_))), "{second:?}");
                });
            }
            Outcome::Succeed
        });
        bench.convert(2, Folder::new(store), kind, false).unwrap();
        assert_eq!(generation(&target, kind), Some(2));
    }
}

#[test]
fn a_conversion_that_was_taken_for_dead_cannot_commit() {
    let bench = Bench::new();
    let target = bench.fresh_target();
    let path = target.clone();
    let store = faulty(&target, move |_, operation| {
        if operation.call == "finish" && operation.file.starts_with("model-00002") {
            let_time_pass(&path);
            Cleanup::plan(&local(&path)).and_then(|plan| plan.run()).unwrap();
        }
        Outcome::Succeed
    });
    bench.convert(2, Folder::new(store), Kind::Shards, false).unwrap_err();
    assert_eq!(generation(&target, Kind::Shards), None);
}

#[test]
fn shards_are_durable_before_the_index_and_the_index_before_old_shards_go() {
    let bench = Bench::new();
    let target = bench.fresh_target();
    bench.convert(1, local(&target), Kind::Shards, false).unwrap();
    let store = faulty(&target, |_, _| Outcome::Succeed);
    bench.convert(2, Folder::new(store.clone()), Kind::Shards, true).unwrap();
    let mut log = store.log();
    log.retain(|operation| match operation.call {
        "finish" | "remove" => operation.file.starts_with("model"),
        call => call == "sync_folder",
    });
    let mut calls: Vec<_> = log.iter().map(|operation| operation.call).collect();
    calls.dedup();
    assert_eq!(calls, ["finish", "sync_folder", "finish", "sync_folder", "remove"]);
}
