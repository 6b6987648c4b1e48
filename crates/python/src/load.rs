//! An open checkpoint.
#![allow(unsafe_code)]

use std::sync::Arc;

use numpy::PyUntypedArray;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use shardkeep::engine::{self, Budget, Reading, Target};
use shardkeep::{Casting, WeightMap};

use crate::buffers::{CastingName, DTypeName, borrow_mut, region_of};
use crate::errors::raise;
use crate::location::Location;
use crate::monitor::{Monitor, interruptible, waiting};
use crate::records::{class, record};
use crate::run::from_metrics;
use crate::trees::{from_arrays, from_tree};

record! {
    struct ReadRequest<'py> {
        array: usize,
        start: Vec<usize>,
        dtype: DTypeName,
        memory: Bound<'py, PyUntypedArray>,
        casting: CastingName,
    }
}

record! {
    struct View { at: Option<String>, select: Option<Vec<String>>, rename: Vec<(String, String)>, mapping: Option<String> }
}

impl View {
    pub fn mapping(&self) -> PyResult<Option<WeightMap>> {
        self.mapping.as_ref().map(WeightMap::from_json).transpose().map_err(raise)
    }
}

/// What the reads of one load share, whichever sources they are from.
#[pyclass(frozen, module = "shardkeep._engine")]
pub struct Reads {
    monitor: Arc<engine::Monitor>,
    pool: engine::BufferPool,
}

#[pymethods]
impl Reads {
    #[new]
    fn new(monitor: &Monitor) -> Self {
        Self { monitor: Arc::clone(&monitor.0), pool: engine::BufferPool::default() }
    }

    fn cancel(&self) {
        self.monitor.cancel();
    }
}

#[pyclass(frozen, module = "shardkeep._engine")]
pub struct Source(pub engine::Source);

#[pymethods]
impl Source {
    #[new]
    fn new(py: Python<'_>, path: Location) -> PyResult<Self> {
        waiting(py, || engine::Source::open(&path.0)).map(Self)
    }

