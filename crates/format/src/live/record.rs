//! A record, which commits one position of the log.

use serde::{Deserialize, Serialize};

use crate::error::{Result, damaged, ensure};
use crate::native::{SaveId, envelope};
use crate::{Hash, Node, Tree, Value, json, limits};

/// The newest form of a record that this code reads, and the one that it writes.
const FORMAT: u64 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    version: u64,
    /// The random identity of the publisher that wrote it.
    pub publisher: SaveId,
    /// Milliseconds from 1970.
    pub created: u64,
    /// `None` in a claim, with which a publisher takes over the folder.
    pub weights: Option<Version>,
}

/// One published version of the weights.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    /// The trainer's number for it, which a later publisher may use again.
    pub number: u64,
    pub id: SaveId,
    /// Bytes in its arrays.
    pub nbytes: u64,
    /// `None` if it was published only in full.
    pub patch: Option<Patch>,
}

/// How a version differs from the one at the position before.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Patch {
    /// The id of that version.
    pub base: SaveId,
    /// The plain values that have changed, by their nodes' positions in the flattened tree.
    pub values: Vec<(usize, Value)>,
    pub parts: Vec<Part>,
}

/// A file with the changes to some of the tiles that one process writes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub process: u32,
    pub number: u32,
    /// The lowest and the highest of its tiles, each as an array's position and a tile's number.
    pub first: (usize, u64),
    pub last: (usize, u64),
    pub size: u64,
    pub hash: Hash,
}

impl Record {
    pub fn new(publisher: SaveId, created: u64, weights: Option<Version>) -> Self {
        Self { version: FORMAT, publisher, created, weights }
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let bytes = envelope::encode(self)?;
        check_size(&bytes).map(|()| bytes)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        check_size(bytes)?;
        let body = envelope::body(bytes)?;
        envelope::check_version(body, FORMAT)?;
        let record: Self = envelope::parse(body)?;
        let patch = record.weights.as_ref().and_then(|version| version.patch.as_ref());
        let most = limits::PART_BYTES as u64;
        let fits = patch.is_none_or(|patch| patch.parts.iter().all(|part| part.size <= most));
        ensure!(fits, "lists a part of more than {most} bytes");
        Ok(record)
    }
}

fn check_size(record: &[u8]) -> Result<()> {
    let most = limits::METADATA_BYTES;
    ensure!(record.len() <= most, "has more than {most} bytes");
    let most = limits::NODES;
    ensure!(!json::has_more_values(record, most), "has more than {most} values");
    Ok(())
}

impl Patch {
    /// Bytes in its parts.
    pub fn size(&self) -> u64 {
        self.parts.iter().map(|part| part.size).sum()
    }
}

/// The plain values in which `new` differs from `old`. `None` if it differs in anything else.
pub fn changed_values(old: &Tree<usize>, new: &Tree<usize>) -> Option<Vec<(usize, Value)>> {
    let old = old.flatten();
    let new = new.flatten();
    if old.len() != new.len() {
        return None;
    }
    let pairs = old.into_iter().zip(new).enumerate().filter(|(_, (old, new))| old != new);
    let value = |(position, pair)| match pair {
        ((old_key, Node::Value(_)), (key, Node::Value(value))) if key == old_key => {
            Some((position, value))
        }
        _ => None,
    };
    pairs.map(value).collect()
}

/// Undoes [`changed_values`].
pub fn with_values(old: &Tree<usize>, values: &[(usize, Value)]) -> Result<Tree<usize>> {
    let mut entries = old.flatten();
    for (position, value) in values {
        match entries.get_mut(*position) {
            Some((_, Node::Value(slot))) if value.is_well_formed() => *slot = value.clone(),
            _ => return Err(damaged!("has a value that does not fit the tree")),
        }
    }
    Tree::unflatten(entries)
}
