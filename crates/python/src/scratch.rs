//! The size and the removal of a benchmark's folder in a bucket, whoever wrote its files.
//!
//! This is part of the product: `shardkeep.bench` has no other way to measure and clear a bucket.

use std::io::{self, ErrorKind};

use pyo3::prelude::*;
use shardkeep::Error;
use shardkeep::engine::format::printable;
use shardkeep::engine::store::Store;

use crate::errors::raise;
use crate::location::Location;

type Action = fn(&dyn Store, &str) -> io::Result<()>;

#[pyfunction]
pub fn total_size(py: Python<'_>, folder: Location) -> PyResult<u64> {
    walk(py, &folder, "list", |_, _| Ok(()))
}

#[pyfunction]
pub fn remove_all(py: Python<'_>, folder: Location) -> PyResult<()> {
    walk(py, &folder, "remove", |store, name| store.remove(name)).map(drop)
}

fn walk(py: Python<'_>, folder: &Location, verb: &str, action: Action) -> PyResult<u64> {
    let work = || {
        let store = folder.0.store()?;
        let context = format!("cannot {verb} {}", printable(&store.location()));
        visit(&*store, action).map_err(|source| Error::Storage { context, source })
    };
    py.detach(work).map_err(raise)
}

/// Returns the bytes in all files. In a bucket, a listed name that is no object is a folder.
fn visit(store: &dyn Store, action: Action) -> io::Result<u64> {
    let names = match store.list() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(0),
        names => names?,
    };
    let size = |name: &String| match store.open(name) {
        Ok(file) => action(store, name).map(|()| file.size()),
        Err(error) if error.kind() == ErrorKind::NotFound => visit(&*store.child(name), action),
        Err(error) => Err(error),
    };
    names.iter().filter(|name| !name.is_empty()).map(size).sum()
}
