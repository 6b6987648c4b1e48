//! How a command ends: its exit code, and its error in the words of the command line.

use std::io::ErrorKind;

use serde_json::json;
use shardkeep::{Error, Hint};

use crate::session::Session;

/// The exit code of a command that got to its end, or why it did not.
pub type Outcome = Result<u8, Error>;

pub const YES: u8 = 0;
pub const NO: u8 = 1;
pub const USAGE: u8 = 2;
/// What a shell reports for a program that cannot be started, and for one that is not found.
pub const CANNOT_START: u8 = 126;
pub const NO_PROGRAM: u8 = 127;
/// What a shell reports for a process that SIGPIPE ended.
const CLOSED_PIPE: u8 = 141;

pub const CODES: &str = "\
Exit codes:
  0  success
  1  verify found damage, or diff found differences
  2  wrong usage
  3  no checkpoint is there
  4  the target exists
  5  a checkpoint is damaged
  6  what was asked for does not fit the checkpoint or the format
  7  the storage failed";

fn advice_for(hint: Hint) -> Option<&'static str> {
    Some(match hint {
        Hint::Overwrite => "Pass --overwrite to replace it.",
        Hint::SaveBeside => "Pass --overwrite to save beside them; they stay.",
        Hint::UnsafeCast => "Pass --casting unsafe if that is intended.",
        Hint::AskToRound => "Pass --dtype to round all floating-point arrays.",
        Hint::ChangeLeaves => {
            "Use --select to leave a leaf out, --rename to move it, or --dtype to cast it."
        }
        Hint::DropMetadata => "Pass --metadata '{}' to leave out the metadata and the metrics.",
        Hint::SelectOthers => "Pass --select to read the others.",
        Hint::FillAbsentChunks => "If the save finished, pass --absent-chunks fill.",
        Hint::Verify => "`shardkeep verify` lists all damage.",
        Hint::StorageOptions => "The command takes storage_options as --storage-option KEY=VALUE.",
    })
}

pub fn message(error: &Error) -> String {
    error.format_with(advice_for)
}

/// The exit code of an error, and its name in JSON.
pub fn classify(error: &Error) -> (u8, &'static str) {
    match error {
        Error::NotFound(_) => (3, "not_found"),
        Error::AlreadyExists(_) => (4, "already_exists"),
        Error::Corrupt(_) => (5, "corrupt"),
        Error::Mismatch(_) => (6, "mismatch"),
        Error::Storage { .. } => (7, "storage"),
        Error::Cancelled => (130, "cancelled"),
        _ => (6, "unsupported"),
    }
}

/// Prints `error`, and returns its exit code.
pub fn report(error: &Error, session: &Session) -> u8 {
    if let Error::Storage { context, source } = error
        && context == Session::CANNOT_PRINT
        && source.kind() == ErrorKind::BrokenPipe
    {
        return CLOSED_PIPE;
    }
    let (code, kind) = classify(error);
    let message = message(error);
    session.tell(&message);
    let _ = session.print(|| json!({"error": {"kind": kind, "message": message}}), Vec::new);
    code
}
