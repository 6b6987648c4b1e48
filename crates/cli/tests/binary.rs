//! The binary that `cargo install` gives. `tests/test_command.py` tests the subcommands in depth.
#![allow(clippy::unwrap_used)]

use std::fs;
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

/// The words of a Python program that imports a stand-in for Orbax, under `shardkeep run --strict`.
const IMPORT_ORBAX: [&str; 5] = ["run", "--strict", "python3", "-c", "import orbax.checkpoint"];

#[test]
fn the_binary_runs_python_with_a_startup_file_from_its_cache() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    };
    write("lib/orbax/__init__.py", "");
    write("lib/orbax/checkpoint.py", "");
    write("lib/shardkeep/__init__.py", "");
    write("lib/shardkeep/orbax.py", "def install(strict): print('installed', strict)");
    let run = |cache: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_shardkeep"));
        command.env("XDG_CACHE_HOME", folder.path().join(cache));
        command.env("PYTHONPATH", folder.path().join("lib"));
        let output = command.args(IMPORT_ORBAX).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
    };
    assert_eq!(run("cache"), (0, "installed True\n".into()));

    let version = env!("CARGO_PKG_VERSION");
    write(&format!("cache/shardkeep/startup-{version}/sitecustomize.py"), "cut sh");
    assert_eq!(run("cache"), (0, "installed True\n".into()));

    write("file", "");
    assert_eq!(run("file"), (7, String::new()));
}
