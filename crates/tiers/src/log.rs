//! The service's log.

use std::fmt::Display;
use std::io::{self, Write};

/// A closed standard error must not stop the service, as it would with `eprintln!`.
pub(crate) fn log(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}
