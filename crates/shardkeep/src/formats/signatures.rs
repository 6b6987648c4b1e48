//! Identifies files by their [`Signature`], and says what to do with one that was not read.

use std::io::ErrorKind;

use shardkeep_format::{Signature, printable};

use crate::folder::{Listing, ReadFolder};
use crate::{Error, Result};

/// Files of one folder to look into.
const MOST_OPENED: usize = 64;

/// The size and the format of a file, if it has a signature and may hold weights.
pub(crate) fn identify(files: &ReadFolder, name: &str) -> Result<Option<(u64, Signature)>> {
    let read = || {
        let Some(mut reader) = files.open_if_there(name)? else { return Ok(None) };
        let format = Signature::of(name, &files.start(name, &mut *reader)?);
        Ok(format.filter(|format| !format.is_archive()).map(|format| (reader.size(), format)))
    };
    match read() {
        // Neither a Git LFS pointer nor someone's private file says what its folder is.
        Err(Error::Corrupt(_)) => Ok(None),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(None),
        result => result,
    }
}

/// The largest such file among `names`, with its format.
pub(crate) fn largest_identified<'a>(
    files: &ReadFolder,
    names: &'a Listing,
) -> Result<Option<(&'a str, Signature)>> {
    let mut found = Vec::new();
    for name in names.visible().take(MOST_OPENED) {
        found.extend(identify(files, name)?.map(|(size, format)| (size, name, format)));
    }
    Ok(found.into_iter().max_by_key(|(size, ..)| *size).map(|(_, name, format)| (name, format)))
}

pub(super) fn refusal(files: &ReadFolder, name: &str, format: Signature) -> Error {
    let name = printable(name);
    if format.is_read_alone() {
        return Error::not_found(format!("{files}/{name} is {format}. Pass that file itself."));
    }
    let why = format!("{files}/{name} is {format}, which Shardkeep does not read.");
    Error::unsupported(format!("{why} {}", format.advice()))
}

/// The error for a file that could not be read, if that is because of its format.
pub(super) fn refuse(files: &ReadFolder, name: &str, start: &[u8]) -> Option<Error> {
    Signature::of(name, start).map(|format| refusal(files, name, format))
}
