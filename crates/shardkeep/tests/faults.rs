//! The commit protocol under a fault at every operation, and the order that a power cut relies on.
#![allow(clippy::unwrap_used, clippy::panic)]

use std::fs;
use std::path::Path;

use shardkeep::engine::format::Hash;
use shardkeep::engine::format::native::{Metrics, ROOT, SaveId, VERSION};
use shardkeep::engine::store::faulty::{FaultyStore, Operation, Outcome};
use shardkeep::engine::store::{Features, IfExists, LocalStore};
use shardkeep::engine::{
    Folder, Hold, Source, Tombstone, Transaction, add_metrics, delete, delete_any, read_summary,
    reclaim, retire_step, save_to,
};
use shardkeep::{Array, Compression, DType, Error, LoadOptions, SaveOptions, Tree};

const ALL_FEATURES: Features =
    Features { direct_io: true, exclusive_rename: true, hard_links: true };
const FILE_SYSTEMS: [Features; 3] = [
    ALL_FEATURES,
    Features { exclusive_rename: false, ..ALL_FEATURES },
    Features { direct_io: false, exclusive_rename: false, hard_links: false },
];

fn bytes(seed: u8, length: usize) -> Vec<u8> {
    let stretch = |n: usize| Vec::from_iter((0..251).map(|i| i ^ seed ^ n as u8)).repeat(1000);
    let mut bytes = Vec::from_iter((0..length.div_ceil(251_000)).map(stretch)).concat();
    bytes.truncate(length);
    bytes
}

/// A large array that all generations share, and a small one that tells them apart.
fn tree(generation: u8) -> Tree<Array> {
    let array = |seed, n| Tree::Array(Array::new(DType::UInt8, &[n], bytes(seed, n)).unwrap());
    Tree::dict([("frozen", array(0, 2_500_000)), ("w", array(generation, 1000))])
}

/// The generation that loads whole from `path`, or `None` if no checkpoint is there.
fn generation(path: &Path) -> Option<u8> {
    let loaded = match shardkeep::load(path, &LoadOptions::default()) {
        Err(Error::NotFound(_)) => return None,
        result => result.unwrap(),
    };
    let leaf = |name| loaded.get(name).and_then(Tree::as_array).and_then(Array::bytes).unwrap();
    assert!(leaf("frozen") == bytes(0, 2_500_000) && leaf("w") == bytes(leaf("w")[0], 1000));
    Some(leaf("w")[0])
}

fn options(overwrite: bool, base: Option<&Path>) -> SaveOptions {
    let mut options = SaveOptions::default();
    options.overwrite = overwrite;
    options.base = base.map(Path::to_owned);
    options.compression = Compression::None;
    options.memory_limit = Some(4 << 20);
    options
}

fn faulty(
    path: &Path,
    features: Features,
    judge: impl Fn(usize, &Operation) -> Outcome + Send + Sync + 'static,
) -> FaultyStore {
    FaultyStore::new(LocalStore::new(path.to_owned(), features), judge)
}

