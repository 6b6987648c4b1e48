//! Tells the entries of a step's folder that a save wrote from those that users put beside them.

use std::collections::HashSet;

use shardkeep_format::native::{FileName, ROOT, SideFile};
use shardkeep_format::ocdbt::MANIFEST;
use shardkeep_format::orbax::{self, BACKUP, BackupIndex, Handler, StepMetadata};
use shardkeep_format::zarr::Version;
use shardkeep_store::is_partial;

use super::committed::read_index;
use super::step::{holds_tree, is_marked};
use crate::commit::claim::flag;
use crate::folder::{Listing, ReadFolder, TemporaryName};
use crate::formats::ocdbt::write::DATA;
use crate::read::Format;
use crate::{Error, Result};

/// Items that Orbax adds by itself, and that the step's metadata may not list.
const UNLISTED_ITEMS: [&str; 2] = ["metrics", "descriptor"];

/// Those of a step's `names` that no save wrote, as far as the step shows. All that is in an item's
/// folder belongs to the item.
pub(crate) fn users_entries(files: &ReadFolder, names: &Listing) -> Result<Vec<String>> {
    let step = match files.decode(orbax::STEP_METADATA, StepMetadata::decode) {
        Err(Error::Corrupt(_)) => None,
        step => step?,
    };
    let step = step.unwrap_or_default();
    if step.handler.is_some_and(|handler| handler != Handler::Tree) {
        // The folder is itself one item, whose files may have any names.
        return Ok(Vec::new());
    }
    let is_tree = step.handler.is_some() || holds_tree(files, "", names)?;
    let backup = if names.has(BACKUP) { read_index(files)? } else { None };
    let replaced = backup.iter().flat_map(|index| &index.copied);
    let replaced: HashSet<_> = replaced.filter_map(|file| file.split('/').next()).collect();
    let mut found = Vec::new();
    for name in names.0.iter().filter(|name| !name.is_empty()) {
        let is_saved = is_bookkeeping(name)
            || step.items.contains_key(name)
            || replaced.contains(name.as_str())
            || (is_tree && is_part_of_tree(files, name)?)
            || (!is_tree && is_unlisted_item(files, names, &step, name)?);
        if !is_saved {
            found.push(name.clone());
        }
    }
    Ok(found)
}

/// Whether only Orbax or Shardkeep gives a file this name.
fn is_bookkeeping(name: &str) -> bool {
    [orbax::STEP_METADATA, orbax::COMMIT_MARKER, orbax::V1_MARKER, ROOT].contains(&name)
        || TemporaryName::is_unfinished(name)
        || name == flag(Format::Orbax)
        || is_partial(name)
        || BackupIndex::is_part(name)
        || FileName::parse(name).is_some()
        || SideFile::parse(name).is_some()
}

fn is_part_of_tree(files: &ReadFolder, name: &str) -> Result<bool> {
    use orbax::{AGGREGATE, ARRAY_METADATA, SHARDINGS, STRINGS, TREE_METADATA};

    if [TREE_METADATA, SHARDINGS, STRINGS, ARRAY_METADATA, AGGREGATE, DATA].contains(&name)
        || name.starts_with(MANIFEST)
        || name.starts_with("ocdbt.process_")
    {
        return Ok(true);
    }
    // Without OCDBT, each leaf is a zarr array in a folder.
    let inner = files.listing(name)?.unwrap_or_default();
    Ok(inner.has(Version::V2.file()) || inner.has(Version::V3.file()))
}

/// Old versions of Orbax list no items, and nor does a save that has only just begun.
fn is_unlisted_item(
    files: &ReadFolder,
    names: &Listing,
    step: &StepMetadata,
    name: &str,
) -> Result<bool> {
    let Some(inner) = files.listing(name)? else { return Ok(false) };
    if UNLISTED_ITEMS.contains(&name) && inner.visible().any(|file| file.starts_with(name)) {
        return Ok(!names.has(ROOT));
    }
    // A checkpoint with metadata of its own was saved by another call, such as an export.
    if !step.items.is_empty() || names.has(ROOT) || inner.has(orbax::STEP_METADATA) {
        return Ok(false);
    }
    let is_json = inner.visible().all(|file| ["metadata", orbax::COMMIT_MARKER].contains(&file));
    Ok(is_json || (is_marked(names) && is_marked(&inner)) || holds_tree(files, name, &inner)?)
}
