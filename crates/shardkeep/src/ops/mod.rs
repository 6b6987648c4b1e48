//! Operations on whole checkpoints, whatever their format.

pub(crate) mod clean;
pub(crate) mod convert;
pub(crate) mod copy;
pub(crate) mod local;
mod nonfinite;
mod open;
pub(crate) mod steps;
