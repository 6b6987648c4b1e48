//! The steps of a run that is managed in Orbax's way.

use pyo3::prelude::*;
use shardkeep::engine::{self, Cause, Entry, FolderState, StepNotes};

use crate::location::Location;
use crate::monitor::waiting;
use crate::records::class;

type Object<'py> = Bound<'py, PyAny>;

#[pyfunction]
pub fn folder_names(py: Python<'_>, folder: Location) -> PyResult<Vec<String>> {
    waiting(py, || engine::read_committed(&folder.0, |store| store.names()))
}

#[pyfunction]
pub fn folder_states(
    py: Python<'_>,
    run: Location,
    names: Vec<String>,
) -> PyResult<Vec<Object<'_>>> {
    let states = class(py, "FolderState")?;
    let convert = |state| {
        states.getattr(match state {
            FolderState::Finished => "FINISHED",
            FolderState::Native => "NATIVE",
            FolderState::Unfinished => "UNFINISHED",
            FolderState::HalfDeleted => "HALF_DELETED",
            FolderState::NoStep => "NO_STEP",
        })
    };
    waiting(py, || engine::folder_states(&run.0, &names))?.into_iter().map(convert).collect()
}

#[pyfunction]
pub fn read_step_notes(py: Python<'_>, steps: Vec<Location>) -> PyResult<Vec<Object<'_>>> {
    let steps: Vec<_> = steps.into_iter().map(|step| step.0).collect();
    let record = class(py, "StepNotes")?;
    let convert =
        |notes: StepNotes| record.call1((notes.metadata, notes.metrics, notes.has_damaged_metrics));
    waiting(py, || engine::read_step_notes(&steps))?.into_iter().map(convert).collect()
}

#[pyfunction]
pub fn delete_folder(py: Python<'_>, folder: Location) -> PyResult<u64> {
    waiting(py, || engine::delete_folder(Entry::at(&folder.0)?))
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
    waiting(py, || match &trash {
        None => engine::delete_step_folder(Entry::at(&step.0)?, cause),
        Some(trash) => {
            let has_moved = engine::move_folder(Entry::at(&step.0)?, Entry::at(&trash.0)?, cause)?;
            Ok(has_moved.then_some(0))
        }
    })
}

#[pyfunction]
pub fn copy_folder(py: Python<'_>, step: Location, target: Location) -> PyResult<()> {
    waiting(py, || engine::copy_folder(Entry::at(&step.0)?, Entry::at(&target.0)?))
}
