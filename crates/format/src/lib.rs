//! Shardkeep's file formats: bytes to structures and back, with no I/O.

mod array;
pub mod codec;
mod error;
mod hash;
pub mod limits;
pub mod native;
mod tree;
mod value;

pub use array::{ArrayInfo, Role};
pub use error::FormatError;
pub use hash::Hash;
pub use tree::{Container, Entry, KeyPath, Node, Tree};
pub use value::{Value, printable};
