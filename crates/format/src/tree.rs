//! Nested containers of arrays and values, and their flat form.

use std::collections::HashSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::{Result, damaged, ensure};
use crate::{Value, limits, printable};

/// What holds the children of a [`Tree::Branch`]. The keys of all but a dict count from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Container {
    /// A mapping, or the fields of an object.
    Dict,
    /// A list.
    List,
    /// A tuple.
    Tuple,
    /// One child for each process that saved, by rank.
    PerProcess,
}

/// A pytree whose arrays are `A`s.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Tree<A> {
    /// An array.
    Array(A),
    /// A number, a string or `None`.
    Value(Value),
    /// Where the saving program had a function.
    Placeholder,
    /// Children with their keys, in order.
    Branch(Container, Vec<(Value, Tree<A>)>),
}

/// The keys from the top of a tree down to one of its nodes: the identity of a leaf.
#[derive(Clone, Copy, Debug)]
pub struct KeyPath<'a>(pub &'a [&'a Value]);

impl KeyPath<'_> {
    /// The keys joined by `/`. Two leaves may have one name.
    pub fn name(self) -> String {
        self.0.iter().map(ToString::to_string).collect::<Vec<_>>().join("/")
    }
}

/// The name, fit for a message.
impl fmt::Display for KeyPath<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            f.write_str("(the whole tree)")
        } else {
            f.write_str(&printable(&self.name()))
        }
    }
}

/// A node of a tree in flat form. A container has the number of its children, which follow it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Node {
    Array(usize),
    Value(Value),
    Placeholder,
    Dict(usize),
    List(usize),
    Tuple(usize),
    PerProcess(usize),
}

/// A node and its key. The top node's key is `None`.
pub type Entry = (Value, Node);

impl<A> Tree<A> {
    /// A dict of these children.
    pub fn dict<K: Into<Value>>(children: impl IntoIterator<Item = (K, Self)>) -> Self {
        Self::Branch(Container::Dict, children.into_iter().map(|(k, v)| (k.into(), v)).collect())
    }

    /// A list of these children.
    pub fn list(children: impl IntoIterator<Item = Self>) -> Self {
        Self::Branch(Container::List, (0..).map(Value::Int).zip(children).collect())
    }

    /// The child under `key`.
    pub fn get(&self, key: impl Into<Value>) -> Option<&Self> {
        let key = key.into();
        self.children().iter().find(|(other, _)| *other == key).map(|(_, child)| child)
    }

    /// The array, if this node is one.
    pub fn as_array(&self) -> Option<&A> {
        if let Self::Array(array) = self { Some(array) } else { None }
    }

    /// The children with their keys. A leaf has none.
    pub fn children(&self) -> &[(Value, Self)] {
        if let Self::Branch(_, children) = self { children } else { &[] }
    }

    /// Whether this is a leaf. As in JAX, `None` and empty containers are not.
    pub fn is_leaf(&self) -> bool {
        !matches!(self, Self::Branch(..) | Self::Value(Value::None))
    }

    /// The same tree with each array replaced, in order.
    pub fn map<B>(&self, replace: &mut impl FnMut(&A) -> B) -> Tree<B> {
        match self {
            Self::Array(array) => Tree::Array(replace(array)),
            Self::Value(value) => Tree::Value(value.clone()),
            Self::Placeholder => Tree::Placeholder,
            Self::Branch(container, children) => Tree::Branch(
                *container,
                children.iter().map(|(key, child)| (key.clone(), child.map(replace))).collect(),
            ),
        }
    }

    /// Calls `visit` on each node, parents first. It returns whether to go on into the children.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&[&'a Value], &'a Self) -> bool) {
        self.walk_from(&mut Vec::new(), visit);
    }

    fn walk_from<'a>(
        &'a self,
        path: &mut Vec<&'a Value>,
        visit: &mut impl FnMut(&[&'a Value], &'a Self) -> bool,
    ) {
        if visit(path, self) {
            for (key, child) in self.children() {
                path.push(key);
                child.walk_from(path, visit);
                path.pop();
            }
        }
    }
}

