//! Checks that all of a step has arrived, and that its small files are as they were written.

use std::collections::BTreeMap;

use shardkeep_format::ocdbt::{MANIFEST, Manifest};
use shardkeep_format::orbax::{
    AGGREGATE, COMMIT_MARKER, Checksums, Handler, STEP_METADATA, StepMetadata, TREE_METADATA,
    V1_MARKER,
};
use shardkeep_format::{Hash, path, printable};

use super::step::holds_tree;
use crate::Result;
use crate::folder::{Listing, ReadFolder};
use crate::formats::ocdbt::write::DATA;
use crate::runtime::map_in_parallel;

/// What v0's manager calls a step's item if there is no other.
const ONLY_ITEM: &str = "default";
/// Orbax's limits for the values in a database's nodes and for the nodes, which we use too.
pub(super) const DATABASE_LIMITS: (u64, u64) = (1024, 100_000_000);
/// A folder with more entries is not searched for the databases of items.
const MOST_SEARCHED: usize = 16;
const HALF_COPIED: &str =
    "is missing, so the step may be half copied. To load one of its items, ask for that alone.";

/// Fails if a small file of a step's or an item's own folder is not as Shardkeep wrote it.
pub fn check_orbax_files(folder: ReadFolder) -> Result<()> {
    check_files(&folder, "").map(drop)
}

/// Fails if a step lacks some of its items, or the file that lists them.
pub fn check_orbax_items(files: ReadFolder) -> Result<()> {
    let names = files.listing("")?.unwrap_or_default();
    let writer = check_files(&files, "")?;
    let step = files.decode(STEP_METADATA, StepMetadata::decode)?.unwrap_or_default();
    item_folders(&files, &names, &step, writer).map(drop)
}

/// Who committed a folder.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writer {
    Shardkeep,
    Unknown,
}

/// Compares the files that the marker of `folder` lists with their hashes.
pub(crate) fn check_files(files: &ReadFolder, folder: &str) -> Result<Writer> {
    let marker = path::join(folder, COMMIT_MARKER);
    let Some(checksums) = files.decode(&marker, Checksums::decode)?.flatten() else {
        return Ok(Writer::Unknown);
    };
    let check = |(name, hash): &(String, Hash)| {
        if !path::is_inside(name) {
            return Err(files.damaged(&marker, "lists a file outside its folder"));
        }
        let file = path::join(folder, name);
        let fault = match files.read(&file)? {
            Some(contents) if Checksums::hash(name, &contents) == *hash => return Ok(()),
            Some(_) => "fails its checksum",
            // One tree, or one item of several, is whole without it.
            None if name == STEP_METADATA => return Ok(()),
            None => "is missing",
        };
        let marker = printable(&marker);
        let why = format!("{fault}. If you changed it yourself, empty {marker}, which lists it.");
        Err(files.damaged(&file, &why))
    };
    // A damaged list must not make us read one file again and again.
    let by_name = BTreeMap::from_iter(checksums.files);
    map_in_parallel(&Vec::from_iter(by_name), files.threads(), check)?;
    Ok(Writer::Shardkeep)
}

/// The folders in a step, each with the names in it. Fails if there are signs of more.
pub(super) fn item_folders<'a>(
    files: &ReadFolder,
    names: &'a Listing,
    step: &StepMetadata,
    writer: Writer,
) -> Result<Vec<(&'a str, Listing)>> {
    let mut folders = Vec::new();
    for name in names.visible().filter(|name| ![STEP_METADATA, COMMIT_MARKER].contains(name)) {
        folders.extend(files.listing(name)?.map(|inner| (name, inner)));
    }
    // In a bucket, an item without a marker has no folder if its handler wrote nothing.
    let marks_items =
        writer == Writer::Shardkeep || folders.iter().any(|(_, inner)| inner.has(COMMIT_MARKER));
    for (name, handler) in &step.items {
        let is_needed = match handler {
            Handler::Internal => false,
            Handler::Other => marks_items,
            _ => true,
        };
        if is_needed && !names.has(name) {
            return Err(files.damaged(name, HALF_COPIED));
        }
    }
    for (name, inner) in &folders {
        let is_listed = step.items.contains_key(*name);
        // Without its marker, nothing says which files another program's handler wrote.
        let needs_marker =
            writer == Writer::Shardkeep && step.items.get(*name) == Some(&Handler::Other);
        if needs_marker && !inner.has(COMMIT_MARKER) {
            return Err(files.damaged(&path::join(name, COMMIT_MARKER), HALF_COPIED));
        }
        let has_database = inner.has(MANIFEST) || inner.visible().eq([DATA]);
        let may_be_item = !is_listed && step.items.is_empty();
        if may_be_item && has_database && !holds_tree(files, name, inner)? {
            return Err(files.damaged(&path::join(name, TREE_METADATA), HALF_COPIED));
        }
    }
    if !names.has(STEP_METADATA) && had_step_metadata(names, &folders, writer) {
        return Err(files.damaged(STEP_METADATA, HALF_COPIED));
    }
    Ok(folders)
}

/// Whether a step was saved with the file that lists its items, and may have had more than these.
fn had_step_metadata(names: &Listing, folders: &[(&str, Listing)], writer: Writer) -> bool {
    // The versions that wrote no such file had a msgpack file in every tree.
    let is_recent_item = |inner: &Listing| {
        inner.has(TREE_METADATA) && !inner.has(AGGREGATE) && !inner.has(STEP_METADATA)
    };
    let has_recent_item =
        folders.iter().any(|(name, inner)| *name != ONLY_ITEM && is_recent_item(inner));
    writer == Writer::Shardkeep || names.has(V1_MARKER) || has_recent_item
}

/// Fails if all that has arrived of a tree, or of a step, is a database. That would otherwise open
/// as plain zarr arrays, under other names and without the other leaves.
pub(super) fn refuse_bare_database(files: &ReadFolder, names: &Listing) -> Result<()> {
    let check = |folder: &str, names: &Listing| -> Result<()> {
        if !names.has(MANIFEST) || holds_tree(files, folder, names)? {
            return Ok(());
        }
        let manifest = files.decode(&path::join(folder, MANIFEST), Manifest::decode)?;
        let limits = manifest.map(|found| {
            (found.config.max_inline_value_bytes, found.config.max_decoded_node_bytes)
        });
        if limits == Some(DATABASE_LIMITS) {
            let why = "is missing from this tree of Orbax's, which may be half copied";
            return Err(files.damaged(&path::join(folder, TREE_METADATA), why));
        }
        Ok(())
    };
    // Whoever opens one process's part of a database asks for just that.
    if files.location().contains("/ocdbt.process_") {
        return Ok(());
    }
    check("", names)?;
    let is_zarr = ["zarr.json", ".zarray", ".zgroup", MANIFEST].iter().any(|name| names.has(name));
    if is_zarr || names.0.len() > MOST_SEARCHED {
        return Ok(());
    }
    for name in names.visible().filter(|name| super::step::step_number(name).is_none()) {
        check(name, &files.listing(name)?.unwrap_or_default())?;
    }
    Ok(())
}
