//! The steps of a training run.

use std::collections::HashSet;
use std::ffi::OsString;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use shardkeep::engine::format::native::{Metrics, SaveId, Summary};
use shardkeep::engine::{self, Step, StepState};

use crate::location::Location;
use crate::monitor::waiting;
use crate::records::class;
use crate::trees::from_value;

type Object<'py> = Bound<'py, PyAny>;

fn from_state(py: Python<'_>, state: StepState) -> PyResult<Object<'_>> {
    class(py, "StepState")?.getattr(match state {
        StepState::Committed => "COMMITTED",
        StepState::Damaged => "DAMAGED",
        StepState::Foreign => "FOREIGN",
        StepState::Unfinished => "UNFINISHED",
        StepState::Other => "OTHER",
        StepState::Empty => "EMPTY",
    })
}

fn from_steps(py: Python<'_>, steps: Vec<Step>) -> PyResult<Vec<Object<'_>>> {
    let record = class(py, "StepEntry")?;
    let convert = |Step { number, state, is_link, .. }| {
        record.call1((number, from_state(py, state)?, state.was_saved(), is_link))
    };
    steps.into_iter().map(convert).collect()
}

pub fn from_metrics<'py>(py: Python<'py>, metrics: &Metrics) -> PyResult<Bound<'py, PyDict>> {
    let found = PyDict::new(py);
    for (name, value) in metrics {
        found.set_item(name, from_value(py, value)?)?;
    }
    Ok(found)
}

fn from_summary(py: Python<'_>, summary: Summary) -> PyResult<Object<'_>> {
    let (id, created) = (summary.id.to_string(), summary.created as f64 / 1e3);
    let metrics = from_metrics(py, &summary.notes.metrics)?;
    let nonfinite = summary.notes.nonfinite_names().unwrap_or_default();
    class(py, "StepSummary")?.call1((id, created, metrics, nonfinite))
}

pub fn to_save_id(text: &str) -> PyResult<SaveId> {
    SaveId::parse(text).ok_or_else(|| PyValueError::new_err("not a save's id"))
}

#[pyfunction]
pub fn step_name(number: u64) -> String {
    engine::step_name(number)
}

#[pyfunction]
pub fn list_steps(
    py: Python<'_>,
    run: Location,
    ignored: HashSet<String>,
) -> PyResult<Vec<Object<'_>>> {
    from_steps(py, waiting(py, || engine::list_steps_except(&run.0, &ignored))?)
}

#[pyfunction]
pub fn step_above(
    py: Python<'_>,
    run: Location,
    number: u64,
    ignored: HashSet<String>,
) -> PyResult<Option<u64>> {
    waiting(py, || engine::step_above(&run.0, number, &ignored))
}

#[pyfunction]
pub fn list_plain_steps(
    py: Python<'_>,
    run: Location,
    skip: HashSet<u64>,
) -> PyResult<Vec<Object<'_>>> {
    from_steps(py, waiting(py, || engine::list_plain_steps(&run.0, &skip))?)
}

#[pyfunction]
pub fn find_step(
    py: Python<'_>,
    run: Location,
    number: u64,
    ignored: HashSet<String>,
) -> PyResult<OsString> {
    Ok(waiting(py, || engine::find_step(&run.0, number, &ignored))?.spelling())
}

#[pyfunction]
pub fn step_state(py: Python<'_>, step: Location) -> PyResult<Object<'_>> {
    from_state(py, waiting(py, || engine::step_state(&step.0))?)
}

#[pyfunction]
pub fn summarize_steps(py: Python<'_>, steps: Vec<Location>) -> PyResult<Vec<Option<Object<'_>>>> {
    let steps: Vec<_> = steps.into_iter().map(|step| step.0).collect();
    let summaries = waiting(py, || engine::summarize_steps(&steps))?;
    summaries.into_iter().map(|found| found.map(|one| from_summary(py, one)).transpose()).collect()
}

type Findings = Vec<(String, String, bool)>;

#[pyfunction]
pub fn other_weights(
    py: Python<'_>,
    run: Location,
    ignored: HashSet<String>,
) -> PyResult<Findings> {
    let findings = waiting(py, || engine::other_weights(&run.0, &ignored))?;
    Ok(findings.into_iter().map(|found| (found.name, found.text, found.is_emptied)).collect())
}

#[pyfunction]
pub fn later_entries(
    py: Python<'_>,
    run: Location,
    resumed: Option<u64>,
    ignored: HashSet<String>,
) -> PyResult<Findings> {
    let findings = waiting(py, || engine::later_entries(&run.0, resumed, &ignored))?;
    Ok(findings.into_iter().map(|found| (found.name, found.text, found.is_emptied)).collect())
}

#[pyfunction]
pub fn reclaim_steps(py: Python<'_>, run: Location, numbers: Vec<u64>) -> PyResult<Object<'_>> {
    let outcomes = waiting(py, || engine::reclaim_steps(&run.0, &numbers))?;
    let (mut clean, mut failures) = (Vec::new(), Vec::new());
    for (number, outcome) in numbers.into_iter().zip(outcomes) {
        match outcome {
            Ok(true) => clean.push(number),
            Ok(false) => {}
            Err(error) => failures.push(error.to_string()),
        }
    }
    class(py, "Reclaimed")?.call1((clean, failures))
}

#[pyfunction]
pub fn is_taken(py: Python<'_>, step: Location) -> PyResult<bool> {
    waiting(py, || engine::is_taken(&step.0))
}

#[pyfunction]
pub fn delete_step(
    py: Python<'_>,
    step: Location,
    save_id: &str,
    revision: Option<&str>,
) -> PyResult<Option<u64>> {
    let id = to_save_id(save_id)?;
    waiting(py, || {
        let bytes = engine::Source::open(&step.0).and_then(|source| source.stored_bytes());
        let is_deleted = engine::retire_step(&step.0.folder()?, id, revision)?;
        Ok(is_deleted.then(|| bytes.unwrap_or(0)))
    })
}

#[pyclass(frozen, module = "shardkeep._engine")]
pub struct Deletion(engine::Deletion);

#[pymethods]
impl Deletion {
    #[new]
    fn new(py: Python<'_>, step: Location) -> PyResult<Self> {
        waiting(py, || engine::Deletion::plan(&step.0)).map(Self)
    }

    #[getter]
    fn place(&self) -> String {
        self.0.location.to_string()
    }

    #[getter]
    fn nbytes(&self) -> u64 {
        self.0.bytes()
    }

    fn run(&self, py: Python<'_>) -> PyResult<()> {
        waiting(py, || self.0.run())
    }
}

#[pyfunction]
pub fn plan_rollback(
    py: Python<'_>,
    run: Location,
    target: u64,
    ignored: HashSet<String>,
) -> PyResult<Vec<Deletion>> {
    let planned = waiting(py, || engine::plan_rollback(&run.0, target, &ignored))?;
    Ok(planned.into_iter().map(Deletion).collect())
}

#[pyfunction]
pub fn set_aside(py: Python<'_>, step: Location) -> PyResult<OsString> {
    Ok(waiting(py, || engine::set_aside(&step.0, "damaged"))?.spelling())
}
