//! Builds a B+tree from all of a database's keys.

use std::collections::BTreeMap;

use super::encode_fields::{Body, NewFile};
use super::{Config, NODE_MAGIC, Reference, Version};

/// The most bytes that the numbers of one entry take, or the numbers of a node's header.
const NUMBERS: usize = 48;
/// The size of a node if the config allows a larger one, or sets no limit.
const LARGEST_NODE: u64 = 8 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Bytes(Vec<u8>),
    Stored(Reference),
}

struct Subtree<'a> {
    first_key: &'a [u8],
    node: Reference,
    /// Keys, bytes in nodes, and bytes in values outside them.
    totals: [u64; 3],
}

/// Adds the nodes to `file`, and those values that are too long for them. The result has no
/// generation and no time yet.
pub fn encode_tree(
    mut values: BTreeMap<Vec<u8>, Value>,
    config: &Config,
    file: &mut NewFile,
) -> Version {
    for value in values.values_mut() {
        match value {
            Value::Bytes(bytes) if bytes.len() as u64 > config.max_inline_value_bytes => {
                *value = Value::Stored(file.add(bytes));
            }
            Value::Stored(place) => place.base = 0,
            Value::Bytes(_) => {}
        }
    }
    let entries: Vec<_> = values.iter().map(|(key, value)| (&key[..], value)).collect();
    let size = |&(key, value): &(&[u8], &Value)| match value {
        Value::Bytes(bytes) => key.len() + bytes.len(),
        Value::Stored(place) => key.len() + place.file.len(),
    };
    let mut level: Vec<_> =
        runs(&entries, config, size).map(|entries| leaf(entries, config, file)).collect();
    let mut height = 0;
    while level.len() > 1 {
        height += 1;
        let children = runs(&level, config, |child| child.first_key.len());
        level = children.map(|children| interior(children, height, config, file)).collect();
    }
    let [keys, tree_bytes, indirect_value_bytes] = level.first().map_or([0; 3], |root| root.totals);
    let root = level.pop().map(|root| root.node);
    Version { root, height, keys, tree_bytes, indirect_value_bytes, ..Version::default() }
}

/// As many entries at a time as fit a node, but two at least, so that each level is smaller.
fn runs<'a, T>(
    mut entries: &'a [T],
    config: &Config,
    size: impl Fn(&T) -> usize,
) -> impl Iterator<Item = &'a [T]> {
    let limit =
        Some(config.max_decoded_node_bytes).filter(|limit| (1..LARGEST_NODE).contains(limit));
    std::iter::from_fn(move || {
        let mut bytes = NUMBERS;
        let fitting = entries.iter().take_while(|entry| {
            bytes += size(entry) + NUMBERS;
            bytes as u64 <= limit.unwrap_or(LARGEST_NODE)
        });
        let count = fitting.count().max(2).min(entries.len());
        entries.split_off(..count).filter(|run| !run.is_empty())
    })
}

fn leaf<'a>(entries: &[(&'a [u8], &Value)], config: &Config, file: &mut NewFile) -> Subtree<'a> {
    let (keys, values): (Vec<_>, Vec<_>) = entries.iter().copied().unzip();
    let places = values.iter().filter_map(|value| match value {
        Value::Stored(place) => Some(place),
        Value::Bytes(_) => None,
    });
    let mut body = Body(vec![0]);
    let files = body.file_table(places.clone());
    body.varint(keys.len() as u64);
    body.strings(&keys, &[]);
    body.column(&values, |value| match value {
        Value::Bytes(bytes) => bytes.len() as u64,
        Value::Stored(place) => place.length,
    });
    body.column(&values, |value| matches!(value, Value::Stored(_)).into());
    body.column(files, |file| file);
    body.column(places.clone(), |place| place.offset);
    for value in &values {
        if let Value::Bytes(bytes) = value {
            body.0.extend(bytes);
        }
    }
    let node = file.add(&body.wrap(NODE_MAGIC, config));
    let totals = [keys.len() as u64, node.length, places.map(|place| place.length).sum()];
    Subtree { first_key: keys[0], node, totals }
}

fn interior<'a>(
    children: &[Subtree<'a>],
    height: u8,
    config: &Config,
    file: &mut NewFile,
) -> Subtree<'a> {
    let keys: Vec<_> = children.iter().map(|child| child.first_key).collect();
    let mut body = Body(vec![height]);
    let files = body.file_table(children.iter().map(|child| &child.node));
    body.varint(keys.len() as u64);
    // Children hold their keys whole.
    body.strings(&keys, &vec![0; keys.len()]);
    body.column(files, |file| file);
    body.column(children, |child| child.node.offset);
    body.column(children, |child| child.node.length);
    (0..3).for_each(|i| body.column(children, |child| child.totals[i]));
    let node = file.add(&body.wrap(NODE_MAGIC, config));
    let mut totals = [0, 1, 2].map(|i| children.iter().map(|child| child.totals[i]).sum());
    totals[1] += node.length;
    Subtree { first_key: keys[0], node, totals }
}
