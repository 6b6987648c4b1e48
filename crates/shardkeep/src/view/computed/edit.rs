//! Lists and changes the leaves of a tree by their names, with dots between the keys.

use shardkeep_format::{Hash, KeyPath, Tree, Value};

use crate::read::dotted;
use crate::view::select::prune;

/// The leaves in order, with their names.
pub(super) fn named_leaves(tree: &Tree<usize>) -> Vec<(String, &Tree<usize>)> {
    let mut leaves = Vec::new();
    tree.walk(&mut |path, node| {
        if node.is_leaf() {
            leaves.push((dotted(&KeyPath(path).name()), node));
        }
        true
    });
    leaves
}

/// The tree with what `change` makes of each leaf and its name, in order. Where that is `None` the
/// leaf goes, and so does a container that is left with nothing. In a sequence it leaves a `None`.
pub(super) fn edit(
    tree: &Tree<usize>,
    mut change: impl FnMut(&str, &Tree<usize>) -> Option<Tree<usize>>,
) -> Tree<usize> {
    let mut change_end = |name: &str, end: &Tree<usize>| {
        if end.is_leaf() { change(&dotted(name), end) } else { Some(end.clone()) }
    };
    prune(tree, &mut Vec::new(), &mut change_end).unwrap_or(Tree::Value(Value::None))
}

/// An identity for what is computed as `recipe` says. It is no save's id.
pub(super) fn identity(recipe: &str) -> String {
    format!("computed-{}", Hash::of(recipe.as_bytes()))
}
