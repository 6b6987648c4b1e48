//! Calls on a checkpoint's folder as a whole, and on the small files in it.

use pyo3::prelude::*;
use shardkeep::engine::{self};

use crate::location::Location;
use crate::monitor::waiting;

#[pyfunction]
pub fn reclaim(py: Python<'_>, path: Location) -> PyResult<bool> {
    waiting(py, || engine::reclaim(&path.0.folder()?))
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
