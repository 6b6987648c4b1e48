//! Operations on whole checkpoints, whatever their format.

pub(crate) mod convert;
pub(crate) mod copy;
mod nonfinite;
mod open;
