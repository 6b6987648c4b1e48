//! Added metrics, and readers' holds on steps.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use shardkeep::engine::store::sync::Mutex;
use shardkeep::engine::{self, Standing};

use crate::errors::raise;
use crate::location::Location;
use crate::monitor::waiting;
use crate::records::class;
use crate::steps::{from_metrics, to_save_id};
use crate::trees::to_value;

#[pyfunction]
pub fn add_metrics(
    py: Python<'_>,
    step: Location,
    metrics: BTreeMap<String, Bound<'_, PyAny>>,
) -> PyResult<()> {
    let values = metrics.into_iter().map(|(name, value)| Ok((name, to_value(&value)?)));
    let metrics = values.collect::<PyResult<_>>()?;
    waiting(py, || engine::add_metrics(&step.0.folder()?, metrics))
}

#[pyfunction]
pub fn read_standings(
    py: Python<'_>,
    steps: Vec<(Location, String)>,
) -> PyResult<Vec<Option<Bound<'_, PyAny>>>> {
    let saves = steps.into_iter().map(|(step, id)| Ok((step.0, to_save_id(&id)?)));
    let saves = saves.collect::<PyResult<Vec<_>>>()?;
    let convert = |Standing { added_metrics, revision, is_held }| {
        class(py, "Standing")?.call1((from_metrics(py, &added_metrics)?, revision, is_held))
    };
    let standings = waiting(py, || engine::read_standings(&saves))?;
    standings.into_iter().map(|found| found.map(convert).transpose()).collect()
}

#[pyfunction]
pub fn new_holder() -> PyResult<String> {
    Ok(engine::new_holder().map_err(raise)?.to_string())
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
