//! Shardkeep's file formats: bytes to structures and back, with no I/O.

mod array;
pub mod codec;
mod error;
pub mod flax;
mod hash;
pub mod jax_pytree;
pub mod json;
pub mod limits;
mod listing;
pub mod live;
pub mod lora_config;
pub mod model_config;
pub mod native;
pub mod numpy;
pub mod ocdbt;
pub mod orbax;
pub mod path;
pub mod pytorch;
pub mod recipe;
pub mod safetensors;
mod signature;
pub mod strided;
pub mod t5x;
mod tree;
mod value;
pub mod zarr;
pub mod zip;

pub use array::{ArrayInfo, RawArray, Role, Unreadable};
pub use error::{FormatError, abridge};
pub use hash::{Hash, Hasher};
pub use listing::{ListedLeaf, list_leaves};
pub use signature::Signature;
pub use tree::{Container, Entry, KeyPath, Node, Tree};
pub use value::{Value, printable};