impl Tree<usize> {
    /// The nodes, parents first.
    pub fn flatten(&self) -> Vec<Entry> {
        let mut entries = Vec::new();
        self.walk(&mut |path, tree| {
            let node = match tree {
                Self::Array(array) => Node::Array(*array),
                Self::Value(value) => Node::Value(value.clone()),
                Self::Placeholder => Node::Placeholder,
                Self::Branch(Container::Dict, children) => Node::Dict(children.len()),
                Self::Branch(Container::List, children) => Node::List(children.len()),
                Self::Branch(Container::Tuple, children) => Node::Tuple(children.len()),
                Self::Branch(Container::PerProcess, children) => Node::PerProcess(children.len()),
            };
            entries.push((path.last().map_or(Value::None, |&key| key.clone()), node));
            true
        });
        entries
    }

    /// The inverse of [`flatten`](Self::flatten).
    pub fn unflatten(entries: Vec<Entry>) -> Result<Self> {
        limits::check_nodes(entries.len())?;
        let mut entries = entries.into_iter();
        let (_, tree) = Self::take(&mut entries, 0)?;
        ensure!(entries.len() == 0, "has nodes past the end of its tree");
        Ok(tree)
    }

    fn take(entries: &mut std::vec::IntoIter<Entry>, depth: usize) -> Result<(Value, Self)> {
        limits::check_depth(depth)?;
        let (key, node) =
            entries.next().ok_or_else(|| damaged!("ends in the middle of its tree"))?;
        let (container, count) = match node {
            Node::Array(array) => return Ok((key, Self::Array(array))),
            Node::Value(value) => return Ok((key, Self::Value(value))),
            Node::Placeholder => return Ok((key, Self::Placeholder)),
            Node::Dict(count) => (Container::Dict, count),
            Node::List(count) => (Container::List, count),
            Node::Tuple(count) => (Container::Tuple, count),
            Node::PerProcess(count) => (Container::PerProcess, count),
        };
        let children = (0..count).map(|_| Self::take(entries, depth + 1));
        Ok((key, Self::Branch(container, children.collect::<Result<_, _>>()?)))
    }

    /// Checks the limits on nodes, names and depth.
    pub fn check_size(&self) -> Result<()> {
        self.measure(0, 0, &mut 0, &mut 0)
    }

    /// Checks the number of a tree's nodes, and the bytes in their names.
    pub fn check_totals(nodes: usize, name_bytes: usize) -> Result<()> {
        limits::check_nodes(nodes)?;
        let most = limits::NAME_BYTES;
        ensure!(name_bytes <= most, "has more than {most} bytes of names");
        Ok(())
    }

    /// Adds this node, whose name takes `name` bytes, and all below it to `nodes` and `bytes`.
    fn measure(
        &self,
        depth: usize,
        name: usize,
        nodes: &mut usize,
        bytes: &mut usize,
    ) -> Result<()> {
        *nodes += 1;
        *bytes += name;
        limits::check_depth(depth)?;
        Self::check_totals(*nodes, *bytes)?;
        for (key, child) in self.children() {
            child.measure(depth + 1, name + key.name_bytes(), nodes, bytes)?;
        }
        Ok(())
    }

    /// Checks that keys are sound and distinct, and that arrays are numbered below `arrays`.
    pub fn validate(&self, arrays: usize) -> Result<()> {
        self.check_size()?;
        let check_value = |value: &Value, what: &str, name: KeyPath<'_>| {
            let most = limits::KEY_DEPTH;
            ensure!(
                value.depth() <= most,
                "has a {what} of more than {most} nested tuples at {name}"
            );
            ensure!(value.is_well_formed(), "has a malformed {what} at {name}");
            Ok(())
        };
        let mut result = Ok(());
        self.walk(&mut |path, tree| {
            let check = || {
                let name = KeyPath(path);
                path.last().map_or(Ok(()), |key| check_value(key, "key", name))?;
                let mut keys = tree.children().iter().map(|(key, _)| key);
                match tree {
                    Self::Array(array) => ensure!(*array < arrays, "has no array for {name}"),
                    Self::Value(value) => check_value(value, "value", name)?,
                    Self::Placeholder => {}
                    Self::Branch(Container::Dict, children) => {
                        let distinct = keys.collect::<HashSet<_>>().len();
                        ensure!(distinct == children.len(), "has one key twice in {name}");
                    }
                    Self::Branch(_, children) => {
                        let counts =
                            (0..children.len() as i64).all(|i| keys.next() == Some(&i.into()));
                        ensure!(counts, "has a sequence whose keys do not count from 0 at {name}");
                    }
                }
                Ok(())
            };
            if result.is_ok() {
                result = check();
            }
            result.is_ok()
        });
        result
    }
}