fn files(path: &Path) -> Vec<String> {
    let entries = fs::read_dir(path).into_iter().flatten();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

/// Runs `attempt` with each fault at each operation, until one gets to its end untouched. A crash is
/// a fault after which every operation fails.
fn at_every_operation(features: Features, attempt: impl Fn(&Path, FaultyStore, bool)) {
    for (outcome, crash) in
        [(Outcome::Fail, false), (Outcome::FailAfter, false), (Outcome::FailAfter, true)]
    {
        for at in 0.. {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("ckpt");
            let store = faulty(&path, features, move |number, _| match number {
                _ if number == at => outcome,
                _ if number > at && crash => Outcome::Fail,
                _ => Outcome::Succeed,
            });
            attempt(&path, store.clone(), crash);
            if store.log().len() <= at {
                assert!(at > 5, "only {at} operations");
                break;
            }
        }
    }
}

#[test]
fn a_fault_anywhere_in_a_first_save_leaves_nothing_or_the_checkpoint() {
    for features in FILE_SYSTEMS {
        at_every_operation(features, |path, store, crash| {
            let result = save_to(Folder::new(store), &tree(1), &options(false, None));
            match generation(path) {
                None => assert!(
                    result.is_err() && (crash || files(path).is_empty()),
                    "{:?}",
                    files(path)
                ),
                found => assert_eq!(found, Some(1)),
            }
        });
    }
}

#[test]
fn a_fault_anywhere_in_an_overwrite_leaves_the_old_or_the_new_checkpoint() {
    for (features, incremental) in
        [0, 2].into_iter().flat_map(|i| [false, true].map(|b| (FILE_SYSTEMS[i], b)))
    {
        at_every_operation(features, |path, store, _| {
            shardkeep::save(path, &tree(1), &options(false, None)).unwrap();
            let result =
                save_to(Folder::new(store), &tree(2), &options(true, incremental.then_some(path)));
            let found = generation(path);
            assert!(
                found == Some(2) || (found == Some(1) && result.is_err()),
                "{found:?}, {result:?}"
            );
        });
    }
}

#[test]
fn a_fault_anywhere_in_an_incremental_step_leaves_its_base_whole() {
    let base = tempfile::tempdir().unwrap();
    shardkeep::save(base.path(), &tree(1), &options(false, None)).unwrap();
    for features in FILE_SYSTEMS {
        at_every_operation(features, |path, store, _| {
            let result = save_to(Folder::new(store), &tree(2), &options(false, Some(base.path())));
            let found = generation(path);
            assert!(found == Some(2) || (found.is_none() && result.is_err()), "{result:?}");
        });
        assert_eq!((generation(base.path()), files(base.path()).len()), (Some(1), 3));
    }
}

#[test]
fn a_deletion_that_is_killed_on_a_full_disk_can_still_be_finished() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().join(ROOT);
    shardkeep::save(folder.path(), &tree(1), &options(false, None)).unwrap();
    let store = faulty(folder.path(), ALL_FEATURES, move |_, operation| match operation.call {
        "put" if root.exists() => Outcome::Fail,
        "sync_folder" => Outcome::Fail,
        _ => Outcome::Succeed,
    });
    assert!(delete(&Folder::new(store.clone())).is_err());
    reclaim(&plain(folder.path())).unwrap();
    assert_eq!(files(folder.path()), [""; 0]);
}

#[test]
fn a_fault_anywhere_in_a_deletion_leaves_the_checkpoint_or_none() {
    at_every_operation(ALL_FEATURES, |path, store, _| {
        shardkeep::save(path, &tree(1), &options(false, None)).unwrap();
        let result = delete(&Folder::new(store.clone()));
        if generation(path).is_none() {
            reclaim(&plain(path)).unwrap();
            assert_eq!(files(path), [""; 0]);
        } else {
            assert!(result.is_err());
        }
    });
}

#[test]
fn data_is_durable_before_the_root_and_the_root_before_old_data_goes() {
    let folder = tempfile::tempdir().unwrap();
    shardkeep::save(folder.path(), &tree(1), &options(false, None)).unwrap();
    let store = faulty(folder.path(), ALL_FEATURES, |_, _| Outcome::Succeed);
    save_to(Folder::new(store.clone()), &tree(2), &options(true, None)).unwrap();
    let mut calls: Vec<_> = store.log().iter().map(|operation| operation.call).collect();
    calls.retain(|call| !["list", "open", "read"].contains(call));
    calls.dedup();
    let expected = "create_folder put create append finish put modified sync_folder publish sync_folder remove";
    assert_eq!(calls.join(" "), expected);
}

#[test]
fn the_loser_of_a_race_removes_only_its_own_files() {
    for features in FILE_SYSTEMS {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().to_owned();
        let store = faulty(folder.path(), features, move |_, operation| {
            if operation.call == "publish" {
                shardkeep::save(&path, &tree(1), &options(false, None)).unwrap();
            }
            Outcome::Succeed
        });
        assert!(matches!(
            save_to(Folder::new(store), &tree(2), &options(false, None)),
            Err(Error::AlreadyExists(_))
        ));
        assert_eq!((generation(folder.path()), files(folder.path()).len()), (Some(1), 3));
    }
}

