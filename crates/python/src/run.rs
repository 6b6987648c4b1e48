//! A training run, and its steps. `_engine.pyi` describes each call.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use shardkeep::Format;
use shardkeep::engine::format::native::{Metrics, SaveId, Summary};
use shardkeep::engine::store::sync::Mutex;
use shardkeep::engine::{
    self, Cause, Entry, Finding, NamedFolder, SideFiles, State, StepMetrics, StepNotes, Steps,
};

use crate::errors::{misuse, raise};
use crate::location::Location;
use crate::monitor::waiting;
use crate::records::class;
use crate::trees::{from_value, to_value};

type Object<'py> = Bound<'py, PyAny>;
type Records<'py> = PyResult<Vec<Object<'py>>>;

#[pyclass(frozen, module = "shardkeep._engine")]
pub struct Run {
    location: engine::Location,
    ignored: HashSet<String>,
}

impl Run {
    fn ask<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(engine::Run) -> shardkeep::Result<T> + Send,
    ) -> PyResult<T> {
        waiting(py, || call(engine::Run::new(&self.location)?.ignoring(self.ignored.clone())))
    }
}

#[pymethods]
impl Run {
    #[new]
    #[pyo3(signature = (folder, ignored=HashSet::new()))]
    fn new(folder: Location, ignored: HashSet<String>) -> Self {
        Self { location: folder.0, ignored }
    }

    fn entries<'py>(&self, py: Python<'py>, names: Vec<String>) -> Records<'py> {
        self.ask(py, |run| run.entries(&names))?.iter().map(|it| from_entry(py, it)).collect()
    }

    fn saved_steps<'py>(&self, py: Python<'py>) -> PyResult<BTreeMap<u64, Object<'py>>> {
        from_steps(py, self.ask(py, |run| run.saved_steps())?)
    }

    fn plain_steps<'py>(
        &self,
        py: Python<'py>,
        skip: HashSet<u64>,
    ) -> PyResult<BTreeMap<u64, Object<'py>>> {
        from_steps(py, self.ask(py, |run| run.plain_steps(&skip))?)
    }

    fn step_above(&self, py: Python<'_>, number: u64) -> PyResult<Option<u64>> {
        self.ask(py, |run| run.step_above(number))
    }

    fn find(&self, py: Python<'_>, number: u64) -> PyResult<OsString> {
        Ok(self.ask(py, |run| run.find(number))?.spelling())
    }

    fn other_weights<'py>(&self, py: Python<'py>) -> Records<'py> {
        from_findings(py, self.ask(py, |run| run.other_weights())?)
    }

    fn later_entries<'py>(&self, py: Python<'py>, resumed: Option<u64>) -> Records<'py> {
        from_findings(py, self.ask(py, |run| run.later_entries(resumed))?)
    }

    fn plan_rollback(&self, py: Python<'_>, target: u64) -> PyResult<Vec<Deletion>> {
        Ok(self.ask(py, |run| run.plan_rollback(target))?.into_iter().map(Deletion).collect())
    }

    fn reclaim(&self, py: Python<'_>, numbers: Vec<u64>) -> PyResult<(Vec<u64>, Vec<String>)> {
        let outcomes = self.ask(py, |run| run.reclaim(&numbers))?;
        let mut clean = Vec::new();
        let mut failures = Vec::new();
        for (number, outcome) in numbers.into_iter().zip(outcomes) {
            match outcome {
                Ok(is_clean) => clean.extend(is_clean.then_some(number)),
                Err(error) => failures.push(error.to_string()),
            }
        }
        Ok((clean, failures))
    }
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

#[pyclass(frozen, module = "shardkeep._engine")]
pub struct Hold {
    hold: Mutex<Option<engine::Hold>>,
    pid: u32,
}

#[pymethods]
impl Hold {
    #[new]
    fn new(py: Python<'_>, step: Location) -> PyResult<Self> {
        let hold = waiting(py, || engine::hold_step(&step.0))?;
        Ok(Self { hold: Mutex::new(hold), pid: std::process::id() })
    }

    fn release(&self, py: Python<'_>) {
        // A forked child must not end its parent's hold.
        if self.pid == std::process::id() {
            py.detach(|| self.hold.lock().take().map(engine::Hold::release));
        }
    }
}

// The calls below take a step's own path, since the steps of a tiered run are in no one folder.

