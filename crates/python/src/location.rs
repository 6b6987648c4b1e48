//! Paths, with the storage options that `shardkeep._arguments.Location` carries.

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use shardkeep::engine;

use crate::errors::raise;

pub struct Location(pub engine::Location);

impl FromPyObject<'_, '_> for Location {
    type Error = PyErr;

    fn extract(path: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let options = path.getattr_opt("options")?.map(|options| options.extract()).transpose()?;
        let location =
            engine::Location::new(path.extract::<PathBuf>()?, &options.unwrap_or_default());
        location.map(Self).map_err(raise)
    }
}

#[pyfunction]
pub fn resolve(path: Location) -> OsString {
    path.0.spelling()
}
