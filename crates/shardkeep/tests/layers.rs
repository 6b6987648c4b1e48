//! The engine's folders import in one direction, as `docs/architecture.md` says.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::{Path, PathBuf};

/// Each may use those before it.
const LAYERS: [&str; 9] =
    ["runtime", "folder", "read", "view", "commit", "formats", "run", "ops", "live"];
/// Every layer may use these. Other names at the crate's root would hide which layer they are from.
const SHARED: [&str; 4] = ["error", "Error", "Result", "SaveReport"];

fn files_below(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|e| e.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_below(&path) } else { vec![path] }).collect()
}

/// The names at the crate's root through which the code of a module `depth` levels down reaches.
fn roots_used(source: &str, depth: usize) -> Vec<String> {
    let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap_or_default();
    let code: String = code.lines().filter(|line| !line.trim().starts_with("//")).collect();
    let code = code.replace(&"super::".repeat(depth), "crate::");
    let first_name = |path: &str| -> String {
        path.trim().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect()
    };
    let mut names = Vec::new();
    for rest in code.split("crate::").skip(1) {
        match rest.strip_prefix('{').and_then(|group| group.split_once('}')) {
            Some((group, _)) => names.extend(group.split(',').map(first_name)),
            None => names.push(first_name(rest)),
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

#[test]
fn a_layer_uses_only_those_before_it() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut wrong = Vec::new();
    for (rank, layer) in LAYERS.iter().enumerate() {
        for file in files_below(&source.join(layer)) {
            let path = file.strip_prefix(&source).unwrap();
            let depth = path.iter().filter(|part| *part != "mod.rs").count();
            for name in roots_used(&fs::read_to_string(&file).unwrap(), depth) {
                if !LAYERS[..=rank].contains(&&*name) && !SHARED.contains(&&*name) {
                    wrong.push(format!("{} uses crate::{name}", path.display()));
                }
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn every_way_to_name_a_layer_is_seen() {
    let source = "use crate::{Error, ops};\nuse super::super::view::select;\n// crate::commit\n\
                  use super::sibling;\nfn f() { crate::formats::g() }";
    assert_eq!(roots_used(source, 2), ["Error", "ops", "view", "formats"]);
}