    #[getter]
    fn format(&self) -> &'static str {
        self.0.contents().format.name()
    }

    #[getter]
    fn matches_by_name(&self) -> bool {
        self.0.contents().matches_by_name()
    }

    #[getter]
    fn identity(&self) -> &str {
        &self.0.contents().identity
    }

    #[getter]
    fn place(&self) -> String {
        self.0.place()
    }

    #[getter]
    fn unchecked(&self) -> Option<&str> {
        self.0.contents().unchecked.as_deref()
    }

    fn take_warnings(&self) -> Vec<String> {
        self.0.take_warnings()
    }

    #[getter]
    fn created(&self) -> Option<f64> {
        self.0.created().map(|milliseconds| milliseconds as f64 / 1e3)
    }

    fn metrics<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        from_metrics(py, &waiting(py, || self.0.metrics())?)
    }

    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        from_tree(py, &self.0.contents().notes.metadata)
    }

    fn objects<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let objects = &self.0.contents().notes.objects;
        class(py, "Objects")?.call1((&objects.shared, &objects.child_names))
    }

    fn arrays<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        from_arrays(py, &self.0.contents().arrays)
    }

    fn tree<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        from_tree(py, &self.0.contents().tree)
    }

    #[pyo3(signature = (view, widens=false))]
    fn view(&self, py: Python<'_>, view: View, widens: bool) -> PyResult<Self> {
        let mapping = view.mapping()?;
        let options = engine::ViewOptions {
            at: view.at.as_deref(),
            select: view.select.as_deref(),
            rename: &view.rename,
            mapping: mapping.as_ref(),
        };
        py.detach(|| self.0.view_as(options, widens)).map(Self).map_err(raise)
    }

    fn merged(&self, py: Python<'_>, adapter: &Self) -> PyResult<Self> {
        waiting(py, || self.0.merged(&adapter.0)).map(Self)
    }

    #[staticmethod]
    fn average(py: Python<'_>, sources: Vec<PyRef<'_, Self>>, weights: Vec<f64>) -> PyResult<Self> {
        let sources: Vec<_> = sources.iter().map(|source| source.0.clone()).collect();
        waiting(py, || engine::Source::average(&sources, &weights)).map(Self)
    }

    fn dequantised(&self, py: Python<'_>) -> PyResult<Self> {
        waiting(py, || self.0.dequantised()).map(Self)
    }

    fn origins(&self, array: usize) -> Vec<usize> {
        self.0.origins(array).collect()
    }

    fn is_computed(&self, array: usize) -> bool {
        self.0.is_computed(array)
    }

    fn filling_absent_chunks(&self) -> Self {
        Self(self.0.filling_absent_chunks())
    }

    fn other_view(&self) -> Option<Self> {
        self.0.other_view().map(Self)
    }

    #[getter]
    fn has_scales(&self) -> bool {
        self.0.has_scales()
    }

    fn is_scale(&self, array: usize) -> bool {
        self.0.is_scale(array)
    }

    fn taking(&self, arrays: Vec<usize>, numbers: Vec<f64>) -> Self {
        Self(self.0.taking(&arrays, &numbers))
    }

    fn check_widening(&self, py: Python<'_>, wanted: Vec<(usize, DTypeName)>) -> PyResult<()> {
        let wanted = wanted.into_iter().map(|(array, dtype)| (array, dtype.0));
        py.detach(|| self.0.check_widening(wanted)).map_err(raise)
    }

    fn check_narrowing(
        &self,
        wanted: Vec<(usize, DTypeName)>,
        casting: CastingName,
    ) -> PyResult<()> {
        let wanted = wanted.into_iter().map(|(array, dtype)| (array, dtype.0));
        self.0.check_narrowing(wanted, casting.0).map_err(raise)
    }

    fn edges(&self, array: usize) -> Vec<Vec<usize>> {
        self.0.edges(array)
    }

    fn read(
        &self,
        py: Python<'_>,
        requests: Vec<ReadRequest<'_>>,
        memory_limit: Option<usize>,
        reads: &Reads,
    ) -> PyResult<()> {
        // One read has one casting. Nearly every load has only one.
        let mut groups = [Casting::Exact, Casting::Checked, Casting::Unsafe]
            .map(|casting| (casting, Vec::new()));
        for ReadRequest { array, start, dtype, memory, casting } in &requests {
            let dtype = dtype.0;
            // SAFETY: the package passes distinct parts of its own arrays, which nothing else uses.
            let bytes = unsafe { borrow_mut(memory)? };
            let region = region_of(memory, start, dtype)?;
            if let Some((_, targets)) = groups.iter_mut().find(|group| group.0 == casting.0) {
                targets.push(Target { array: *array, region, dtype, bytes });
            }
        }
        let budget = Budget::new(memory_limit).map_err(raise)?;
        let reading = Reading { budget, monitor: &reads.monitor, pool: reads.pool.clone() };
        interruptible(py, reading.monitor, || {
            let mut groups = groups.into_iter().filter(|(_, targets)| !targets.is_empty());
            groups.try_for_each(|(casting, targets)| self.0.read(targets, casting, &reading))
        })
    }

    fn verify(&self, py: Python<'_>, monitor: &Monitor) -> PyResult<()> {
        let reading = Reading::new(Budget::new(None).map_err(raise)?, &monitor.0);
        interruptible(py, &monitor.0, || self.0.verify(&reading))
    }
}

#[pyfunction]
pub fn check_patterns(view: View) -> PyResult<()> {
    engine::check_patterns(&view.select.unwrap_or_default(), &view.rename).map_err(raise)
}

#[pyfunction]
pub fn match_globs(globs: Vec<String>, names: Vec<String>) -> PyResult<Vec<Vec<usize>>> {
    let globs = engine::Globs::new(&globs).map_err(raise)?;
    Ok(names.iter().map(|name| globs.matching(name)).collect())
}

#[pyfunction]
pub fn respell_mapping(text: &[u8], inverse: bool) -> PyResult<String> {
    let mapping = WeightMap::from_json(text).map_err(raise)?;
    Ok(if inverse { mapping.inverse().map_err(raise)? } else { mapping }.to_json())
}
