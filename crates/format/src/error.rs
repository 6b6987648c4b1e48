//! Why bytes could not be read as a structure.

#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    /// The bytes break the format. The text completes a sentence about the file.
    #[error("{0}")]
    Damaged(String),
    /// The bytes are intact, but need a newer reader.
    #[error("{0}")]
    Unsupported(String),
}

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
