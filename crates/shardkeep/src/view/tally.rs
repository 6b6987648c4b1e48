//! Checks the names that a view makes against the limits of a tree, before that tree is built.

use std::collections::HashSet;

use shardkeep_format::{FormatError, Hash, Tree};

/// The nodes that the names so far call for.
#[derive(Default)]
pub(super) struct Tally {
    /// The hashes of their names. A collision only leaves a node to the check of the finished tree.
    nodes: HashSet<u64>,
    name_bytes: usize,
}

impl Tally {
    /// Counts a leaf, and the containers that the slashes in its name stand for.
    pub fn add(&mut self, name: &str) -> Result<(), FormatError> {
        let parents = name.rmatch_indices('/').map(|(at, _)| &name[..at]);
        // A name takes memory even if another leaf has it too, which is reported later.
        self.nodes.insert(hash(name));
        self.name_bytes += name.len();
        for parent in parents {
            if !self.nodes.insert(hash(parent)) {
                break;
            }
            self.name_bytes += parent.len();
            Tree::check_totals(self.nodes.len(), self.name_bytes)?;
        }
        Tree::check_totals(self.nodes.len(), self.name_bytes)
    }
}

fn hash(name: &str) -> u64 {
    Hash::of(name.as_bytes()).0 as u64
}
