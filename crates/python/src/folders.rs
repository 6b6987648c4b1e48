//! Calls on a checkpoint's folder as a whole.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use shardkeep::engine::{self, StepState};

use crate::errors::raise;
use crate::location::Location;
use crate::trees::from_value;

#[pyfunction]
pub fn summary(
    py: Python<'_>,
    path: Location,
) -> PyResult<(f64, BTreeMap<String, Bound<'_, PyAny>>)> {
    let summary = py.detach(|| engine::read_summary(&*path.0.store()?)).map_err(raise)?;
    let metrics = summary
        .notes
        .metrics
        .iter()
        .map(|(name, value)| Ok((name.clone(), from_value(py, value)?)));
    Ok((summary.created as f64 / 1e3, metrics.collect::<PyResult<_>>()?))
}

#[pyfunction]
pub fn delete(py: Python<'_>, path: Location) -> PyResult<()> {
    py.detach(|| engine::delete(&*path.0.store()?)).map_err(raise)
}

#[pyfunction]
pub fn reclaim(py: Python<'_>, path: Location) -> PyResult<bool> {
    py.detach(|| engine::reclaim(&*path.0.store()?)).map_err(raise)
}

#[pyfunction]
pub fn steps(py: Python<'_>, run: Location) -> PyResult<Vec<(u64, &'static str)>> {
    let name = |state| match state {
        StepState::Committed => "committed",
        StepState::Damaged => "damaged",
        StepState::Foreign => "foreign",
        StepState::Other => "other",
    };
    let steps = py.detach(|| engine::list_steps(&run.0)).map_err(raise)?;
    Ok(steps.into_iter().map(|(step, state)| (step, name(state))).collect())
}

#[pyfunction]
pub fn step_name(py: Python<'_>, run: Location, step: u64) -> PyResult<String> {
    let found = py.detach(|| engine::locate_step(&run.0, step)).map_err(raise)?;
    Ok(found.split().map_or_else(|| step.to_string(), |(_, name)| name))
}
