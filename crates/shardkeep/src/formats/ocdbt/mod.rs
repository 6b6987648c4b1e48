//! OCDBT, TensorStore's key-value store, in which Orbax keeps zarr arrays.

pub(crate) mod keys;
pub(crate) mod read;
pub(crate) mod write;
