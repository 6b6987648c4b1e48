//! The size and the removal of a folder in a bucket, whoever wrote its files.

use pyo3::prelude::*;
use shardkeep::engine::{self, Inventory};

use crate::location::Location;
use crate::monitor::waiting;

#[pyfunction]
pub fn total_size(py: Python<'_>, folder: Location) -> PyResult<i64> {
    waiting(py, || Ok(Inventory::list(&*folder.0.folder()?)?.bytes()))
}

#[pyfunction]
pub fn remove_all(py: Python<'_>, folder: Location) -> PyResult<()> {
    waiting(py, || engine::empty_folder(&folder.0.folder()?).map(drop))
}
