//! The root, which describes a checkpoint and commits it.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{IndexRef, Manifest, ObjectNotes, SaveId, envelope};
use crate::error::{Result, ensure};
use crate::{KeyPath, Tree, Value, json, limits};

/// The newest format version that this code reads, and the one that it writes.
pub const VERSION: u64 = 2;

/// What the user, or a conversion, says about a checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notes {
    /// A tree without arrays.
    #[serde(with = "super::manifest::flat")]
    pub metadata: Tree<usize>,
    /// The figures by which a training run ranks its steps.
    pub metrics: BTreeMap<String, Value>,
    /// Set if the keys may differ in kind or in nesting from those of the program that saved the
    /// tree, so that only the names of leaves can be trusted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub by_name: bool,
    /// If the tree was an Orbax step, the name of its one item that is a tree.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub item: Option<Value>,
    /// The leaves that have NaNs or infinities. `None` if the save did not count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nonfinite: Option<Vec<NonfiniteLeaf>>,
    #[serde(default, skip_serializing_if = "ObjectNotes::is_empty")]
    pub objects: ObjectNotes,
}

/// A leaf in which a save found NaNs or infinities.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NonfiniteLeaf {
    pub name: String,
    /// A position in the manifest's arrays. `None` for a number that is stored in the tree.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub array: Option<usize>,
    pub count: u64,
}

impl NonfiniteLeaf {
    /// Lists such leaves of `tree`, in its order. `in_arrays` has each array's count, by position.
    pub fn list(tree: &Tree<usize>, in_arrays: &BTreeMap<usize, u64>) -> Vec<Self> {
        let mut leaves = Vec::new();
        tree.walk(&mut |path, node| {
            let array = node.as_array().copied();
            let count = match array {
                Some(array) => in_arrays.get(&array).copied().unwrap_or(0),
                None => Self::count_in_value(node),
            };
            if count > 0 {
                leaves.push(Self { name: KeyPath(path).name(), array, count });
            }
            true
        });
        leaves
    }

    /// 1 if `node` is a number that is NaN or infinite, and otherwise 0.
    pub fn count_in_value(node: &Tree<usize>) -> u64 {
        u64::from(match node {
            Tree::Value(Value::Float(value)) => !value.is_finite(),
            Tree::Value(Value::Complex(real, imaginary)) => {
                !real.is_finite() || !imaginary.is_finite()
            }
            _ => false,
        })
    }
}

impl Default for Notes {
    fn default() -> Self {
        Self {
            metadata: Tree::dict::<Value>([]),
            metrics: BTreeMap::new(),
            by_name: false,
            item: None,
            nonfinite: None,
            objects: ObjectNotes::default(),
        }
    }
}

impl Notes {
    pub fn validate(&self) -> Result<()> {
        ensure!(self.metrics.values().all(Value::is_well_formed), "has a malformed metric");
        self.metadata.validate(0)
    }

    /// The NaNs and infinities in all leaves, if the save counted them.
    pub fn nonfinite_total(&self) -> Option<u64> {
        Some(self.nonfinite.as_ref()?.iter().fold(0, |sum, leaf| leaf.count.saturating_add(sum)))
    }

    /// The names of the leaves that have any, if the save counted.
    pub fn nonfinite_names(&self) -> Option<Vec<String>> {
        Some(self.nonfinite.as_ref()?.iter().map(|leaf| leaf.name.clone()).collect())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Root {
    pub version: u64,
    pub id: SaveId,
    /// Milliseconds from 1970 to the commit.
    pub created: u64,
    pub notes: Notes,
    pub manifest: Manifest,
    /// One for each process, by rank. A process that wrote no tile has no index.
    pub indexes: Vec<Option<IndexRef>>,
}

/// The fields of a root that retention goes by. It leaves out the manifest, which may be large.
#[derive(Clone, Debug, Deserialize)]
pub struct Summary {
    pub id: SaveId,
    pub created: u64,
    pub notes: Notes,
}

impl Root {
    /// Bytes in all indexes and packs.
    pub fn data_bytes(&self) -> u64 {
        self.indexes.iter().flatten().fold(0, |sum, index| index.stored.saturating_add(sum))
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        self.manifest.tree.check_size()?;
        self.manifest.check_tile_counts()?;
        let bytes = envelope::encode(self)?;
        let most = limits::ROOT_BYTES;
        ensure!(bytes.len() <= most, "would be larger than {most} bytes");
        check_values(&bytes).map(|()| bytes)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let root: Self = decode(bytes)?;
        root.notes.validate()?;
        root.manifest.validate(root.indexes.len())?;
        root.manifest.check_tile_counts()?;
        Ok(root)
    }
}

impl Summary {
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let summary: Self = decode(bytes)?;
        summary.notes.validate()?;
        Ok(summary)
    }
}

fn check_values(body: &[u8]) -> Result<()> {
    let most = limits::ROOT_VALUES;
    ensure!(!json::has_more_values(body, most), "has more than {most} values");
    Ok(())
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let body = envelope::body(bytes)?;
    envelope::check_version(body, VERSION)?;
    check_values(body)?;
    envelope::parse(body)
}
