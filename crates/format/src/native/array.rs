//! One array of a checkpoint, as its root describes it.

use serde::{Deserialize, Serialize};
use shardkeep_array::{DType, Dims};

use crate::{ArrayInfo, Role, printable};

/// An array and how it is cut.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "ArrayJson", try_from = "ArrayJson")]
pub struct StoredArray {
    pub info: ArrayInfo,
    /// The number under which indexes list its tiles.
    pub key: u32,
    /// A position in [`Manifest::layouts`](super::Manifest::layouts).
    pub layout: usize,
    pub tile: Dims,
    /// Pairs `(first, replica)`, ascending: in each shard, the tiles from `first` on were written by
    /// that one of its holders. Before the first pair it is holder 0.
    pub writers: Vec<(usize, usize)>,
}

#[derive(Serialize, Deserialize)]
struct ArrayJson {
    key: u32,
    dtype: String,
    shape: Dims,
    #[serde(default, skip_serializing_if = "is_plain")]
    role: Role,
    layout: usize,
    tile: Dims,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    writers: Vec<(usize, usize)>,
}

fn is_plain(role: &Role) -> bool {
    *role == Role::Array
}

impl From<StoredArray> for ArrayJson {
    fn from(array: StoredArray) -> Self {
        let StoredArray { info: ArrayInfo { shape, dtype, role }, key, layout, tile, writers } =
            array;
        Self { key, dtype: dtype.name().into(), shape, role, layout, tile, writers }
    }
}

impl TryFrom<ArrayJson> for StoredArray {
    type Error = String;

    fn try_from(json: ArrayJson) -> Result<Self, String> {
        let ArrayJson { key, dtype, shape, role, layout, tile, writers } = json;
        let dtype = DType::from_name(&dtype)
            .ok_or_else(|| format!("unknown dtype {}", printable(&dtype)))?;
        Ok(Self { info: ArrayInfo { shape, dtype, role }, key, layout, tile, writers })
    }
}
