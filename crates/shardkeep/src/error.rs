//! Everything that can go wrong, by what the user can do about it.

mod hint;

use std::fmt::Display;
use std::io;

pub use hint::Hint;
use shardkeep_format::{FormatError, printable};
use shardkeep_store::{NeedsOptions, Stop};

/// A result with Shardkeep's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message says what happened, where, and what to do.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no checkpoint at the path.
    #[error("{}", self.format_with(Hint::neutral))]
    NotFound(Message),
    /// The path is taken.
    #[error("{}", self.format_with(Hint::neutral))]
    AlreadyExists(Message),
    /// What was asked for does not fit what there is.
    #[error("{}", self.format_with(Hint::neutral))]
    Mismatch(Message),
    /// The storage or the operating system failed.
    #[error("{context}: {source}")]
    Storage {
        /// What was being done, and to which file.
        context: String,
        /// The system's own error.
        source: io::Error,
    },
    /// A file of the checkpoint is damaged or missing.
    #[error("{}", self.format_with(Hint::neutral))]
    Corrupt(Message),
    /// This version of Shardkeep cannot do it.
    #[error("{}", self.format_with(Hint::neutral))]
    Unsupported(Message),
    /// The operation was stopped on request.
    #[error("the operation was cancelled")]
    Cancelled,
}

/// What happened, and what the user could do about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// What happened, and where.
    pub text: String,
    /// The advice that names an option, in the order in which it is shown.
    pub hints: Vec<Hint>,
}

impl Message {
    fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), hints: Vec::new() }
    }
}

impl Error {
    /// An [`Error::NotFound`] without hints.
    pub fn not_found(text: impl Into<String>) -> Self {
        Self::NotFound(Message::new(text))
    }

    /// An [`Error::AlreadyExists`] without hints.
    pub fn already_exists(text: impl Into<String>) -> Self {
        Self::AlreadyExists(Message::new(text))
    }

    /// An [`Error::Mismatch`] without hints.
    pub fn mismatch(text: impl Into<String>) -> Self {
        Self::Mismatch(Message::new(text))
    }

    /// An [`Error::Corrupt`] without hints.
    pub fn corrupt(text: impl Into<String>) -> Self {
        Self::Corrupt(Message::new(text))
    }

    /// An [`Error::Unsupported`] without hints.
    pub fn unsupported(text: impl Into<String>) -> Self {
        Self::Unsupported(Message::new(text))
    }

    /// The kind of the system's own error. That is `Other` for all but [`Error::Storage`].
    pub fn kind(&self) -> io::ErrorKind {
        match self {
            Self::Storage { source, .. } => source.kind(),
            _ => io::ErrorKind::Other,
        }
    }

    pub(crate) fn is_storage_full(&self) -> bool {
        matches!(self.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
    }

    /// The text and the hints, apart.
    pub fn message(&self) -> Message {
        match self {
            Self::NotFound(message)
            | Self::AlreadyExists(message)
            | Self::Mismatch(message)
            | Self::Corrupt(message)
            | Self::Unsupported(message) => message.clone(),
            Self::Storage { source, .. } if NeedsOptions::caused(source) => {
                Message { text: self.to_string(), hints: vec![Hint::StorageOptions] }
            }
            Self::Storage { .. } | Self::Cancelled => Message::new(self.to_string()),
        }
    }

    /// The text, followed by each hint that `advice_for` has words for.
    pub fn format_with(&self, advice_for: impl Fn(Hint) -> Option<&'static str>) -> String {
        let Message { mut text, hints } = self.message();
        for hint in hints {
            if let Some(advice) = advice_for(hint) {
                text.extend([hint.separator(), advice]);
            }
        }
        text
    }

    /// Adds a hint, unless this is a storage error or a cancellation.
    pub(crate) fn with_hint(mut self, hint: Hint) -> Self {
        if let Self::NotFound(message)
        | Self::AlreadyExists(message)
        | Self::Mismatch(message)
        | Self::Corrupt(message)
        | Self::Unsupported(message) = &mut self
        {
            message.hints.push(hint);
        }
        self
    }

    /// `file` in `folder` could not be decoded.
    pub(crate) fn decoding(folder: impl Display, file: &str, error: FormatError) -> Self {
        match error {
            FormatError::Damaged(why) => Self::corrupt(format!("{folder}: {file} {why}")),
            FormatError::Unsupported(why) => Self::unsupported(format!("{folder} {why}")),
        }
    }

    pub(crate) fn resources(source: io::Error) -> Self {
        Self::Storage { context: "out of memory or threads".into(), source }
    }
}

/// One mismatch that lists all `problems` under `heading`, if there are any.
pub(crate) fn ensure_no_problems(heading: impl Display, problems: Vec<String>) -> Result<()> {
    const MOST_LISTED: usize = 20;
    let count = problems.len();
    if count == 0 {
        return Ok(());
    }
    let lines = shardkeep_format::abridge(problems, count, MOST_LISTED).join("\n  ");
    Err(Error::mismatch(format!("{heading}:\n  {lines}")))
}

/// `None` in place of the storage's error that something is not there.
pub fn if_there<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

pub trait During<T> {
    /// Says what failed: `action` on `file` in `folder`, or on the folder if `file` is empty.
    fn during(self, action: &str, folder: impl Display, file: &str) -> Result<T>;

    /// Says what failed: `action` on something that is in no store, such as a path or an address.
    fn during_at(self, action: &str, place: impl Display) -> Result<T>;
}

impl<T> During<T> for io::Result<T> {
    fn during(self, action: &str, folder: impl Display, file: &str) -> Result<T> {
        let separator = if file.is_empty() { "" } else { "/" };
        self.or_else(|source| {
            Err(source).during_at(action, format_args!("{folder}{separator}{file}"))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hints_come_back_in_order_and_the_text_is_left_alone() {
        let text = "a folder is named Set the option overwrite to replace it.";
        assert_eq!(Error::mismatch(text).message(), Message::new(text));
        let error = Error::mismatch(text).with_hint(Hint::Verify).with_hint(Hint::Overwrite);
        assert_eq!(error.message().hints, [Hint::Verify, Hint::Overwrite]);
        let only_verify = |hint| (hint == Hint::Verify).then_some("Verify.");
        assert_eq!(error.format_with(only_verify), format!("{text}\n  Verify."));
    }
}
