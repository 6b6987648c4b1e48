//! Context for failures of the storage, and the log.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use shardkeep::engine::format::printable;
use shardkeep::{Error, Result};

pub(crate) trait Doing<T> {
    fn doing(self, action: &str, place: impl Display) -> Result<T>;
}

impl<T> Doing<T> for io::Result<T> {
    fn doing(self, action: &str, place: impl Display) -> Result<T> {
        self.map_err(|source| {
            let context = format!("cannot {action} {}", printable(&place.to_string()));
            Error::Storage { context, source }
        })
    }
}

/// `None` in place of the error that something is not there.
pub(crate) fn if_there<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// A closed standard error must not stop the service, as it would with `eprintln!`.
pub(crate) fn log(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}
