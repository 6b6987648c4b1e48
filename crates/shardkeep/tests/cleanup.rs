//! A clean-up removes what its plan lists, and nothing that has become of use since.
#![allow(clippy::unwrap_used)]

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::UNIX_EPOCH;

use shardkeep::engine::format::Hash;
use shardkeep::engine::format::native::{FileName, Owner, ROOT, SaveId};
use shardkeep::engine::{Cleanup, Location, TemporaryName};
use shardkeep::{LoadOptions, SaveOptions, Tree, Value};

const ID: SaveId = SaveId(Hash(7));

fn plan(path: &Path) -> Cleanup {
    Cleanup::plan(&Location::new(path, &Vec::new()).unwrap().folder().unwrap()).unwrap()
}

fn marker(pid: u32) -> String {
    FileName::Pending { id: ID, owner: Owner { host: 1, pid } }.to_string()
}

/// Leaves a file that has long been silent.
fn leave(path: &Path) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, "bytes").unwrap();
    File::open(path).unwrap().set_modified(UNIX_EPOCH).unwrap();
}

#[test]
fn a_root_that_has_replaced_an_empty_one_since_the_plan_stays() {
    let folder = tempfile::tempdir().unwrap();
    let step = folder.path();
    leave(&step.join(marker(1)));
    fs::write(step.join(ROOT), "").unwrap();
    let cleanup = plan(step);
    assert!(cleanup.files.contains_key(ROOT));

    let tree = Tree::dict([("step", Tree::Value(Value::Int(1)))]);
    shardkeep::save(step, &tree, &SaveOptions::default()).unwrap();
    cleanup.run().unwrap();
    assert!(shardkeep::load(step, &LoadOptions::default()).unwrap().get("step").is_some());
}

#[test]
fn the_files_of_a_copy_that_has_resumed_since_the_plan_stay() {
    let folder = tempfile::tempdir().unwrap();
    let step = folder.path();
    let pack = FileName::Pack { id: ID, process: 0, number: 0 }.to_string();
    leave(&step.join(marker(1)));
    leave(&step.join(&pack));
    let cleanup = plan(step);
    assert!(cleanup.files.contains_key(&pack));

    fs::write(step.join(marker(2)), "").unwrap();
    fs::remove_file(step.join(marker(1))).unwrap();
    cleanup.run().unwrap();
    assert!(step.join(pack).exists());
}

#[test]
fn only_the_killed_deletions_in_the_plan_are_finished() {
    let folder = tempfile::tempdir().unwrap();
    let run = folder.path();
    let [planned, link, later] = [1, 2, 3].map(|step| TemporaryName::Deleted.of(step));
    leave(&run.join(&planned).join("data"));
    leave(&run.join("other/data"));
    symlink("other", run.join(&link)).unwrap();
    let cleanup = plan(run);
    assert_eq!(Vec::from_iter(cleanup.files.keys()), [&format!("{planned}/data")]);

    leave(&run.join(&later).join("data"));
    cleanup.run().unwrap();
    let is_there = [&*planned, &link, &later, "other/data"].map(|name| run.join(name).exists());
    assert_eq!(is_there, [false, false, true, true]);
}
