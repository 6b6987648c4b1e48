//! Advice that names an option or a call, which Rust, Python and the command each word differently.

/// What the user could do about an [`Error`](crate::Error).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hint {
    /// Replace what is at the target.
    Overwrite,
    /// Save into a folder that holds other files.
    SaveBeside,
    /// Cast even if values are lost.
    UnsafeCast,
    /// Keep the stored dtype, or ask for rounding.
    AskToRound,
    /// Leave out, move or cast the leaves that a format cannot hold.
    ChangeLeaves,
    /// Leave out the metadata that a format cannot hold.
    DropMetadata,
    /// Leave out a leaf that cannot be read.
    SelectOthers,
    /// Take the fill value for the chunks that a checkpoint in JAX's pytree format lacks.
    FillAbsentChunks,
    /// List all damage.
    Verify,
    /// Set the options of an object store. The text already calls them `storage_options`.
    StorageOptions,
}

impl Hint {
    /// The advice as a sentence that fits any caller.
    pub(super) fn neutral(self) -> Option<&'static str> {
        Some(match self {
            Self::Overwrite => "Set the option overwrite to replace it.",
            Self::SaveBeside => "Set the option overwrite to save beside them; they stay.",
            Self::UnsafeCast => "Set the option casting to unsafe if that is intended.",
            Self::AskToRound => "Ask for the stored dtype, or set the option casting to checked.",
            Self::ChangeLeaves => {
                "Use select to leave a leaf out, rename to move it, or dtype to cast it."
            }
            Self::DropMetadata => {
                "Set the option metadata to an empty dict to leave out the metadata and the metrics."
            }
            Self::SelectOthers => "Use select to read the other leaves.",
            Self::FillAbsentChunks => "If the save finished, set the option fill_absent_chunks.",
            Self::Verify => "Verifying the checkpoint lists all damage.",
            Self::StorageOptions => return None,
        })
    }

    /// What comes before the advice in a message.
    pub(super) fn separator(self) -> &'static str {
        if matches!(self, Self::Overwrite | Self::SaveBeside) { " " } else { "\n  " }
    }
}
