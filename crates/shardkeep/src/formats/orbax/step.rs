//! Tells whether a folder is a step of Orbax's, and whether its save has finished.

use shardkeep_format::flax::Document;
use shardkeep_format::native::{FileName, ROOT};
use shardkeep_format::ocdbt::MANIFEST;
use shardkeep_format::orbax::{self, Handler, StepMetadata};
use shardkeep_format::path;

use super::committed::OldFolder;
use crate::commit::claim::flag;
use crate::folder::{Listing, ReadFolder, TemporaryName};
use crate::formats::verdict::State;
use crate::formats::watch::unless_outage;
use crate::read::Format;
use crate::{Error, Result};

/// The part of a tree's database that its first process writes.
const FIRST_DATABASE: &str = "ocdbt.process_0";

/// `None` if a folder with these `names` shows no sign of a save in Orbax's format.
pub(super) fn state(files: &ReadFolder, names: &Listing) -> Result<Option<State>> {
    if names.has(orbax::COMMIT_MARKER) || is_finished(files, names)? {
        return Ok(Some(State::Committed));
    }
    let has_begun =
        is_marked(names) || names.0.iter().any(|name| TemporaryName::is_unfinished(name));
    Ok(has_begun.then_some(State::Unfinished))
}

/// Whether Orbax saved a step here, and finished. It may have been damaged since. The caller rules
/// out a folder with a temporary name.
pub(crate) fn is_finished_step(store: ReadFolder) -> Result<bool> {
    store.listing("")?.map_or(Ok(false), |names| is_finished(&store, &names))
}

fn is_finished(store: &ReadFolder, names: &Listing) -> Result<bool> {
    let check = || {
        if names.has(orbax::BACKUP)
            && let Some(old) = OldFolder::of(store.clone())?
        {
            let old = ReadFolder::new(old);
            return Ok(old.modified(ROOT).is_ok() || is_finished_step(old)?);
        }
        let step = store.decode(orbax::STEP_METADATA, StepMetadata::decode)?.unwrap_or_default();
        Ok(!is_unfinished(store, names, &step)?
            && (is_marked(names)
                || holds_tree(store, "", names)?
                || holds_bare_items(store, names)?))
    };
    check().or_else(|error| if matches!(error, Error::Corrupt(_)) { Ok(true) } else { Err(error) })
}

/// Whether the save of a step, which has these `names` and this metadata, has yet to end.
///
/// In a bucket Orbax writes a step in place, and commits it with its marker. On a file system it
/// renames a temporary folder, so that a step needs neither that marker nor a commit time.
pub(super) fn is_unfinished(
    files: &ReadFolder,
    names: &Listing,
    step: &StepMetadata,
) -> Result<bool> {
    if names.has(orbax::COMMIT_MARKER) {
        return Ok(false);
    }
    if names.visible().any(TemporaryName::is_unfinished) {
        return Ok(true);
    }
    if files.is_bucket() {
        // The v1 API writes its own marker first, and the metadata last. A step with neither sign
        // is a copy of one that was renamed into place.
        return Ok(step.is_open || names.has(orbax::V1_MARKER));
    }
    Ok(step.is_open && is_being_written(files, names)?)
}

/// Whether a step on a file system shows that it is being written in place: by a conversion of
/// ours, or by Orbax in a bucket that is mounted here.
fn is_being_written(files: &ReadFolder, names: &Listing) -> Result<bool> {
    let is_unmerged = |names: &Listing| names.has(FIRST_DATABASE) && !names.has(MANIFEST);
    // A conversion's marker is no data either.
    let is_data = |name: &str| name != orbax::STEP_METADATA && FileName::parse(name).is_none();
    let has_no_data = !names.visible().any(is_data);
    if has_no_data || names.has(&flag(Format::Orbax)) || is_unmerged(names) {
        return Ok(true);
    }
    for item in names.visible().take(64) {
        if files.listing(item)?.is_some_and(|inner| is_unmerged(&inner)) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// What a path's parent folder says about it, if that is a step and the path one of its items.
#[derive(Default)]
pub(super) struct ParentInfo {
    pub is_unfinished: bool,
    pub handler: Option<Handler>,
}

impl ParentInfo {
    /// A parent that cannot be read says nothing. But an object store that fails may be hiding
    /// that the save has not finished.
    pub fn of(parent: &ReadFolder, name: &str) -> Result<Self> {
        let read = || {
            let step =
                parent.decode(orbax::STEP_METADATA, StepMetadata::decode)?.unwrap_or_default();
            // Any other folder is not listed: it may be large, or not ours to list.
            let is_in_doubt = step.is_open
                || (parent.is_bucket() && parent.open_if_there(orbax::V1_MARKER)?.is_some());
            Ok(Self {
                is_unfinished: is_in_doubt
                    && is_unfinished(parent, &parent.listing("")?.unwrap_or_default(), &step)?,
                handler: step.items.get(name).copied(),
            })
        };
        let mut info = unless_outage(parent, read())?.unwrap_or_default();
        let location = parent.location();
        info.is_unfinished |= TemporaryName::is_unfinished(name)
            || location.rsplit('/').next().is_some_and(TemporaryName::is_unfinished);
        Ok(info)
    }
}

pub(super) fn is_marked(names: &Listing) -> bool {
    [orbax::STEP_METADATA, orbax::COMMIT_MARKER, orbax::V1_MARKER]
        .iter()
        .any(|name| names.has(name))
}

/// Whether a folder holds a tree, or what is left of one.
pub(super) fn holds_tree(files: &ReadFolder, folder: &str, names: &Listing) -> Result<bool> {
    if names.has(orbax::TREE_METADATA) || names.has(orbax::SHARDINGS) {
        return Ok(true);
    }
    for inner in [orbax::ARRAY_METADATA, FIRST_DATABASE] {
        if names.has(inner) && has_files(files, &path::join(folder, inner))? {
            return Ok(true);
        }
    }
    let file = path::join(folder, orbax::AGGREGATE);
    let reader =
        names.has(orbax::AGGREGATE).then(|| files.open_if_there(&file)).transpose()?.flatten();
    let Some(mut reader) = reader else { return Ok(false) };
    // TensorFlow writes a text file of that name.
    files
        .start(&file, &mut *reader)
        .map(|start| start.is_empty() || Document::is_announced_by(&start))
}

/// Whether any file lies under a folder. Some object stores go on listing folders that have been
/// emptied, so a folder's name alone is no sign of anything.
pub(crate) fn has_files(files: &ReadFolder, folder: &str) -> Result<bool> {
    for name in files.listing(folder)?.unwrap_or_default().0.iter().filter(|name| !name.is_empty())
    {
        let inner = path::join(folder, name);
        if files.open_if_there(&inner)?.is_some() || has_files(files, &inner)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether a folder without markers is a step, as older versions wrote it.
pub(super) fn holds_bare_items(files: &ReadFolder, names: &Listing) -> Result<bool> {
    if names.visible().any(|name| step_number(name).is_some()) {
        return Ok(false);
    }
    for name in names.visible().take(64) {
        if let Some(inner) = files.listing(name)?
            && holds_tree(files, name, &inner)?
        {
            return Ok(!inner.has(orbax::STEP_METADATA) && !TemporaryName::is_unfinished(name));
        }
    }
    Ok(false)
}

/// The prefix and the number in a name such as `100`, `000100` or `checkpoint_100`.
pub(crate) fn step_number(name: &str) -> Option<(&str, u64)> {
    let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let number = name[prefix.len()..].parse().ok()?;
    (prefix.is_empty() || prefix.ends_with('_')).then_some((prefix, number))
}
