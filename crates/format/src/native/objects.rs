//! What a save notes about the objects of its tree, beyond their leaves.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// What a load needs to put a program's objects together as they were. Nodes go by their names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectNotes {
    /// For each object that the tree held more than once, the nodes that it was.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shared: Vec<Vec<String>>,
    /// For each node whose children had only positions, the strings in its static data.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub child_names: BTreeMap<String, Vec<String>>,
}

impl ObjectNotes {
    pub fn is_empty(&self) -> bool {
        self.shared.is_empty() && self.child_names.is_empty()
    }

    /// The notes of the subtree called `top`, with the names that its nodes have within it.
    pub fn within(&self, top: &str) -> Self {
        let inside = |name: &String| match name.strip_prefix(top)? {
            "" => Some(String::new()),
            rest => rest.strip_prefix('/').map(String::from),
        };
        let shared = (self.shared.iter())
            .map(|names| names.iter().filter_map(inside).collect::<Vec<_>>())
            .filter(|names| names.len() > 1);
        let child_names = (self.child_names.iter())
            .filter_map(|(node, names)| Some((inside(node)?, names.clone())));
        Self { shared: shared.collect(), child_names: child_names.collect() }
    }
}
