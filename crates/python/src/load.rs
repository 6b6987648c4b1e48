//! An open checkpoint.
#![allow(unsafe_code)]

use numpy::PyUntypedArray;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyTuple;
use shardkeep::engine::{self, Budget, Reading, Target};

use crate::buffers::{borrow_mut, region_of, to_casting, to_dtype};
use crate::errors::raise;
use crate::location::Location;
use crate::monitor::{Monitor, interruptible};
use crate::trees::{Entry, from_role, from_tree};

/// An array's number, and the start, the dtype and the memory of the region that is wanted.
type Request<'py> = (usize, Vec<usize>, PyBackedStr, Bound<'py, PyUntypedArray>);

#[pyclass(frozen, module = "shardkeep._engine")]
pub struct Source(engine::Source);

#[pymethods]
impl Source {
    #[new]
    fn new(py: Python<'_>, path: Location) -> PyResult<Self> {
        py.detach(|| engine::Source::open(&path.0)).map(Self).map_err(raise)
    }

    #[getter]
    fn format(&self) -> &'static str {
        self.0.contents().format
    }

    #[getter]
    fn identity(&self) -> &str {
        &self.0.contents().identity
    }

    #[getter]
    fn place(&self) -> String {
        self.0.place()
    }

    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Vec<Entry<'py>>> {
        from_tree(py, &self.0.contents().notes.metadata)
    }

    fn arrays<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<Vec<(Bound<'py, PyTuple>, &'static str, String)>> {
        let arrays = self.0.contents().arrays.iter();
        arrays
            .map(|a| Ok((PyTuple::new(py, &a.shape)?, a.dtype.name(), from_role(&a.role))))
            .collect()
    }

    fn tree<'py>(
        &self,
        py: Python<'py>,
        select: Option<Vec<String>>,
        rename: Vec<(String, String)>,
    ) -> PyResult<Vec<Entry<'py>>> {
        let tree =
            py.detach(|| engine::select(&self.0.contents().tree, select.as_deref(), &rename));
        from_tree(py, &tree.map_err(raise)?)
    }

    fn edges(&self, array: usize) -> Vec<Vec<usize>> {
        self.0.edges(array)
    }

    fn read(
        &self,
        py: Python<'_>,
        requests: Vec<Request<'_>>,
        checked: bool,
        memory_limit: Option<usize>,
        monitor: &Monitor,
    ) -> PyResult<()> {
        let mut targets = Vec::with_capacity(requests.len());
        for (array, start, dtype, memory) in &requests {
            let dtype = to_dtype(dtype)?;
            // SAFETY: the package passes distinct parts of fresh arrays that no user has seen yet.
            let bytes = unsafe { borrow_mut(memory)? };
            targets.push(Target {
                array: *array,
                region: region_of(memory, start, dtype)?,
                dtype,
                bytes,
            });
        }
        let reading =
            Reading { budget: Budget::new(memory_limit).map_err(raise)?, monitor: &monitor.0 };
        interruptible(py, &monitor.0, || self.0.read(targets, to_casting(checked), &reading))
    }

    fn verify(&self, py: Python<'_>, monitor: &Monitor) -> PyResult<()> {
        let reading = Reading { budget: Budget::new(None).map_err(raise)?, monitor: &monitor.0 };
        interruptible(py, &monitor.0, || self.0.verify(&reading))
    }
}
