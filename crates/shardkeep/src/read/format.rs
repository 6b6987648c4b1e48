//! The names of the formats.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

/// A format of checkpoints. All are read, and [`convert`](crate::convert) writes the first four.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// Shardkeep's own.
    #[default]
    Shardkeep,
    /// Written as one Orbax pytree, of zarr arrays in OCDBT.
    Orbax,
    /// Written as one file if the target ends in `.safetensors`, and otherwise as a Hugging Face
    /// folder.
    Safetensors,
    /// A LoRA adapter as PEFT saves it. It is read as safetensors.
    Peft,
    /// Zarr arrays, in files or in OCDBT.
    Zarr,
    /// One of Flax's msgpack files, or several with an index.
    Flax,
    /// T5X's msgpack file, and the zarr arrays beside it.
    T5x,
    /// A `.npy` or a `.npz` file.
    NumPy,
    /// `.npy` files back to back, which have an order and no names.
    Equinox,
    /// What JAX's `pytree_serialization` writes.
    Jax,
    /// A file of `torch.save`, or several with an index.
    PyTorch,
}

impl Format {
    /// Those that [`convert`](crate::convert) writes.
    pub const WRITTEN: [Self; 4] = [Self::Shardkeep, Self::Orbax, Self::Safetensors, Self::Peft];

    /// What the command and the Python package call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Shardkeep => "shardkeep",
            Self::Orbax => "orbax",
            Self::Safetensors => "safetensors",
            Self::Peft => "peft",
            Self::Zarr => "zarr",
            Self::Flax => "flax",
            Self::T5x => "t5x",
            Self::NumPy => "numpy",
            Self::Equinox => "equinox",
            Self::Jax => "jax",
            Self::PyTorch => "pytorch",
        }
    }

    /// The format to write if the user has named a target, and no format.
    pub fn implied_by(target: &str) -> Self {
        if target.ends_with(".safetensors") { Self::Safetensors } else { Self::Shardkeep }
    }

    /// As [`implied_by`](Self::implied_by), unless an adapter's fields or a template imply one.
    pub fn implied_with(target: &str, has_template: bool, has_peft: bool) -> Self {
        match (has_peft, has_template) {
            (true, _) => Self::Peft,
            (false, true) => Self::Safetensors,
            (false, false) => Self::implied_by(target),
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Accepts the names of the formats that can be written.
impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::WRITTEN
            .into_iter()
            .find(|format| format.name() == name)
            .ok_or_else(|| not_written(name))
    }
}

pub(crate) fn not_written(name: &str) -> Error {
    Error::mismatch(format!("convert writes shardkeep, orbax, safetensors or peft, not {name:?}"))
}
