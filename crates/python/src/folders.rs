//! Calls on a checkpoint's folder as a whole, and on the small files in it.

use pyo3::prelude::*;
use shardkeep::engine::array::Buffer;
use shardkeep::engine::{self, During};

use crate::location::Location;
use crate::monitor::waiting;

#[pyfunction]
pub fn reclaim(py: Python<'_>, path: Location) -> PyResult<bool> {
    waiting(py, || engine::reclaim(&*path.0.store()?))
}

#[pyfunction]
pub fn read_file(py: Python<'_>, file: Location) -> PyResult<Option<Vec<u8>>> {
    waiting(py, || {
        let Some((folder, name)) = file.0.split() else { return Ok(None) };
        engine::read_committed(&folder, |store| {
            let read = || {
                let mut reader = store.open(&name)?;
                let size = reader.size();
                reader.read(0..size, &mut Buffer::default()).map(<[u8]>::to_vec)
            };
            engine::if_there(read()).during("read", &*store, &name)
        })
    })
}
