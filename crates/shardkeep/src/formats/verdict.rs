//! The states that a folder can be found in.

use crate::read::Format;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Its save has finished. Its files have not been read, so they may have been damaged since.
    Committed,
    /// It has our data but no root, and no sign of a save or a deletion under way.
    Damaged,
    /// A save that is running or was killed, or a deletion by `Checkpointer` that was.
    Unfinished,
    /// A deletion of a whole folder, as Orbax's managers make, that is running or was killed.
    HalfDeleted,
    /// A folder with no sign of a checkpoint.
    Other,
    /// There are no files under its name. It may be a file itself.
    Empty,
}

/// A state, and the format whose files show it.
pub(crate) type Verdict = (State, Option<Format>);
