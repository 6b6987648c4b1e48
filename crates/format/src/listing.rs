//! The leaves of a checkpoint as a flat list: what `describe`, the command and the Rust API show.

use crate::{ArrayInfo, Container, KeyPath, Role, Tree, Unreadable, Value, printable};

/// A node without children: a leaf, `None` or an empty container.
pub struct ListedLeaf<'a> {
    /// The keys joined by `/`.
    pub name: String,
    /// The keys that lead here, each with the container that it indexes.
    pub route: Vec<(Container, &'a Value)>,
    pub node: &'a Tree<usize>,
    /// If it is stored as an array, its position among the checkpoint's arrays and what it is.
    pub array: Option<(usize, &'a ArrayInfo)>,
}

/// The nodes of `tree` that have no children, in order. Its arrays are positions in `arrays`.
pub fn list_leaves<'a>(tree: &'a Tree<usize>, arrays: &'a [ArrayInfo]) -> Vec<ListedLeaf<'a>> {
    let mut leaves = Vec::new();
    let mut containers = Vec::new();
    tree.walk(&mut |path, node| {
        containers.truncate(path.len());
        match node {
            Tree::Branch(container, children) if !children.is_empty() => {
                containers.push(*container)
            }
            _ => leaves.push(ListedLeaf {
                name: KeyPath(path).name(),
                route: containers.iter().copied().zip(path.iter().copied()).collect(),
                node,
                array: node.as_array().map(|&array| (array, &arrays[array])),
            }),
        }
        true
    });
    leaves
}

impl ListedLeaf<'_> {
    /// The name, fit for a terminal.
    pub fn label(&self) -> String {
        if self.route.is_empty() { "(the whole tree)".into() } else { printable(&self.name) }
    }

    /// The array, unless that only carries a long string, or cannot be read.
    pub fn numbers(&self) -> Option<(usize, &ArrayInfo)> {
        self.array.filter(|(_, info)| {
            !matches!(info.role, Role::Text | Role::Bytes | Role::Unreadable(_))
        })
    }

    pub fn unreadable(&self) -> Option<&Unreadable> {
        self.array?.1.as_unreadable()
    }

    /// The shape of an array. Any other leaf has no axes.
    pub fn shape(&self) -> &[usize] {
        match self.unreadable() {
            Some(unreadable) => &unreadable.shape,
            None => self.numbers().map_or(&[], |(_, info)| &info.shape),
        }
    }

    pub fn nbytes(&self) -> u64 {
        self.array
            .filter(|_| self.unreadable().is_none())
            .map_or(0, |(_, info)| info.nbytes() as u64)
    }

    /// The dtype of an array, or the Python type of anything else.
    pub fn kind(&self) -> &'static str {
        match (self.node, self.array) {
            (_, Some((_, info))) if info.role == Role::Text => "str",
            (_, Some((_, info))) if info.role == Role::Bytes => "bytes",
            _ if self.unreadable().is_some() => "unreadable",
            (_, Some((_, info))) => info.dtype.name(),
            (Tree::Value(Value::None), _) => "None",
            (Tree::Value(Value::Bool(_)), _) => "bool",
            (Tree::Value(Value::Int(_) | Value::BigInt(_)), _) => "int",
            (Tree::Value(Value::Float(_)), _) => "float",
            (Tree::Value(Value::Complex(..)), _) => "complex",
            (Tree::Value(Value::Str(_)), _) => "str",
            (Tree::Value(Value::Bytes(_)), _) => "bytes",
            (Tree::Branch(Container::Dict, _), _) => "dict",
            (Tree::Branch(Container::List, _), _) => "list",
            (Tree::Placeholder, _) => "function",
            _ => "tuple",
        }
    }

    /// The implementation of the PRNG keys whose data this is.
    pub fn prng(&self) -> Option<&str> {
        if let Role::PrngKey(name) = &self.array?.1.role { Some(name) } else { None }
    }
}
