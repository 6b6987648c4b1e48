//! Views of a checkpoint's tree: which leaves are taken, and under which names.

mod rename;
mod select;

pub use select::{check_patterns, select};
