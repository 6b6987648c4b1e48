//! Calls on a checkpoint's folder as a whole.

use pyo3::prelude::*;
use shardkeep::engine;

use crate::location::Location;
use crate::monitor::waiting;

#[pyfunction]
pub fn reclaim(py: Python<'_>, path: Location) -> PyResult<bool> {
    waiting(py, || engine::reclaim(&*path.0.store()?))
}
