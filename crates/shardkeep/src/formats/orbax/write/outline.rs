//! What Orbax calls each leaf of a tree and how it stores it, or why it cannot.

use std::collections::HashSet;

use shardkeep_array::{DType, Dims};
use shardkeep_format::orbax::encode::{self, Description, StoredLeaf};
use shardkeep_format::{ArrayInfo, Container, KeyPath, Role, Tree, Value, printable};

use crate::Result;
use crate::formats::conversion::leaves::Refusals;

/// An array to write. `source` tells its writer where the elements come from.
pub(super) struct OutputArray<S> {
    /// With the dtype in which it is stored.
    pub info: ArrayInfo,
    /// The dtype in which the elements come.
    pub given_dtype: DType,
    pub chunks: Dims,
    pub source: S,
}

/// What a leaf holds, unless that is None or a string in the tree itself.
pub(super) enum Content<S> {
    Array(OutputArray<S>, StoredLeaf),
    Text(String),
    /// What Orbax cannot hold.
    Refused(String),
}

/// The arrays of one tree by name, and the files that describe it.
pub(super) struct Outline<S> {
    pub description: Description,
    pub arrays: Vec<(String, OutputArray<S>)>,
}

impl<S> Outline<S> {
    /// Notes in `refusals` all that Orbax cannot hold.
    pub fn of(
        tree: &Tree<usize>,
        refusals: &mut Refusals,
        content: &dyn Fn(&Tree<usize>) -> Result<Content<S>>,
    ) -> Result<Self> {
        let outline = Self { description: Description::default(), arrays: Vec::new() };
        let mut walk = Walk { outline, names: HashSet::new(), refusals, content };
        walk.add(tree, &mut Vec::new()).map(|()| walk.outline)
    }
}

struct Walk<'w, S> {
    outline: Outline<S>,
    names: HashSet<String>,
    refusals: &'w mut Refusals,
    content: &'w dyn Fn(&Tree<usize>) -> Result<Content<S>>,
}

impl<S> Walk<'_, S> {
    /// `route` has the keys that lead to `node`, each with the container that it indexes.
    fn add<'a>(
        &mut self,
        node: &'a Tree<usize>,
        route: &mut Vec<(Container, &'a Value)>,
    ) -> Result<()> {
        let refusal = match node {
            Tree::Branch(Container::PerProcess, _) => Some("a value for each process".into()),
            // Orbax itself stores an integer key as text, and matches it with a target's integer.
            _ if route
                .last()
                .is_some_and(|(_, key)| !matches!(key, Value::Str(_) | Value::Int(_))) =>
            {
                Some("a key that is no string or integer".into())
            }
            Tree::Branch(_, children) if !are_distinct(children) => {
                Some("two keys that are the same as text".into())
            }
            Tree::Branch(container, children) if !children.is_empty() || route.is_empty() => {
                for (key, child) in children {
                    route.push((*container, key));
                    self.add(child, route)?;
                    route.pop();
                }
                None
            }
            _ => {
                let route: Vec<_> =
                    route.iter().map(|(kind, key)| (*kind, key.to_string())).collect();
                self.add_leaf(node, &route)?.err()
            }
        };
        if let Some(what) = refusal {
            self.refusals
                .leaf(KeyPath(&route.iter().map(|(_, key)| *key).collect::<Vec<_>>()), what);
        }
        Ok(())
    }

    /// The inner error says what Orbax cannot hold.
    fn add_leaf(
        &mut self,
        node: &Tree<usize>,
        route: &[(Container, String)],
    ) -> Result<Result<(), String>> {
        let name = encode::stored_name(route);
        let leaf = match node {
            Tree::Branch(container, _) => Ok(StoredLeaf::Empty(*container)),
            Tree::Value(Value::None) => Ok(StoredLeaf::None),
            Tree::Value(Value::Str(text)) => Ok(StoredLeaf::Text(text.clone())),
            _ => match (self.content)(node)? {
                Content::Array(array, leaf) => self.add_array(&name, array).map(|()| leaf),
                Content::Text(text) => Ok(StoredLeaf::Text(text)),
                Content::Refused(what) => Err(what),
            },
        };
        Ok(leaf.and_then(|leaf| {
            // Orbax makes a path of an array's name, and a JSON pointer of a string's.
            let is_misread = match leaf {
                _ if route.is_empty() => false,
                StoredLeaf::Text(_) => name.contains(['/', '~']),
                _ => node.is_leaf() && name.split('/').any(|part| matches!(part, "" | "." | "..")),
            };
            if is_misread {
                return Err("a name that it would take for a path".into());
            }
            if node.is_leaf() && !self.names.insert(name.clone()) {
                return Err(format!("two leaves that it would both call {}", printable(&name)));
            }
            self.outline.description.add(route, leaf);
            Ok(())
        }))
    }

    fn add_array(&mut self, name: &str, array: OutputArray<S>) -> Result<(), String> {
        match &array.info {
            info if info.role == Role::Bytes => return Err("a byte string".into()),
            info if !is_known(info.dtype) => return Err(format!("the dtype {}", info.dtype)),
            info if info.nbytes() == 0 => return Err("an array without elements".into()),
            _ => self.outline.arrays.push((name.into(), array)),
        }
        Ok(())
    }
}

fn are_distinct(children: &[(Value, Tree<usize>)]) -> bool {
    children.iter().map(|(key, _)| key.to_string()).collect::<HashSet<_>>().len() == children.len()
}

/// Whether TensorStore, which reads for Orbax, has the dtype.
fn is_known(dtype: DType) -> bool {
    use DType::*;
    !matches!(
        dtype,
        Int1 | UInt1
            | UInt2
            | UInt4
            | Float6E2M3Fn
            | Float6E3M2Fn
            | Float8E4M3
            | Float8E5M3Fnu
            | BComplex32
            | Complex32
    )
}
