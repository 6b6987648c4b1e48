//! No source files of a crate import each other, directly or through others.
//!
//! A name counts for the file that defines it, so a `pub use` neither makes a cycle nor hides one.
//! Unit tests are left out, and so are method calls, which name no file.
#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// Imports that close a cycle and are allowed for now: a module, and the folder that it may use.
/// Most are of a `mod.rs` that both calls the files in its folder and defines what they share.
const EXEMPT: [(&str, &str); 6] = [
    ("shardkeep::formats", "shardkeep::formats"),
    ("shardkeep::formats::zarr::write", "shardkeep::formats::zarr::write"),
    ("shardkeep::view", "shardkeep::view"),
    ("store::local", "store::local"),
    ("store::remote", "store::remote"),
    ("store::remote::settings", "store::remote::settings"),
];

/// Names that `::` joins. The path of a module starts with the name of its crate's folder.
type ItemPath = Vec<String>;

/// What the source of one module names.
#[derive(Default)]
struct Module {
    /// The paths that its code and its private `use` items name.
    used: Vec<ItemPath>,
    /// The path behind each name that a `use` item brings in.
    imports: BTreeMap<String, ItemPath>,
}

/// The words, `::` and punctuation of the code, without comments, strings and unit tests.
fn tokens(source: &str) -> Vec<&str> {
    let is_in_word = |c: char| c.is_alphanumeric() || c == '_';
    let mut rest = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let mut found = Vec::new();
    while let Some(first) = rest.chars().next() {
        let past = |end: &str| rest[1..].find(end).map_or(rest.len(), |at| 1 + at + end.len());
        let mut is_escaped = false;
        let ends_string = |c: char| {
            let is_end = c == '"' && !is_escaped;
            is_escaped = c == '\\' && !is_escaped;
            is_end
        };
        let length = match first {
            _ if rest.starts_with("//") => past("\n"),
            _ if rest.starts_with("r#\"") || rest.starts_with("br#\"") => past("\"#"),
            _ if rest.starts_with("'\"'") => 3,
            _ if rest.starts_with("::") => 2,
            '"' => rest[1..].find(ends_string).unwrap() + 2,
            _ if is_in_word(first) => rest.find(|c| !is_in_word(c)).unwrap_or(rest.len()),
            _ => first.len_utf8(),
        };
        let token = &rest[..length];
        if !first.is_whitespace() && !token.starts_with("//") {
            found.push(token);
        }
        rest = &rest[length..];
    }
    found
}

/// Takes a path or a `use` tree off `tokens`. Returns each path in it, after the name that it gets.
fn take_paths(tokens: &mut &[&str], mut path: ItemPath) -> Vec<(String, ItemPath)> {
    let mut name = *tokens.split_off_first().unwrap();
    if name == "{" {
        let mut paths = Vec::new();
        while tokens[0] != "}" {
            paths.extend(take_paths(tokens, path.clone()));
            *tokens = tokens.strip_prefix(&[","]).unwrap_or(tokens);
        }
        *tokens = &tokens[1..];
        return paths;
    }
    if name != "self" || path.is_empty() {
        path.push(name.into());
    }
    name = path.last().unwrap();
    match **tokens {
        ["::", ..] => {
            *tokens = &tokens[1..];
            take_paths(tokens, path)
        }
        ["as", alias, ..] => {
            *tokens = &tokens[2..];
            vec![(alias.into(), path)]
        }
        _ => vec![(name.into(), path)],
    }
}

fn parse(source: &str) -> Module {
    let tokens = tokens(source);
    let mut rest = &tokens[..];
    let mut module = Module::default();
    loop {
        match rest {
            [] => return module,
            ["pub", "use", tree @ ..] | ["pub", "(", _, ")", "use", tree @ ..] => {
                rest = tree;
                module.imports.extend(take_paths(&mut rest, Vec::new()));
            }
            ["use", tree @ ..] if tree[0] != "<" => {
                rest = tree;
                let paths = take_paths(&mut rest, Vec::new());
                module.used.extend(paths.iter().map(|(_, path)| path.clone()));
                module.imports.extend(paths);
            }
            [_, "::", ..] => module.used.push(take_paths(&mut rest, Vec::new()).remove(0).1),
            [_, after @ ..] => rest = after,
        }
    }
}

