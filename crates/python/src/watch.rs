//! Whether a checkpoint that Python reads in several parts is whole, and is still the same.

use pyo3::prelude::*;
use shardkeep::engine;

use crate::location::Location;
use crate::monitor::waiting;

#[pyclass(frozen, module = "shardkeep._engine")]
pub struct Watch(engine::Watch);

#[pymethods]
impl Watch {
    #[new]
    fn new(py: Python<'_>, path: Location) -> PyResult<Self> {
        waiting(py, || engine::watch(&path.0)).map(Self)
    }

    #[getter]
    fn identity(&self) -> String {
        self.0.identity()
    }

    fn has_changed(&self, py: Python<'_>) -> PyResult<bool> {
        waiting(py, || Ok(self.0.has_changed()))
    }
}

#[pyfunction]
pub fn check_orbax_files(py: Python<'_>, folder: Location) -> PyResult<()> {
    waiting(py, || engine::read_committed(&folder.0, engine::check_orbax_files))
}

#[pyfunction]
pub fn check_orbax_items(py: Python<'_>, step: Location) -> PyResult<()> {
    waiting(py, || engine::read_committed(&step.0, engine::check_orbax_items))
}
