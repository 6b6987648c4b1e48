//! Everything that can go wrong, by what the user can do about it.

mod hint;

use std::fmt::Display;
use std::io;

pub use hint::Hint;
use shardkeep_format::{FormatError, printable};
use shardkeep_store::{ReadStore, Stop};

/// A result with Shardkeep's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message says what happened, where, and what to do.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no checkpoint at the path.
    #[error("{0}")]
    NotFound(String),
    /// The path is taken.
    #[error("{0}")]
    AlreadyExists(String),
    /// What was asked for does not fit what there is.
    #[error("{0}")]
    Mismatch(String),
    /// The storage or the operating system failed.
    #[error("{context}: {source}")]
    Storage {
        /// What was being done, and to which file.
        context: String,
        /// The system's own error.
        source: io::Error,
    },
    /// A file of the checkpoint is damaged or missing.
    #[error("{0}")]
    Corrupt(String),
    /// This version of Shardkeep cannot do it.
    #[error("{0}")]
    Unsupported(String),
    /// The operation was stopped on request.
    #[error("the operation was cancelled")]
    Cancelled,
}

/// A store's folder, fit for a message.
pub(crate) fn place(store: &dyn ReadStore) -> String {
    printable(&store.location())
}

impl Error {
    /// `file` in `store` could not be decoded.
    pub(crate) fn decoding(store: &dyn ReadStore, file: &str, error: FormatError) -> Self {
        match error {
            FormatError::Damaged(why) => Self::Corrupt(format!("{}: {file} {why}", place(store))),
            FormatError::Unsupported(why) => Self::Unsupported(format!("{} {why}", place(store))),
        }
    }

    pub(crate) fn resources(source: io::Error) -> Self {
        Self::Storage { context: "out of memory or threads".into(), source }
    }
}

/// `None` in place of the error that something is not there.
pub fn if_there<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

pub trait During<T> {
    /// Says what failed: `action` on `file` in `store`, or on the folder if `file` is empty.
    fn during(self, action: &str, store: &dyn ReadStore, file: &str) -> Result<T>;

    /// Says what failed: `action` on something that is in no store, such as a path or an address.
    fn during_at(self, action: &str, place: impl Display) -> Result<T>;
}

impl<T> During<T> for io::Result<T> {
    fn during(self, action: &str, store: &dyn ReadStore, file: &str) -> Result<T> {
        let separator = if file.is_empty() { "" } else { "/" };
        self.or_else(|source| {
            Err(source).during_at(action, format_args!("{}{separator}{file}", store.location()))
        })
    }

    fn during_at(self, action: &str, place: impl Display) -> Result<T> {
        self.map_err(|source| {
            if Stop::caused(&source) {
                return Error::Cancelled;
            }
            let context = format!("cannot {action} {}", printable(&place.to_string()));
            Error::Storage { context, source }
        })
    }
}
