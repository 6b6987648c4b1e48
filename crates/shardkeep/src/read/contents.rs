//! What a checkpoint of any format holds.

use std::collections::HashMap;

use shardkeep_array::DType;
use shardkeep_format::native::Notes;
use shardkeep_format::{ArrayInfo, KeyPath, Tree, Value};

use super::Format;

/// The tree, the notes, and the shape and dtype of each array. It has no elements.
pub struct Contents {
    pub format: Format,
    /// Its arrays are positions in `arrays`.
    pub tree: Tree<usize>,
    pub arrays: Vec<ArrayInfo>,
    pub notes: Notes,
    /// The same for copies of one checkpoint, and as a rule not for others.
    pub identity: String,
    /// Milliseconds from 1970 to the commit, or to the last change of a file that says no time.
    pub created: Option<u64>,
    /// What `verify` cannot check in this format, as text for its report.
    pub unchecked: Option<String>,
    pub item: Option<Item>,
}

/// The name of the one item of an Orbax step that is a tree.
#[derive(Clone)]
pub enum Item {
    /// It is a child of [`Contents::tree`].
    Only(Value),
    /// It is [`Contents::tree`].
    Opened(Value),
}

/// A leaf that has no mean, and is therefore not in the tree.
#[derive(Clone)]
pub(crate) struct Disagreement {
    /// With dots between its keys.
    pub name: String,
    /// A sentence about it, fit for a message.
    pub line: String,
}

impl Contents {
    pub(crate) fn bare(tree: Tree<usize>, arrays: Vec<ArrayInfo>) -> Self {
        let (notes, identity, created, unchecked, item) = Default::default();
        Self { format: Format::default(), tree, arrays, notes, identity, created, unchecked, item }
    }

    /// The same, with another tree over its arrays.
    pub(crate) fn with_tree(&self, tree: Tree<usize>) -> Self {
        Self {
            format: self.format,
            tree,
            arrays: self.arrays.clone(),
            notes: self.notes.clone(),
            identity: self.identity.clone(),
            created: self.created,
            unchecked: self.unchecked.clone(),
            item: self.item.clone(),
        }
    }

    /// The same, with other dtypes for some arrays.
    pub(crate) fn with_dtypes(&self, dtypes: &HashMap<usize, DType>) -> Self {
        let mut changed = self.with_tree(self.tree.clone());
        dtypes.iter().for_each(|(&array, &dtype)| changed.arrays[array].dtype = dtype);
        changed
    }

    /// Whether a caller's leaf may match a stored one by its name alone. Other formats turn the keys
    /// of sequences, and numbers as keys, into strings, and a conversion cannot undo that.
    pub fn matches_by_name(&self) -> bool {
        self.format != Format::Shardkeep || self.notes.by_name
    }

    /// The other tree that a caller may have in mind: a step's item, or an item's step.
    pub fn other_tree(&self) -> Option<Tree<usize>> {
        match self.item.as_ref()? {
            Item::Only(name) => self.tree.get(name.clone()).cloned(),
            Item::Opened(name) => Some(Tree::dict([(name.clone(), self.tree.clone())])),
        }
    }

    /// The name of an array, fit for a message.
    pub(crate) fn name_of(&self, array: usize) -> String {
        let mut name = String::new();
        self.tree.walk(&mut |path, node| {
            if node.as_array() == Some(&array) {
                name = KeyPath(path).to_string();
            }
            name.is_empty()
        });
        name
    }
}
