//! Tells whether a folder holds a finished checkpoint. Nothing else in Shardkeep judges that.

use std::io::ErrorKind;

use shardkeep_format::native::ROOT;
use shardkeep_format::orbax::{COMMIT_MARKER, TOMBSTONE};

use super::verdict::{State, Verdict};
use super::{ADAPTERS, detect};
use crate::commit::read_summary;
use crate::folder::{Listing, ReadFolder, is_native_file};
use crate::read::Format;
use crate::runtime::Location;
use crate::{Error, Result};

/// Judges the folder `name` by the files that mark a save. A step of ours takes one request.
pub(crate) fn by_markers(parent: &ReadFolder, name: &str) -> Result<Verdict> {
    let root = format!("{name}/{ROOT}");
    match parent.open(&root) {
        Ok(root) if root.size() > 0 => return Ok((State::Committed, Some(Format::Shardkeep))),
        // The store has retried already, so a listing would only meet the same outage.
        Err(error)
            if parent.capabilities().retries_requests && error.kind() != ErrorKind::NotFound =>
        {
            return Err(error);
        }
        _ => {}
    }
    let files = parent.child(name);
    by_listing(&files, &files.listing("")?.unwrap_or_default())
}

/// As [`by_markers`], for a folder that has been listed and shows no root that can be opened.
pub(crate) fn by_listing(files: &ReadFolder, names: &Listing) -> Result<Verdict> {
    if names.0.is_empty() {
        return Ok((State::Empty, None));
    }
    let native = |state| Ok((state, Some(Format::Shardkeep)));
    let has_our_files = names.0.iter().any(|name| is_native_file(name));
    if has_our_files {
        match read_summary(files) {
            Ok(_) => return native(State::Committed),
            Err(Error::Corrupt(_)) if !is_half_deleted(names) => return native(State::Damaged),
            Err(Error::Corrupt(_) | Error::NotFound(_)) => {}
            Err(error) => return Err(error),
        }
    }
    if is_half_deleted(names) {
        return Ok((State::HalfDeleted, has_our_files.then_some(Format::Shardkeep)));
    }
    for adapter in ADAPTERS {
        match adapter.state(files, names)? {
            // A save of ours in another format has our marker, and is cleared up as ours are.
            Some(State::Unfinished) if has_our_files => break,
            Some(state) => return Ok((state, Some(adapter.format()))),
            None => {}
        }
    }
    if has_our_files { native(State::Unfinished) } else { Ok((State::Other, None)) }
}

/// Judges a file, or a folder in a format without markers, which is finished if it can be opened.
/// `None` if it is no checkpoint.
pub(crate) fn by_opening(location: &Location) -> Result<Option<Verdict>> {
    match detect::open(location, |_| Ok(None)) {
        Ok(source) => Ok(source.map(|source| (State::Committed, Some(source.contents().format)))),
        Err(Error::Corrupt(_)) => Ok(Some((State::Committed, None))),
        Err(Error::NotFound(_) | Error::Unsupported(_)) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Whether the deletion of a whole folder has removed the file that committed it.
pub(crate) fn is_half_deleted(names: &Listing) -> bool {
    names.has(TOMBSTONE) && !names.has(COMMIT_MARKER) && !names.has(ROOT)
}
