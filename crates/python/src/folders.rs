//! Calls on a checkpoint's folder as a whole.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use shardkeep::engine;

use crate::errors::raise;
use crate::trees::from_value;

#[pyfunction]
pub fn resolve(path: PathBuf) -> PyResult<OsString> {
    engine::resolve(&path).map(Into::into).map_err(raise)
}

#[pyfunction]
pub fn summary(py: Python<'_>, path: PathBuf) -> PyResult<(f64, BTreeMap<String, Bound<'_, PyAny>>)> {
    let summary = py.detach(|| engine::read_summary(&*engine::open_store(&path)?)).map_err(raise)?;
    let metrics = summary.notes.metrics.iter().map(|(name, value)| Ok((name.clone(), from_value(py, value)?)));
    Ok((summary.created as f64 / 1e3, metrics.collect::<PyResult<_>>()?))
}

#[pyfunction]
pub fn delete(py: Python<'_>, path: PathBuf) -> PyResult<()> {
    py.detach(|| engine::delete(&*engine::open_store(&path)?)).map_err(raise)
}

#[pyfunction]
pub fn reclaim(py: Python<'_>, path: PathBuf) -> PyResult<()> {
    py.detach(|| engine::reclaim(&*engine::open_store(&path)?)).map_err(raise)
}
