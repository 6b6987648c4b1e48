//! The engine's errors as the exceptions of `shardkeep._errors`.

use pyo3::prelude::*;
use shardkeep::{Error, Hint, Message};

pub fn advice_for(hint: Hint) -> Option<&'static str> {
    Some(match hint {
        Hint::Overwrite => "Pass overwrite=True to replace it.",
        Hint::SaveBeside => "Pass overwrite=True to save beside them; they stay.",
        Hint::UnsafeCast => {
            "Ask for a dtype that holds it, through `like` or dtype=. To let the value change, \
             pass casting=\"unsafe\"."
        }
        Hint::AskToRound => {
            "Give `like` the stored dtype, or pass dtype= to round all floating-point arrays."
        }
        Hint::ChangeLeaves => {
            "Use select to leave a leaf out, rename to move it, or dtype to cast it."
        }
        Hint::DropMetadata => "Pass metadata={} to leave out the metadata and the metrics.",
        Hint::SelectOthers => "Pass select= to read the others.",
        Hint::FillAbsentChunks => {
            "If the save finished, pass absent_chunks=\"fill\" to load, open, convert or verify."
        }
        Hint::Verify => "shardkeep.verify lists all damage.",
        Hint::StorageOptions => return None,
    })
}

pub fn raise(error: Error) -> PyErr {
    Python::attach(|py| {
        let class = |name| py.import("shardkeep._errors")?.getattr(name);
        let Message { text, hints } = error.message();
        let plain = |name| {
            let exception = class(name)?.call1((error.format_with(advice_for),))?;
            if !hints.is_empty() {
                let names: Vec<_> = hints.iter().map(|hint| format!("{hint:?}")).collect();
                exception.setattr("_text", &text)?;
                exception.setattr("_hints", names)?;
            }
            Ok(exception)
        };
        let exception = match &error {
            Error::NotFound(_) => plain("NotFoundError"),
            Error::AlreadyExists(_) => plain("AlreadyExistsError"),
            Error::Mismatch(_) => plain("MismatchError"),
            Error::Corrupt(_) if hints.contains(&Hint::FillAbsentChunks) => {
                plain("AbsentChunksError")
            }
            Error::Corrupt(_) => plain("CorruptError"),
            Error::Cancelled => plain("CancelledError"),
            Error::Storage { source, .. } => match source.raw_os_error() {
                Some(errno) => {
                    let message = text.replace(&format!(" (os error {errno})"), "");
                    class("StorageError").and_then(|class| class.call1((errno, message)))
                }
                None => plain("StorageError"),
            },
            _ => plain("UnsupportedError"),
        };
        exception.map_or_else(|error| error, PyErr::from_value)
    })
}

/// A call that breaks the contract between the package and its engine.
pub fn misuse(what: &str) -> PyErr {
    pyo3::exceptions::PyValueError::new_err(what.to_owned())
}
