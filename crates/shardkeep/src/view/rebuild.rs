//! Takes a tree apart into its ends, which are the nodes without children, and builds another
//! from ends with new keys.

use std::collections::HashMap;

use shardkeep_format::{Container, KeyPath, Tree, Value};

/// Past this index, a renamed item makes its list a dict and not a list of mostly `None`.
const LONGEST_RENAMED_LIST: i64 = 1 << 16;

/// A key, and the kind of container that it indexes.
pub(super) type PathKey = (Container, Value);

/// Every node without children, with the steps that lead to it.
pub(super) fn ends<'a>(
    tree: &'a Tree<usize>,
    steps: &mut Vec<PathKey>,
    found: &mut Vec<(Vec<PathKey>, &'a Tree<usize>)>,
) {
    let (Tree::Branch(container, _), [_, ..]) = (tree, tree.children()) else {
        return found.push((steps.clone(), tree));
    };
    for (key, child) in tree.children() {
        steps.push((*container, key.clone()));
        ends(child, steps, found);
        steps.pop();
    }
}

pub(super) fn name_of(steps: &[PathKey]) -> String {
    KeyPath(&steps.iter().map(|(_, key)| key).collect::<Vec<_>>()).name()
}

/// A tree under construction, whose ends are numbers.
#[derive(Default)]
pub(super) struct PartialTree {
    /// The first end put at or under this node.
    first: Option<usize>,
    container: Option<Container>,
    children: Vec<(Value, PartialTree)>,
    positions: HashMap<Value, usize>,
}

impl PartialTree {
    /// Fails with the end that is in the way.
    pub fn insert(&mut self, steps: &[PathKey], end: usize) -> Result<(), usize> {
        if let Some(first) = self.first.filter(|_| steps.is_empty() || self.children.is_empty()) {
            return Err(first);
        }
        self.first.get_or_insert(end);
        let Some(((container, key), rest)) = steps.split_first() else { return Ok(()) };
        let is_index = matches!(key, Value::Int(0..LONGEST_RENAMED_LIST));
        let agrees = is_index && self.container.is_none_or(|known| known == *container);
        self.container = Some(if agrees { *container } else { Container::Dict });
        let position = *self.positions.entry(key.clone()).or_insert_with(|| {
            self.children.push((key.clone(), Self::default()));
            self.children.len() - 1
        });
        self.children[position].1.insert(rest, end)
    }

    /// How many nodes the tree will have, with the `None`s that fill the holes in its sequences.
    pub fn count_nodes(&self) -> usize {
        let holes = match (self.container, self.positions.keys().max()) {
            (Some(Container::Dict), _) => 0,
            (_, Some(&Value::Int(last))) => (last as usize + 1).saturating_sub(self.children.len()),
            _ => 0,
        };
        1 + holes + self.children.iter().map(|(_, child)| child.count_nodes()).sum::<usize>()
    }

    pub fn finish(self, end: &impl Fn(usize) -> Tree<usize>) -> Tree<usize> {
        let Some(container) = self.container else { return end(self.first.unwrap_or(0)) };
        let mut children: Vec<_> =
            self.children.into_iter().map(|(key, child)| (key, child.finish(end))).collect();
        if container != Container::Dict {
            if let Some(&Value::Int(last)) = self.positions.keys().max() {
                let holes =
                    (0..last).map(Value::Int).filter(|key| !self.positions.contains_key(key));
                children.extend(holes.map(|key| (key, Tree::Value(Value::None))));
            }
            children.sort_by(|a, b| a.0.cmp(&b.0));
        }
        Tree::Branch(container, children)
    }
}
