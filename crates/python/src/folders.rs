//! Calls on a checkpoint's folder as a whole.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use shardkeep::engine::{self, StepState};

use crate::errors::raise;
use crate::trees::from_value;

#[pyfunction]
pub fn resolve(path: PathBuf) -> PyResult<OsString> {
    engine::resolve(&path).map(Into::into).map_err(raise)
}

#[pyfunction]
pub fn summary(
    py: Python<'_>,
    path: PathBuf,
) -> PyResult<(f64, BTreeMap<String, Bound<'_, PyAny>>)> {
    let summary =
        py.detach(|| engine::read_summary(&*engine::open_store(&path)?)).map_err(raise)?;
    let metrics = summary
        .notes
        .metrics
        .iter()
        .map(|(name, value)| Ok((name.clone(), from_value(py, value)?)));
    Ok((summary.created as f64 / 1e3, metrics.collect::<PyResult<_>>()?))
}

#[pyfunction]
pub fn delete(py: Python<'_>, path: PathBuf) -> PyResult<()> {
    py.detach(|| engine::delete(&*engine::open_store(&path)?)).map_err(raise)
}

#[pyfunction]
pub fn reclaim(py: Python<'_>, path: PathBuf) -> PyResult<bool> {
    py.detach(|| engine::reclaim(&*engine::open_store(&path)?)).map_err(raise)
}

#[pyfunction]
pub fn steps(py: Python<'_>, run: PathBuf) -> PyResult<Vec<(u64, &'static str)>> {
    let name = |state| match state {
        StepState::Committed => "committed",
        StepState::Damaged => "damaged",
        StepState::Other => "other",
    };
    let steps = py.detach(|| engine::list_steps(&run)).map_err(raise)?;
    Ok(steps.into_iter().map(|(step, state)| (step, name(state))).collect())
}
