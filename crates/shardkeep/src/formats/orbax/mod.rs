//! Orbax's pytrees and steps.

pub(crate) mod step;
pub(crate) mod tree;
pub(crate) mod write;
