//! Advice that names an option or a call, which Rust, Python and the command each spell their way.

use crate::Error;

/// What the user could do about an [`Error`].
#[doc(hidden)]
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
}

impl Hint {
    const ALL: [Self; 9] = [
        Self::Overwrite,
        Self::SaveBeside,
        Self::UnsafeCast,
        Self::AskToRound,
        Self::ChangeLeaves,
        Self::DropMetadata,
        Self::SelectOthers,
        Self::FillAbsentChunks,
        Self::Verify,
    ];

    /// The advice as a sentence that fits any caller.
    fn neutral(self) -> &'static str {
        match self {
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
        }
    }

    /// What comes before the advice in a message.
    fn separator(self) -> &'static str {
        if matches!(self, Self::Overwrite | Self::SaveBeside) { " " } else { "\n  " }
    }
}

// Programs match on the variants of `Error`, so these cannot gain a field. A hint is therefore kept
// at the end of the message in its neutral words, which is also how Rust programs read it.
impl Error {
    /// Adds a hint. Storage errors and cancellations have none.
    pub(crate) fn with_hint(mut self, hint: Hint) -> Self {
        if let Self::NotFound(message)
        | Self::AlreadyExists(message)
        | Self::Mismatch(message)
        | Self::Corrupt(message)
        | Self::Unsupported(message) = &mut self
        {
            message.extend([hint.separator(), hint.neutral()]);
        }
        self
    }

    /// What happened, and the hints.
    #[doc(hidden)]
    pub fn parts(&self) -> (String, Vec<Hint>) {
        let (message, mut hints) = (self.to_string(), Vec::new());
        let mut rest = message.as_str();
        while let Some((before, hint)) = Hint::ALL.into_iter().find_map(|hint| {
            Some((rest.strip_suffix(hint.neutral())?.strip_suffix(hint.separator())?, hint))
        }) {
            hints.insert(0, hint);
            rest = before;
        }
        (rest.into(), hints)
    }

    /// The message, with each hint in the caller's own words.
    #[doc(hidden)]
    pub fn message(&self, spell: impl Fn(Hint) -> &'static str) -> String {
        let (mut message, hints) = self.parts();
        message.extend(hints.into_iter().flat_map(|hint| [hint.separator(), spell(hint)]));
        message
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hints_come_back_in_order_and_the_text_is_left_alone() {
        let text = format!("a folder named {} exists.", Hint::Overwrite.neutral());
        let error = Hint::ALL.into_iter().fold(Error::Mismatch(text.clone()), Error::with_hint);
        assert_eq!(error.parts(), (text, Hint::ALL.into()));
    }
}
