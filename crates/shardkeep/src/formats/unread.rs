//! Finds files of the formats that Shardkeep does not read.

use shardkeep_format::{UnreadFormat, printable};

use crate::runtime::{Files, Listing};
use crate::{Error, Result};

/// Files of one folder to look into.
const MOST_OPENED: usize = 64;

/// The largest file among `names` that is of such a format and may hold weights, with its format.
pub(crate) fn find_unread<'a>(
    files: &Files,
    names: &'a Listing,
) -> Result<Option<(&'a str, UnreadFormat)>> {
    let mut found = Vec::new();
    for name in names.visible().take(MOST_OPENED) {
        let identify = || {
            let Some(mut reader) = files.open(name)? else { return Ok(None) };
            let format = UnreadFormat::of(name, &files.start(name, &mut *reader)?);
            Ok(format.filter(|format| !format.is_archive()).map(|f| (reader.size(), name, f)))
        };
        match identify() {
            Ok(file) => found.extend(file),
            // Neither a Git LFS pointer nor someone's private file says what the folder is.
            Err(Error::Corrupt(_)) => {}
            Err(Error::Storage { source, .. })
                if source.kind() == std::io::ErrorKind::PermissionDenied => {}
            Err(error) => return Err(error),
        }
    }
    Ok(found.into_iter().max_by_key(|(size, ..)| *size).map(|(_, name, format)| (name, format)))
}

pub(super) fn refusal(files: &Files, name: &str, format: UnreadFormat) -> Error {
    let (place, name, advice) = (files.place(), printable(name), format.advice());
    Error::Unsupported(format!(
        "{place}/{name} is {format}, which Shardkeep does not read. {advice}"
    ))
}

/// The error for a file that could not be read, if that is because of its format.
pub(super) fn refuse(files: &Files, name: &str, start: &[u8]) -> Option<Error> {
    UnreadFormat::of(name, start).map(|format| refusal(files, name, format))
}