#[pyfunction]
pub fn entry_at(py: Python<'_>, step: Location) -> PyResult<Object<'_>> {
    from_entry(py, &waiting(py, || Entry::at(&step.0))?)
}

#[pyfunction]
pub fn is_taken(py: Python<'_>, step: Location) -> PyResult<bool> {
    waiting(py, || Entry::is_taken(&step.0))
}

#[pyfunction]
pub fn summarize_steps(py: Python<'_>, steps: Vec<Location>) -> PyResult<Vec<Option<Object<'_>>>> {
    let convert = |Summary { id, created, notes, .. }| {
        let metrics = from_metrics(py, &notes.metrics)?;
        let nonfinite = notes.nonfinite_names().unwrap_or_default();
        class(py, "StepSummary")?.call1((id.to_string(), created as f64 / 1e3, metrics, nonfinite))
    };
    let steps: Vec<_> = steps.into_iter().map(|step| step.0).collect();
    let summaries = waiting(py, || engine::summarize_steps(&steps))?;
    summaries.into_iter().map(|found| found.map(convert).transpose()).collect()
}

#[pyfunction]
pub fn read_step_notes(py: Python<'_>, steps: Vec<Location>) -> Records<'_> {
    let convert = |StepNotes { began, committed, metrics }| {
        let is_damaged = matches!(metrics, StepMetrics::Damaged);
        let metrics = match metrics {
            StepMetrics::Native(all) if !all.is_empty() => Some(from_metrics(py, &all)?.into_any()),
            StepMetrics::Json(bytes) => Some(PyBytes::new(py, &bytes).into_any()),
            _ => None,
        };
        class(py, "StepNotes")?.call1((began, committed, metrics, is_damaged))
    };
    let steps: Vec<_> = steps.into_iter().map(|step| step.0).collect();
    waiting(py, || engine::read_step_notes(&steps))?.into_iter().map(convert).collect()
}

#[pyfunction]
pub fn read_side_files(
    py: Python<'_>,
    steps: Vec<(Location, String)>,
) -> PyResult<Vec<Option<Object<'_>>>> {
    let convert = |SideFiles { added_metrics, revision, is_held }| {
        class(py, "SideFiles")?.call1((from_metrics(py, &added_metrics)?, revision, is_held))
    };
    let saves = steps.into_iter().map(|(step, id)| Ok((step.0, to_save_id(&id)?)));
    let saves = saves.collect::<PyResult<Vec<_>>>()?;
    let side_files = waiting(py, || engine::read_side_files(&saves))?;
    side_files.into_iter().map(|found| found.map(convert).transpose()).collect()
}

#[pyfunction]
pub fn add_metrics(
    py: Python<'_>,
    step: Location,
    metrics: BTreeMap<String, Object<'_>>,
) -> PyResult<()> {
    let metrics = to_metrics(metrics)?;
    waiting(py, || engine::add_metrics(&step.0.folder()?, metrics))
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

#[pyfunction]
#[pyo3(signature = (step, trash, *, by_retention))]
pub fn remove_orbax_step(
    py: Python<'_>,
    step: Location,
    trash: Option<Location>,
    by_retention: bool,
) -> PyResult<Option<u64>> {
    let cause = if by_retention { Cause::Retention } else { Cause::Request };
    waiting(py, || {
        let step = NamedFolder::at(&step.0)?;
        let Some(trash) = &trash else { return engine::delete_step_folder(step, cause) };
        Ok(engine::move_folder(step, NamedFolder::at(&trash.0)?, cause)?.then_some(0))
    })
}

#[pyfunction]
pub fn set_aside(py: Python<'_>, step: Location) -> PyResult<OsString> {
    Ok(waiting(py, || engine::set_aside(&step.0, "damaged"))?.spelling())
}

#[pyfunction]
pub fn step_name(number: u64) -> String {
    engine::step_name(number)
}

#[pyfunction]
pub fn new_holder() -> PyResult<String> {
    Ok(engine::new_holder().map_err(raise)?.to_string())
}

fn from_entry<'py>(py: Python<'py>, entry: &Entry) -> PyResult<Object<'py>> {
    let state = class(py, "State")?.getattr(match entry.state {
        State::Committed => "COMMITTED",
        State::Damaged => "DAMAGED",
        State::Unfinished => "UNFINISHED",
        State::HalfDeleted => "HALF_DELETED",
        State::Other => "OTHER",
        State::Empty => "EMPTY",
    })?;
    let format = entry.format.map(Format::name);
    class(py, "RunEntry")?.call1((&entry.name, state, format, entry.is_link))
}

fn from_steps(py: Python<'_>, steps: Steps) -> PyResult<BTreeMap<u64, Object<'_>>> {
    steps.iter().map(|(&number, entry)| Ok((number, from_entry(py, entry)?))).collect()
}

fn from_findings(py: Python<'_>, findings: Vec<Finding>) -> Records<'_> {
    let record = class(py, "Finding")?;
    findings.into_iter().map(|it| record.call1((it.name, it.text, it.is_emptied))).collect()
}

pub fn from_metrics<'py>(py: Python<'py>, metrics: &Metrics) -> PyResult<Bound<'py, PyDict>> {
    let found = PyDict::new(py);
    for (name, value) in metrics {
        found.set_item(name, from_value(py, value)?)?;
    }
    Ok(found)
}

pub fn to_metrics(metrics: BTreeMap<String, Object<'_>>) -> PyResult<Metrics> {
    metrics.into_iter().map(|(name, value)| Ok((name, to_value(&value)?))).collect()
}

pub fn to_save_id(text: &str) -> PyResult<SaveId> {
    SaveId::parse(text).ok_or_else(|| misuse("not a save's id"))
}
