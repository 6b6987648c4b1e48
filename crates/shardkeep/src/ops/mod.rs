//! Operations on whole checkpoints, whatever their format.

pub(crate) mod clean;
pub(crate) mod convert;
pub(crate) mod copy;
mod open;
pub(crate) mod steps;
