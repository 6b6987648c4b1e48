//! Finds the part of a tree that lies under a name.

use shardkeep_format::{Container, Tree, Value, abridge, printable};

use crate::Error;

const MOST_NAMED: usize = 10;

/// The node called `name`. Where keys have slashes in them, as those of a flat file may, it is
/// the dict of those that continue `name`.
pub(super) fn subtree(tree: &Tree<usize>, name: &str) -> Option<Tree<usize>> {
    let mut found = Vec::new();
    for (key, child) in tree.children() {
        let key = key.to_string();
        if key == name {
            return Some(child.clone());
        } else if let Some(rest) = below(&key, name) {
            found.push((Value::from(rest), child.clone()));
        } else if let Some(node) = below(name, &key).and_then(|rest| subtree(child, rest)) {
            return Some(node);
        }
    }
    (!found.is_empty()).then_some(Tree::Branch(Container::Dict, found))
}

/// What follows `parent` and a slash in `name`.
fn below<'a>(name: &'a str, parent: &str) -> Option<&'a str> {
    name.strip_prefix(parent)?.strip_prefix('/')
}

/// Says how far `name` leads, and what is there.
pub(super) fn not_found(place: &str, tree: &Tree<usize>, name: &str) -> Error {
    let parents = name.rmatch_indices('/').map(|(end, _)| &name[..end]);
    let nearest = parents.filter_map(|parent| Some((parent, subtree(tree, parent)?))).next();
    let (parent, node) = match &nearest {
        Some((parent, node)) => (printable(parent), node),
        None => ("The top".into(), tree),
    };
    let keys = node.children().iter().map(|(key, _)| printable(&key.to_string()));
    let there = match node.children().len() {
        0 => "has nothing under it".into(),
        count => format!("has: {}", abridge(keys, count, MOST_NAMED).join(", ")),
    };
    Error::mismatch(format!("{place} has nothing at {name:?}. {parent} {there}."))
}
