//! Calls on a checkpoint's folder as a whole.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use shardkeep::engine::{self, StepState};

use crate::location::Location;
use crate::monitor::waiting;
use crate::trees::from_value;

#[pyfunction]
pub fn summary(
    py: Python<'_>,
    path: Location,
) -> PyResult<(f64, BTreeMap<String, Bound<'_, PyAny>>)> {
    let summary = waiting(py, || engine::read_summary(&*path.0.store()?))?;
    let metrics = summary
        .notes
        .metrics
        .iter()
        .map(|(name, value)| Ok((name.clone(), from_value(py, value)?)));
    Ok((summary.created as f64 / 1e3, metrics.collect::<PyResult<_>>()?))
}

#[pyfunction]
pub fn delete(py: Python<'_>, path: Location) -> PyResult<()> {
    waiting(py, || engine::delete(&*path.0.store()?))
}

#[pyfunction]
pub fn reclaim(py: Python<'_>, path: Location) -> PyResult<bool> {
    waiting(py, || engine::reclaim(&*path.0.store()?))
}

#[pyfunction]
pub fn steps(py: Python<'_>, run: Location) -> PyResult<Vec<(u64, &'static str)>> {
    let name = |state| match state {
        StepState::Committed => "committed",
        StepState::Damaged => "damaged",
        StepState::Foreign => "foreign",
        StepState::Other => "other",
    };
    let steps = waiting(py, || engine::list_steps(&run.0))?;
    Ok(steps.into_iter().map(|(step, state)| (step, name(state))).collect())
}

#[pyfunction]
pub fn step_name(py: Python<'_>, run: Location, step: u64) -> PyResult<String> {
    let found = waiting(py, || engine::locate_step(&run.0, step))?;
    Ok(found.split().map_or_else(|| step.to_string(), |(_, name)| name))
}

#[pyfunction]
pub fn names(py: Python<'_>, path: Location) -> PyResult<Vec<String>> {
    waiting(py, || engine::names(&*path.0.store()?))
}

#[pyfunction]
pub fn relocate(py: Python<'_>, from: Location, to: Location) -> PyResult<()> {
    waiting(py, || engine::relocate(&*from.0.store()?, &*to.0.store()?))
}
