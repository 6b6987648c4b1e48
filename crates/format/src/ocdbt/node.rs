//! A node of the B+tree.

use std::ops::Range;
use std::sync::Arc;

use super::fields::{Fields, Strings, unwrap};
use super::{NODE_MAGIC, Reference};
use crate::error::{Result, ensure};

/// What stands under one key of a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    /// A value, as a range of [`Node::body`].
    Inline(Range<usize>),
    /// A value in a data file.
    Indirect(Reference),
    /// The node with the keys from this one on. They leave out the first `shared` bytes of this one.
    Child { node: Reference, shared: usize },
}

#[derive(Debug)]
pub struct Node {
    /// Zero for a leaf.
    pub height: u8,
    pub body: Arc<Vec<u8>>,
    /// One for each key.
    pub entries: Vec<Entry>,
    /// About how many bytes of memory it took to decode.
    pub footprint: usize,
    keys: Strings,
}

impl Node {
    /// Decodes the `bytes` that `place` refers to.
    pub fn decode(bytes: &[u8], place: &Reference) -> Result<Self> {
        let body = unwrap(bytes, NODE_MAGIC)?;
        let mut fields = Fields::new(&body);
        let [height] = fields.array()?;
        let table = fields.file_table(&place.file[..place.base])?;
        let count = fields.count()?;
        let (keys, shared) = fields.strings(count, if height > 0 { count } else { 0 })?;
        ensure!((1..count).all(|i| keys.get(i - 1) < keys.get(i)), "has keys out of order");
        let mut entries = Vec::with_capacity(count);
        if height > 0 {
            let columns = fields.column(3 * count)?;
            for (i, &shared) in shared.iter().enumerate() {
                ensure!(shared <= keys.get(i).len() as u64, "has a malformed key");
                let node = table.refer(columns[i], columns[count + i], columns[2 * count + i])?;
                entries.push(Entry::Child { node, shared: shared as usize });
            }
        } else {
            let lengths = fields.column(count)?;
            let kinds = fields.column(count)?;
            ensure!(kinds.iter().all(|&kind| kind <= 1), "has an unknown kind of value");
            let indirect = kinds.iter().sum::<u64>() as usize;
            let mut places = fields.column(indirect)?.into_iter().zip(fields.column(indirect)?);
            for (length, kind) in lengths.into_iter().zip(kinds) {
                let start = fields.at;
                entries.push(match (kind == 1).then(|| places.next()).flatten() {
                    Some((file, offset)) => Entry::Indirect(table.refer(file, offset, length)?),
                    None => Entry::Inline(start..start + fields.take(length)?.len()),
                });
            }
        }
        let footprint =
            body.len() + table.footprint() + keys.footprint() + size_of_val(&entries[..]);
        Ok(Self { height, body: Arc::new(body), entries, footprint, keys })
    }

    /// The key of an entry, less the start that the node's parents supply.
    pub fn key(&self, entry: usize) -> &[u8] {
        self.keys.get(entry)
    }

    /// The last entry whose key is not past `key`.
    pub fn locate(&self, key: &[u8]) -> Option<usize> {
        let (mut low, mut high) = (0, self.keys.len());
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = if self.key(middle) <= key { (middle + 1, high) } else { (low, middle) };
        }
        low.checked_sub(1)
    }
}
