//! The binary that `cargo install` gives. `tests/test_command.py` tests the subcommands in depth.
#![allow(clippy::unwrap_used)]

use std::process::Command;

use shardkeep::{Array, DType, SaveOptions, Tree};

#[test]
fn the_binary_prints_results_and_returns_exit_codes() {
    let folder = tempfile::tempdir().unwrap();
    let tree = Tree::dict([("w", Tree::Array(Array::new(DType::UInt8, &[2], [1, 2]).unwrap()))]);
    shardkeep::save(folder.path().join("a"), &tree, &SaveOptions::default()).unwrap();
    let run = |words: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_shardkeep"));
        let output = command.current_dir(&folder).args(words.split(' ')).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
    };
    assert_eq!(run("convert a b.safetensors").0, 0);
    assert_eq!(run("diff a b.safetensors"), (0, "0 differences in 1 leaf\n".into()));
    assert_eq!(run("show c"), (3, String::new()));
}
