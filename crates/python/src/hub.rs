//! What `shardkeep._load.hub` asks the engine, and what the command asks that module.

use std::io;

use pyo3::prelude::*;
use shardkeep::{Error, Result, engine};
use shardkeep_cli::{Fetched, Need};

#[pyfunction]
pub fn model_files(names: Vec<String>) -> Option<Vec<String>> {
    engine::model_files_among(names)
}

#[pyfunction]
pub fn is_companion(name: &str) -> bool {
    engine::is_companion(name)
}

/// Imports the module only now, so that other commands start without it.
pub fn fetch(url: &str, need: Need<'_>) -> Result<Fetched> {
    Python::attach(|py| {
        let call = || {
            let hub = py.import("shardkeep._load.hub")?;
            let fetched = match need {
                Need::Weights => hub.call_method1("fetch_weights", (url,)),
                Need::Headers(scratch) => hub.call_method1("fetch_headers", (url, scratch)),
                Need::Model => hub.call_method1("fetch_model", (url,)),
                Need::Template(scratch) => hub.call_method1("fetch_template", (url, scratch)),
            };
            fetched?.extract()
        };
        let (path, files) = call().map_err(|error: PyErr| {
            let text = error.value(py).to_string();
            match error.get_type(py).name().map(|name| name.to_string()).as_deref() {
                Ok("NotFoundError") => Error::not_found(text),
                Ok("MismatchError") => Error::mismatch(text),
                Ok("UnsupportedError") => Error::unsupported(text),
                _ => Error::Storage { context: "the Hub".into(), source: io::Error::other(text) },
            }
        })?;
        Ok(Fetched { path, files })
    })
}