#[test]
fn an_overwrite_at_any_point_of_another_harms_neither() {
    for at in 0..16 {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().to_owned();
        shardkeep::save(&path, &tree(1), &options(false, None)).unwrap();
        let store = faulty(folder.path(), ALL_FEATURES, move |number, _| {
            if number == at {
                shardkeep::save(&path, &tree(3), &options(true, None)).unwrap();
            }
            Outcome::Succeed
        });
        save_to(Folder::new(store.clone()), &tree(2), &options(true, None)).unwrap();
        let published = store.log().iter().position(|op| op.call == "publish").unwrap();
        let last = if at <= published { 2 } else { 3 };
        assert_eq!((generation(folder.path()), files(folder.path()).len()), (Some(last), 3));
    }
}

#[test]
fn a_save_that_was_taken_for_dead_cannot_commit() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().to_owned();
    shardkeep::save(&path, &tree(1), &options(false, None)).unwrap();
    let store = faulty(folder.path(), ALL_FEATURES, move |_, operation| {
        if operation.call == "publish" {
            let marker = files(&path).into_iter().find(|name| name.ends_with(".pending")).unwrap();
            fs::File::open(path.join(marker)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
            reclaim(&plain(&path)).unwrap();
        }
        Outcome::Succeed
    });
    assert!(save_to(Folder::new(store), &tree(2), &options(true, None)).is_err());
    assert_eq!((generation(folder.path()), files(folder.path()).len()), (Some(1), 3));
}

#[test]
fn a_name_claimed_by_a_save_that_died_becomes_free_again() {
    let folder = tempfile::tempdir().unwrap();
    let store = Folder::new(LocalStore::new(folder.path().to_owned(), FILE_SYSTEMS[2]));
    let marker = folder.path().join(Transaction::begin(store, IfExists::Fail).unwrap().marker());
    fs::write(&marker, "the root to be").unwrap();
    fs::write(folder.path().join(ROOT), "").unwrap();
    assert_eq!(generation(folder.path()), None);
    assert!(shardkeep::save(folder.path(), &tree(1), &options(false, None)).is_err());
    fs::File::open(&marker).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    shardkeep::save(folder.path(), &tree(1), &options(false, None)).unwrap();
    assert_eq!((generation(folder.path()), files(folder.path()).len()), (Some(1), 3));
}

#[test]
fn a_newer_format_is_unsupported_and_not_corrupt() {
    let folder = tempfile::tempdir().unwrap();
    let body = format!("{{\"version\": {}, \"id\": [\"anything\"]}}\n", VERSION + 1);
    fs::write(folder.path().join(ROOT), format!("shardkeep {}\n{body}", Hash::of(body.as_bytes())))
        .unwrap();
    match shardkeep::load(folder.path(), &LoadOptions::default()) {
        Err(Error::Unsupported(message)) => {
            assert!(
                message.text.contains(&format!("format version {}", VERSION + 1)),
                "{message:?}"
            )
        }
        other => panic!("{other:?}"),
    }
}

fn score(name: &str, value: i64) -> Metrics {
    Metrics::from([(name.into(), value.into())])
}

fn plain(path: &Path) -> Folder {
    Folder::new(LocalStore::new(path.to_owned(), ALL_FEATURES))
}

fn metrics(path: &Path) -> Metrics {
    Source::in_store(plain(path).read_only()).unwrap().metrics().unwrap()
}

/// A small checkpoint, for sweeps in which its contents do not matter.
fn save_small(path: &Path) -> SaveId {
    let array = Tree::Array(Array::new(DType::UInt8, &[100], bytes(1, 100)).unwrap());
    shardkeep::save(path, &Tree::dict([("w", array)]), &options(false, None)).unwrap();
    read_summary(&plain(path)).unwrap().id
}

