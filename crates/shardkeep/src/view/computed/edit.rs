//! Lists and changes the leaves of a tree by their names, with dots between the keys.

use shardkeep_format::{Container, Hash, KeyPath, Tree, Value};

use crate::read::dotted;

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
    edit_below(tree, &mut Vec::new(), &mut change).unwrap_or(Tree::Value(Value::None))
}

fn edit_below<'a>(
    tree: &'a Tree<usize>,
    path: &mut Vec<&'a Value>,
    change: &mut impl FnMut(&str, &Tree<usize>) -> Option<Tree<usize>>,
) -> Option<Tree<usize>> {
    if tree.is_leaf() {
        return change(&dotted(&KeyPath(path).name()), tree);
    }
    let (Tree::Branch(container, _), [_, ..]) = (tree, tree.children()) else {
        return Some(tree.clone());
    };
    let mut children = Vec::new();
    let mut is_left = false;
    for (key, child) in tree.children() {
        path.push(key);
        let changed = edit_below(child, path, change);
        path.pop();
        is_left |= changed.is_some();
        if changed.is_some() || *container != Container::Dict {
            children.push((key.clone(), changed.unwrap_or(Tree::Value(Value::None))));
        }
    }
    is_left.then_some(Tree::Branch(*container, children))
}

/// An identity for what is computed as `recipe` says. It is no save's id.
pub(super) fn identity(recipe: &str) -> String {
    format!("computed-{}", Hash::of(recipe.as_bytes()))
}
