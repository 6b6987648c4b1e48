//! Calls on any folder, whoever wrote its files.

use pyo3::prelude::*;
use shardkeep::engine::{self, Inventory, NamedFolder};

use crate::location::Location;
use crate::monitor::waiting;

#[pyfunction]
pub fn folder_names(py: Python<'_>, folder: Location) -> PyResult<Vec<String>> {
    waiting(py, || engine::read_committed(&folder.0, |store| store.names()))
}

#[pyfunction]
pub fn total_size(py: Python<'_>, folder: Location) -> PyResult<i64> {
    waiting(py, || Ok(Inventory::list(&*folder.0.folder()?)?.bytes()))
}

#[pyfunction]
pub fn remove_all(py: Python<'_>, folder: Location) -> PyResult<()> {
    waiting(py, || engine::empty_folder(&folder.0.folder()?).map(drop))
}

#[pyfunction]
pub fn delete_folder(py: Python<'_>, folder: Location) -> PyResult<u64> {
    waiting(py, || engine::delete_folder(NamedFolder::at(&folder.0)?))
}

#[pyfunction]
pub fn copy_folder(py: Python<'_>, step: Location, target: Location) -> PyResult<()> {
    waiting(py, || engine::copy_folder(NamedFolder::at(&step.0)?, NamedFolder::at(&target.0)?))
}

#[pyfunction]
pub fn read_file(py: Python<'_>, file: Location) -> PyResult<Option<Vec<u8>>> {
    waiting(py, || {
        let Some((folder, name)) = file.0.split() else { return Ok(None) };
        engine::read_committed(&folder, |store| {
            let Some(mut reader) = engine::if_there(store.open(&name))? else { return Ok(None) };
            let size = reader.size();
            store.fetch(&name, &mut *reader, 0..size).map(Some)
        })
    })
}
