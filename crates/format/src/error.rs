//! Why bytes could not be read as a structure, and how messages list things.

#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    /// The bytes break the format. The text completes a sentence about the file.
    #[error("{0}")]
    Damaged(String),
    /// The bytes are intact, but need a newer reader.
    #[error("{0}")]
    Unsupported(String),
}

pub(crate) type Result<T, E = FormatError> = std::result::Result<T, E>;

/// Returns [`FormatError::Damaged`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::FormatError::Damaged(format!($($message)*)));
        }
    };
}
pub(crate) use ensure;

macro_rules! damaged {
    ($($message:tt)*) => { $crate::FormatError::Damaged(format!($($message)*)) };
}
pub(crate) use damaged;

macro_rules! unsupported {
    ($($message:tt)*) => { $crate::FormatError::Unsupported(format!($($message)*)) };
}
pub(crate) use unsupported;

/// For a message that lists `count` things: the first `most` of `items`, and then "(and N more)".
pub fn abridge(items: impl IntoIterator<Item = String>, count: usize, most: usize) -> Vec<String> {
    let mut shown: Vec<_> = items.into_iter().take(most).collect();
    if count > shown.len() {
        shown.push(format!("(and {} more)", count - shown.len()));
    }
    shown
}
