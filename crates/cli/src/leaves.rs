//! The ends of a checkpoint's tree, as commands list them.

use shardkeep::engine::Source;
use shardkeep::engine::format::{ArrayInfo, KeyPath, Role, printable};
use shardkeep::{Container, Tree, Value};

use crate::text;

/// A node without children: a leaf, `None` or an empty container.
pub struct End<'a> {
    pub name: String,
    /// The keys that lead here, each with the container that it indexes.
    pub route: Vec<(Container, &'a Value)>,
    pub node: &'a Tree<usize>,
    /// If it is stored as an array, its position in the source and what it is.
    pub array: Option<(usize, &'a ArrayInfo)>,
}

/// The ends of `tree`, whose arrays are those of `source`, in order.
pub fn ends<'a>(source: &'a Source, tree: &'a Tree<usize>) -> Vec<End<'a>> {
    let (mut ends, mut containers) = (Vec::new(), Vec::new());
    tree.walk(&mut |path, node| {
        containers.truncate(path.len());
        match node {
            Tree::Branch(container, children) if !children.is_empty() => {
                containers.push(*container)
            }
            _ => ends.push(End {
                name: KeyPath(path).name(),
                route: containers.iter().copied().zip(path.iter().copied()).collect(),
                node,
                array: node.as_array().map(|&array| (array, &source.contents().arrays[array])),
            }),
        }
        true
    });
    ends
}

impl End<'_> {
    /// The name, fit for a terminal.
    pub fn label(&self) -> String {
        if self.route.is_empty() { "(the whole tree)".into() } else { printable(&self.name) }
    }

    /// The array, unless that only carries a long string.
    pub fn numbers(&self) -> Option<(usize, &ArrayInfo)> {
        self.array.filter(|(_, info)| !matches!(info.role, Role::Text | Role::Bytes))
    }

    pub fn nbytes(&self) -> u64 {
        self.array.map_or(0, |(_, info)| info.nbytes() as u64)
    }

    /// The dtype of an array, or the Python type of anything else.
    pub fn kind(&self) -> &'static str {
        match (self.node, self.array) {
            (_, Some((_, info))) if info.role == Role::Text => "str",
            (_, Some((_, info))) if info.role == Role::Bytes => "bytes",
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

    /// Such as `float32[8, 128]` or `int 100`.
    pub fn summary(&self) -> String {
        match (self.node, self.numbers()) {
            (_, Some((_, info))) => {
                let keys = self.prng().map(|name| format!(" ({} keys)", printable(name)));
                format!("{}{:?}{}", info.dtype, info.shape, keys.unwrap_or_default())
            }
            (Tree::Value(value), _) if self.node.is_leaf() => {
                format!("{} {}", self.kind(), text::value(value))
            }
            (Tree::Branch(..), _) => format!("empty {}", self.kind()),
            _ => self.kind().into(),
        }
    }
}
