//! Reads the small files in a checkpoint's folder.

use pyo3::prelude::*;
use shardkeep::engine;

use crate::location::Location;
use crate::monitor::waiting;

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
