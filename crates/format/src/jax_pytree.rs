//! The tree that `jax.experimental.array_serialization.pytree_serialization` saves.
//!
//! Its JSON file describes each leaf, and has the tree's structure as a FlatBuffer in base64. That
//! has one kind of table, so it is read here and not by generated code.

use std::collections::HashSet;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;

use crate::error::{Result, damaged, ensure};
use crate::{Container, Tree, Value, json, limits};

pub const FILE: &str = "pytreedef.json";
/// An OCDBT database, with a zarr array under each leaf's number.
pub const ARRAYS: &str = "array_store";

// The slots of a node's table.
const KIND: usize = 0;
const CHILDREN: usize = 1;
const NAMES: usize = 2;
const AUXILIARY_DATA: usize = 4;

// The kinds of node.
const LEAF: u8 = 0;
const NONE: u8 = 1;
const TUPLE: u8 = 2;
const LIST: u8 = 3;
const DICT: u8 = 4;
const REGISTERED_CLASS: u8 = 5;

#[derive(Deserialize)]
struct Document {
    #[serde(rename = "__jax_pytreedef_repr")]
    structure: String,
    #[serde(rename = "__jax_leaf_ids")]
    leaves: Vec<Option<String>>,
}

/// The tree, with each array as its leaf's number.
pub fn decode(bytes: &[u8]) -> Result<Tree<usize>> {
    let Document { structure, leaves } = json::parse(bytes)?;
    let malformed = || damaged!("has a tree that is malformed");
    let buffer = STANDARD.decode(structure).map_err(|_| malformed())?;
    let mut walk =
        Walk { buffer: &buffer, leaves: &leaves, next_leaf: 0, nodes: 0, key_bytes: 0, deepest: 0 };
    let tree = walk.follow(0).and_then(|root| walk.node(root, 0));
    Tree::check_totals(walk.nodes, walk.key_bytes)?;
    limits::check_depth(walk.deepest)?;
    let tree = tree.ok_or_else(malformed)?;
    ensure!(walk.next_leaf == leaves.len(), "describes more leaves than its tree has");
    Ok(tree)
}

struct Walk<'a> {
    buffer: &'a [u8],
    leaves: &'a [Option<String>],
    next_leaf: usize,
    // Tables may share their children and names, so a small buffer can spell any number of them.
    nodes: usize,
    key_bytes: usize,
    deepest: usize,
}

impl<'a> Walk<'a> {
    fn bytes_at<const N: usize>(&self, at: usize) -> Option<[u8; N]> {
        self.buffer.get(at..)?.first_chunk().copied()
    }

    /// Where the offset at `at` leads.
    fn follow(&self, at: usize) -> Option<usize> {
        at.checked_add(u32::from_le_bytes(self.bytes_at(at)?) as usize)
    }

    /// Where a field of a table is. The inner `None` says that it has its default.
    fn field(&self, table: usize, slot: usize) -> Option<Option<usize>> {
        let back = i32::from_le_bytes(self.bytes_at(table)?) as isize;
        let vtable = table.checked_add_signed(-back)?;
        let entry = 4 + 2 * slot;
        let short = |at| self.bytes_at(at).map(|bytes| usize::from(u16::from_le_bytes(bytes)));
        let offset = if entry < short(vtable)? { short(vtable + entry)? } else { 0 };
        Some((offset > 0).then_some(table + offset))
    }

    /// The bytes of the vector or string to which the offset at `at` leads, and where they start.
    fn vector(&self, at: usize, item_size: usize) -> Option<(usize, &'a [u8])> {
        let header = self.follow(at)?;
        let start = header + 4;
        let count = u32::from_le_bytes(self.bytes_at(header)?) as usize;
        Some((start, self.buffer.get(start..)?.get(..count * item_size)?))
    }

    /// Where each offset of a field that is a vector of offsets is.
    fn offsets(&self, table: usize, slot: usize) -> Option<impl Iterator<Item = usize> + use<>> {
        let field = self.field(table, slot)?;
        let (start, bytes) = field.map_or(Some((0, &[][..])), |at| self.vector(at, 4))?;
        Some((start..start + bytes.len()).step_by(4))
    }

    fn text(&mut self, at: usize) -> Option<&'a [u8]> {
        let (_, bytes) = self.vector(at, 1)?;
        self.key_bytes += bytes.len() + 1;
        (self.key_bytes <= limits::NAME_BYTES).then_some(bytes)
    }

    fn node(&mut self, table: usize, depth: usize) -> Option<Tree<usize>> {
        self.nodes += 1;
        self.deepest = self.deepest.max(depth);
        if self.nodes > limits::NODES || depth > limits::DEPTH {
            return None;
        }
        let children = self.offsets(table, CHILDREN)?;
        let children: Vec<_> =
            children.map(|at| self.node(self.follow(at)?, depth + 1)).collect::<Option<_>>()?;
        let [kind] = self.field(table, KIND)?.map_or(Some([LEAF]), |at| self.bytes_at(at))?;
        match kind {
            LEAF if children.is_empty() => {
                let number = self.next_leaf;
                self.next_leaf += 1;
                let is_array = self.leaves.get(number)?.as_ref().is_some_and(|leaf| leaf != "null");
                Some(if is_array { Tree::Array(number) } else { Tree::Value(Value::None) })
            }
            NONE if children.is_empty() => Some(Tree::Value(Value::None)),
            TUPLE => {
                Some(Tree::Branch(Container::Tuple, (0..).map(Value::Int).zip(children).collect()))
            }
            LIST => Some(Tree::list(children)),
            DICT => {
                let names = self.offsets(table, NAMES)?.take(children.len() + 1);
                let names = names.map(|at| String::from_utf8(self.text(at)?.into()).ok());
                let names: Vec<_> = names.collect::<Option<_>>()?;
                are_keys(&names, &children).then(|| dict(names, children))
            }
            // Named tuples and ordered dicts list their keys as JSON.
            REGISTERED_CLASS => {
                let data =
                    self.field(table, AUXILIARY_DATA)?.map_or(Some(&[][..]), |at| self.text(at))?;
                Some(match json::parse::<Vec<String>>(data) {
                    Ok(names) if are_keys(&names, &children) => dict(names, children),
                    _ => Tree::list(children),
                })
            }
            _ => None,
        }
    }
}

fn are_keys(names: &[String], children: &[Tree<usize>]) -> bool {
    names.len() == children.len() && HashSet::<&String>::from_iter(names).len() == names.len()
}

fn dict(names: Vec<String>, children: Vec<Tree<usize>>) -> Tree<usize> {
    Tree::dict(names.into_iter().map(Value::Str).zip(children))
}