#[test]
fn a_fault_anywhere_in_a_requested_deletion_spares_other_files_and_can_be_made_good() {
    let damages: [fn(&Path); 3] =
        [|_| {}, |root| fs::write(root, "rotten").unwrap(), |root| fs::remove_file(root).unwrap()];
    for damage in damages {
        at_every_operation(ALL_FEATURES, |path, store, _| {
            save_small(path);
            add_metrics(&plain(path), score("loss", 1)).unwrap();
            fs::write(path.join("notes.txt"), "mine").unwrap();
            damage(&path.join(ROOT));
            let load = || shardkeep::load(path, &LoadOptions::default());
            let was_whole = load().is_ok();
            let result = delete_any(&Folder::new(store.clone()));
            match load() {
                Ok(_) => assert!(result.is_err() && metrics(path) == score("loss", 1)),
                Err(Error::NotFound(_)) => {}
                Err(error) => assert!(!was_whole && result.is_err(), "{error}"),
            }
            delete_any(&plain(path)).unwrap();
            assert_eq!(files(path), ["notes.txt"]);
        });
    }
}

#[test]
fn a_fault_anywhere_in_adding_metrics_adds_all_or_none_and_leaves_the_root() {
    at_every_operation(ALL_FEATURES, |path, store, _| {
        save_small(path);
        let root = fs::read(path.join(ROOT)).unwrap();
        add_metrics(&plain(path), score("loss", 1)).unwrap();
        let new = Metrics::from_iter(score("loss", 2).into_iter().chain(score("top1", 3)));
        let result = add_metrics(&Folder::new(store.clone()), new.clone());
        let found = metrics(path);
        assert!(found == new || (result.is_err() && found == score("loss", 1)), "{found:?}");
        assert_eq!(fs::read(path.join(ROOT)).unwrap(), root);
        delete(&plain(path)).unwrap();
        assert!(!path.exists());
    });
}

#[test]
fn metrics_that_are_added_at_any_point_of_a_deletion_leave_nothing_behind() {
    for at in 0..12 {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("step");
        save_small(&path);
        let rival = plain(&path);
        let store = faulty(&path, ALL_FEATURES, move |number, _| {
            if number == at {
                delete(&rival).unwrap();
            }
            Outcome::Succeed
        });
        let _ = add_metrics(&Folder::new(store.clone()), score("loss", 1));
        assert_eq!(path.exists(), store.log().len() <= at, "{at}: {:?}", files(&path));
    }
}

#[test]
fn a_hold_that_is_granted_at_any_point_of_retention_keeps_the_step() {
    let mut granted = 0;
    for at in 0..20 {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("step");
        let id = save_small(&path);
        let (reader, (sender, readers)) = (plain(&path), std::sync::mpsc::channel());
        let store = faulty(&path, ALL_FEATURES, move |number, _| {
            if number == at {
                let reader = reader.clone();
                sender.send(std::thread::spawn(move || Hold::take(reader))).unwrap();
                std::thread::sleep(std::time::Duration::from_millis(50));
            }
            Outcome::Succeed
        });
        let is_deleted = retire_step(&Folder::new(store.clone()), id, None).unwrap();
        let hold = readers.try_recv().ok().and_then(|reader| reader.join().unwrap().ok());
        assert_eq!((hold.is_none(), !path.exists()), (is_deleted, is_deleted), "{at}");
        if let Some(hold) = hold {
            granted += 1;
            hold.release();
            assert!(retire_step(&plain(&path), id, None).unwrap());
        }
    }
    assert!((1..20).contains(&granted));
}

#[test]
fn the_last_process_to_stop_removes_only_a_save_that_has_a_tombstone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("step");
    let id = save_small(&path);
    let clear_up = || Tombstone::removable(plain(&path), id).unwrap().remove();
    // As on a host whose mount does not show the root yet.
    fs::remove_file(path.join(ROOT)).unwrap();
    let data = files(&path);
    clear_up();
    assert!(!data.is_empty() && files(&path) == data);
    fs::write(path.join(format!("{id}.discarded")), "late").unwrap();
    clear_up();
    assert!(files(&path).is_empty());
}
