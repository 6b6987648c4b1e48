//! What every format says about an array.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use shardkeep_array::{DType, Dims, Region};

/// What an array's elements stood for in the program that saved them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    #[default]
    Array,
    /// A weakly typed JAX array.
    Weak,
    /// A NumPy scalar.
    Scalar,
    /// A byte string too long for the root.
    Bytes,
    /// A string too long for the root, as UTF-8.
    Text,
    /// The data of JAX PRNG keys of the named implementation.
    PrngKey(String),
    /// A stand-in, of one byte, for an array of another format that cannot be read.
    #[serde(skip)]
    Unreadable(Box<Unreadable>),
}

/// What is known of an array that cannot be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unreadable {
    pub shape: Dims,
    /// Completes a sentence about the array, and is fit for a terminal.
    pub reason: String,
    /// Whether the checkpoint is at fault, and not what Shardkeep can read.
    pub is_damage: bool,
}

/// The shape, dtype and role of an array.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ArrayInfo {
    pub shape: Dims,
    pub dtype: DType,
    pub role: Role,
}

impl ArrayInfo {
    /// A stand-in for an array that cannot be read. It has one element whatever the `shape`,
    /// because a read of no elements would succeed.
    pub fn unreadable(shape: Dims, reason: String) -> Self {
        Self::stand_in(Unreadable { shape, reason, is_damage: false })
    }

    /// For an array that the checkpoint lists and does not have.
    pub fn lost(reason: String) -> Self {
        Self::stand_in(Unreadable { shape: Dims::new(), reason, is_damage: true })
    }

    fn stand_in(unreadable: Unreadable) -> Self {
        let role = Role::Unreadable(Box::new(unreadable));
        Self { shape: Dims::new(), dtype: DType::UInt8, role }
    }

    pub fn as_unreadable(&self) -> Option<&Unreadable> {
        if let Role::Unreadable(unreadable) = &self.role { Some(unreadable) } else { None }
    }

    pub fn region(&self) -> Region {
        Region::whole(&self.shape)
    }

    pub fn nbytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }
}

/// An array that lies in one file as it lies in memory, though perhaps in several parts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RawArray {
    pub info: ArrayInfo,
    /// Each holds whole elements, and together they hold all, unless the array is unreadable.
    pub parts: Vec<Range<u64>>,
}