/// The module that defines what `path` means in module `at`. For another crate's item, that is the
/// module that imports it.
fn definer(modules: &BTreeMap<ItemPath, Module>, mut at: ItemPath, path: &[String]) -> ItemPath {
    for name in path {
        let child = [&at[..], std::slice::from_ref(name)].concat();
        match (name.as_str(), modules[&at].imports.get(name)) {
            ("crate", _) => at.truncate(1),
            ("super", _) => at.truncate(at.len().max(2) - 1),
            ("self", _) => {}
            _ if modules.contains_key(&child) => at = child,
            (_, Some(import)) if import[0] != *name => {
                at = definer(modules, at, import);
                if at.last() != import.last() {
                    break;
                }
            }
            _ => break,
        }
    }
    at
}

fn is_exempt(user: &ItemPath, used: &ItemPath) -> bool {
    let allows =
        |(module, folder)| user.join("::") == module && used.join("::").starts_with(folder);
    EXEMPT.into_iter().any(allows)
}

/// Each group of modules that import each other.
fn cycles(modules: &BTreeMap<ItemPath, Module>) -> BTreeSet<String> {
    let imports = |(name, module): (&ItemPath, &Module)| {
        let definers = module.used.iter().map(|path| definer(modules, name.clone(), path));
        (name.clone(), definers.filter(|other| other != name && !is_exempt(name, other)).collect())
    };
    let direct: BTreeMap<ItemPath, BTreeSet<ItemPath>> = modules.iter().map(imports).collect();
    let reached_from = |start: &ItemPath| {
        let mut reached = BTreeSet::new();
        let mut pending = Vec::from_iter(&direct[start]);
        while let Some(next) = pending.pop() {
            if reached.insert(next) {
                pending.extend(&direct[next]);
            }
        }
        reached
    };
    let reached: BTreeMap<_, _> = direct.keys().map(|name| (name, reached_from(name))).collect();
    let group = |(name, others): (&&ItemPath, &BTreeSet<&ItemPath>)| {
        let mutual = others.iter().filter(|other| reached[*other].contains(name));
        mutual.map(|other| other.join("::")).collect::<Vec<_>>().join(", ")
    };
    reached.iter().map(group).filter(|group| !group.is_empty()).collect()
}

fn read_modules(folder: &Path, parent: &[String], modules: &mut BTreeMap<ItemPath, Module>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let stem = path.file_stem().unwrap().to_str().unwrap();
        let name = match stem {
            "tests" | "main" => continue,
            "lib" | "mod" => parent.to_vec(),
            _ => [parent, &[stem.into()]].concat(),
        };
        if path.is_dir() {
            read_modules(&path, &name, modules);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            modules.insert(name, parse(&fs::read_to_string(&path).unwrap()));
        }
    }
}

#[test]
fn no_files_import_each_other() {
    let mut found = Vec::new();
    let crates = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("..")).unwrap();
    for entry in crates.map(Result::unwrap).filter(|entry| entry.path().is_dir()) {
        let mut modules = BTreeMap::new();
        let name = entry.file_name().into_string().unwrap();
        read_modules(&entry.path().join("src"), &[name], &mut modules);
        found.extend(cycles(&modules));
    }
    assert!(found.is_empty(), "Move what these share into a file of its own: {found:#?}");
}

#[test]
fn every_way_to_import_a_file_is_seen() {
    let cycles_with = |source| {
        let root = "mod a; mod b; pub use a::{A, Other as Renamed};";
        let sources = [("x", root), ("x::a", "use crate::b::B;"), ("x::b", source)];
        let module = |(name, source): (&str, _)| {
            (name.split("::").map(String::from).collect(), parse(source))
        };
        cycles(&sources.map(module).into())
    };
    for source in [
        "use crate::a::A;",
        "use super::{b::{self}, Renamed};",
        "use crate::a::*;",
        "fn f() { g('\"', \"\\\\\"); crate::A::new::<u8>() }",
    ] {
        assert_eq!(cycles_with(source), ["x::a, x::b".into()].into(), "{source}");
    }
    for source in [
        "use std::a::A; // crate::a",
        "const S: &str = \"\\\" crate::a\";",
        "#[cfg(test)]\nmod tests { use crate::A; }",
    ] {
        assert_eq!(cycles_with(source), [].into(), "{source}");
    }
}
