//! `_METADATA`: the keys and the kind of each leaf of a tree.

use std::collections::HashMap;
use std::fmt;

use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value as Json;

use crate::error::{Result, damaged};
use crate::{Container, Tree, Value, json, limits};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LeafKind {
    Array,
    /// A number, stored as an array of no axes.
    Scalar,
    Text,
    /// Its value is in the msgpack file.
    Aggregated,
    /// Of a type that the saving program registered under this name.
    Custom(String),
}

#[derive(Clone, Debug)]
pub struct Leaf {
    pub keys: Vec<String>,
    pub kind: LeafKind,
}

impl Leaf {
    /// The name under which its value is stored.
    pub fn name(&self) -> String {
        self.keys.join(".")
    }
}

#[derive(Debug)]
pub struct TreeMetadata {
    /// Its arrays are positions in `leaves`.
    pub tree: Tree<usize>,
    pub leaves: Vec<Leaf>,
    /// Older versions do not say.
    pub use_ocdbt: Option<bool>,
    pub use_zarr3: bool,
    /// Whether chunks that hold only the fill value were written like any other.
    pub stores_every_chunk: bool,
    /// Whether zstd's frames have checksums, which zarr 2 cannot say. Only we write this field.
    pub has_zstd_checksums: bool,
    pub metadata: Option<Tree<usize>>,
}

#[derive(Deserialize)]
struct Fields {
    #[serde(deserialize_with = "values_in_order")]
    tree_metadata: Vec<Entry>,
    use_ocdbt: Option<bool>,
    use_zarr3: Option<bool>,
    store_array_data_equal_to_fill_value: Option<bool>,
    zstd_checksums: Option<bool>,
    custom_metadata: Option<Json>,
}

#[derive(Deserialize)]
struct Entry {
    key_metadata: Vec<Key>,
    value_metadata: Content,
}

#[derive(Deserialize)]
struct Key {
    key: Json,
    key_type: u8,
}

#[derive(Deserialize)]
struct Content {
    value_type: String,
    #[serde(default)]
    skip_deserialize: bool,
}

fn values_in_order<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Entry>, D::Error> {
    struct Values;

    impl<'de> Visitor<'de> for Values {
        type Value = Vec<Entry>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object of leaves")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Vec<Entry>, A::Error> {
            let next = || map.next_entry::<IgnoredAny, _>().transpose();
            std::iter::from_fn(next).map(|entry| entry.map(|(_, entry)| entry)).collect()
        }
    }

    deserializer.deserialize_map(Values)
}

/// A node without children, and the keys that lead to it: `Int`s in sequences, `Str`s in dicts.
type TerminalNode = (Vec<Value>, Tree<usize>);

impl TreeMetadata {
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let fields: Fields = json::parse_up_to(bytes, limits::LEAF_LIST_VALUES)?;
        let mut leaves = Vec::new();
        let mut terminals = Vec::new();
        for Entry { key_metadata, value_metadata } in fields.tree_metadata {
            limits::check_depth(key_metadata.len())?;
            let path = key_metadata.into_iter().map(key).collect::<Result<Vec<_>, _>>()?;
            let node = node(value_metadata, |kind| {
                leaves.push(Leaf { keys: path.iter().map(Value::to_string).collect(), kind });
                Tree::Array(leaves.len() - 1)
            });
            terminals.push((path, node));
        }
        let mut gaps = limits::GAPS;
        Ok(Self {
            tree: assemble(terminals.iter().collect(), 0, &mut gaps)?,
            leaves,
            use_ocdbt: fields.use_ocdbt,
            use_zarr3: fields.use_zarr3.unwrap_or(false),
            stores_every_chunk: fields.store_array_data_equal_to_fill_value.unwrap_or(false),
            has_zstd_checksums: fields.zstd_checksums.unwrap_or(false),
            metadata: fields.custom_metadata.as_ref().map(json::to_tree).transpose()?,
        })
    }
}

fn key(Key { key, key_type }: Key) -> Result<Value> {
    let text = if let Json::String(text) = key { text } else { key.to_string() };
    match (key_type, text.parse::<u32>()) {
        (1, Ok(index)) => Ok(Value::Int(index.into())),
        (2, _) => Ok(Value::Str(text)),
        _ => Err(damaged!("has the malformed key {text:?}")),
    }
}

fn node(content: Content, leaf: impl FnOnce(LeafKind) -> Tree<usize>) -> Tree<usize> {
    let empty = |container| Tree::Branch(container, Vec::new());
    match content.value_type.as_str() {
        "None" | "Unknown" => Tree::Value(Value::None),
        "Dict" | "NamedTuple" => empty(Container::Dict),
        "List" => empty(Container::List),
        "Tuple" => empty(Container::Tuple),
        _ if content.skip_deserialize => leaf(LeafKind::Aggregated),
        "jax.Array" | "np.ndarray" => leaf(LeafKind::Array),
        "scalar" => leaf(LeafKind::Scalar),
        "string" => leaf(LeafKind::Text),
        _ => leaf(LeafKind::Custom(content.value_type)),
    }
}

/// The tree of `terminals`, which share their first `depth` keys. Places in a sequence that no
/// terminal has are `None`, up to `gaps` in all.
fn assemble(terminals: Vec<&TerminalNode>, depth: usize, gaps: &mut usize) -> Result<Tree<usize>> {
    if let [(path, node)] = &terminals[..]
        && path.len() == depth
    {
        return Ok(node.clone());
    }
    let mut groups = Vec::<(&Value, Vec<_>)>::new();
    let mut positions = HashMap::new();
    for terminal in terminals {
        let key =
            terminal.0.get(depth).ok_or_else(|| damaged!("has two leaves with the same keys"))?;
        let position = *positions.entry(key).or_insert(groups.len());
        if position == groups.len() {
            groups.push((key, Vec::new()));
        }
        groups[position].1.push(terminal);
    }
    let child =
        |(key, terminals): (&Value, _)| Ok((key.clone(), assemble(terminals, depth + 1, gaps)?));
    let children = groups.into_iter().map(child).collect::<Result<Vec<_>>>()?;
    let index = |key: &Value| if let Value::Int(i) = key { Some(*i as usize) } else { None };
    let indices: Option<Vec<_>> = children.iter().map(|(key, _)| index(key)).collect();
    let Some((&last, indices)) = indices.as_ref().and_then(|all| Some((all.iter().max()?, all)))
    else {
        return Ok(Tree::Branch(Container::Dict, children));
    };
    *gaps = (gaps.checked_sub(last + 1 - indices.len()))
        .ok_or_else(|| damaged!("leaves out more than {} items of sequences", limits::GAPS))?;
    let mut items = vec![Tree::Value(Value::None); last + 1];
    indices.iter().zip(children).for_each(|(&i, (_, child))| items[i] = child);
    Ok(Tree::list(items))
}
