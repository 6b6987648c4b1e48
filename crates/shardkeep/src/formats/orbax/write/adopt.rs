//! Gives a checkpoint that Orbax itself has finished the checksums and the commit of our own saves.
//!
//! Orbax syncs nothing, and deletes a checkpoint before it writes the one that replaces it. So it is
//! made to finish its folder beside the real place, and a [`Temporary`] or a [`Draft`] does the rest.

use shardkeep_format::Hash;
use shardkeep_format::native::{Owner, SaveId};
use shardkeep_format::orbax::encode::StepFields;
use shardkeep_format::orbax::{
    ARRAY_METADATA, COMMIT_MARKER, Checksums, STEP_METADATA, STRINGS, StepMetadata, TEMPORARY,
    TREE_METADATA,
};

use super::backup;
use super::content::{Replace, content_of, is_data_file};
use super::draft::{Draft, Placement};
use super::files::{check_name, hash_small_files, put_file};
use super::temporary::Temporary;
use crate::commit::owner;
use crate::folder::{Folder, TemporaryName};
use crate::runtime::{Location, Monitor};
use crate::{Error, Result};

/// A staged step has an id of at most this. The drafts of our own saves have ids of 128 random bits.
const LAST_STAGED_ID: u128 = u64::MAX as u128;

/// Where Orbax is to finish the checkpoint `name`. No two saves get the same name.
pub fn staged_orbax_name(name: &str, replaces: bool) -> Result<String> {
    let id = SaveId(Hash(owner::random()? & LAST_STAGED_ID));
    let draft = TemporaryName::Draft(id, owner::this_process());
    Ok(if replaces { draft.hidden(name) } else { draft.of(name) })
}

/// The folders beside `target` that were staged for it under a `failed` name, or by a dead process.
pub fn abandoned_orbax_steps(target: &Location, failed: &[String]) -> Result<Vec<String>> {
    let Some((parent, name)) = target.split() else { return Ok(Vec::new()) };
    let parent = parent.folder()?;
    let is_abandoned = |entry: &String| {
        staging_of(entry, &name).is_some_and(|(staged, owner)| {
            let has_failed = failed.iter().any(|name| name == staged);
            has_failed || owner::has_ended(owner) || is_silent(&parent, entry)
        })
    };
    Ok(parent.names()?.into_iter().filter(is_abandoned).collect())
}

/// The staged name that `entry` begins with and its process, if it was staged for `name`.
fn staging_of<'a>(entry: &'a str, name: &str) -> Option<(&'a str, Owner)> {
    let parse = |staged: &'a str| match TemporaryName::parse(staged)? {
        (target, TemporaryName::Draft(SaveId(Hash(id)), owner)) if target == name => {
            (id <= LAST_STAGED_ID).then_some((staged, owner))
        }
        _ => None,
    };
    // While Orbax writes, the name has Orbax's own ending too.
    parse(entry).or_else(|| parse(entry.rsplit_once(TEMPORARY)?.0))
}

/// Whether nothing in the folder `entry` has changed for so long that nobody is working on it.
fn is_silent(parent: &Folder, entry: &str) -> bool {
    let folder = parent.child(entry);
    match folder.walk() {
        Ok(found) if found.files.is_empty() => owner::is_silent(parent, entry),
        Ok(found) => found.files.iter().all(|file| owner::is_silent(&folder, &file.name)),
        Err(_) => false,
    }
}

/// Lists the hashes of a step's small files in its markers, and makes all of it durable.
pub fn seal_orbax_step(step: &Folder) -> Result<()> {
    let mut checksums = mark_items(step)?;
    if let Some(metadata) = step.read(STEP_METADATA)? {
        checksums.add(STEP_METADATA, &metadata);
    }
    step.sync_tree()?;
    put_file(step, COMMIT_MARKER, &checksums.encode())
}

/// Seals the step at `staged`, which lies beside its place, and commits it there.
pub fn adopt_orbax_step(
    staged: &Location,
    placement: &Placement,
    notes: StepFields,
    replace: Replace,
) -> Result<()> {
    let Placement::Beside(parent, name) = placement else {
        return copy_into_place(&staged.folder()?, placement, notes, replace);
    };
    let (_, staged) = staged.split().ok_or(Error::Cancelled)?;
    seal_orbax_step(&parent.child(&staged))?;
    let temporary = Temporary::new(parent.clone(), name, replace, &notes)?;
    parent.rename(&staged, parent, &temporary.name())?;
    temporary.commit().inspect_err(|_| temporary.discard())
}

/// Where folders cannot be renamed. The caller removes `staged` afterwards.
fn copy_into_place(
    staged: &Folder,
    placement: &Placement,
    notes: StepFields,
    replace: Replace,
) -> Result<()> {
    let checksums = mark_items(staged)?;
    let names = content_of(staged)?.into_iter().map(|(name, _)| name);
    let names = names.filter(|name| name != STEP_METADATA && name != COMMIT_MARKER);
    let (data, named): (Vec<_>, Vec<_>) =
        names.map(|name| (name.clone(), name)).partition(|(name, _)| is_data_file(name));
    let mut draft = Draft::begin(placement, notes, replace)?.ok_or(Error::Cancelled)?;
    let mut copy = || {
        backup::copy_all(staged, draft.folder(), &data)?;
        draft.open()?;
        backup::copy_all(staged, draft.folder(), &named)?;
        draft.folder().sync_tree()
    };
    if let Err(error) = copy() {
        draft.abort();
        return Err(error);
    }
    draft.commit(checksums, &Monitor::default()).map(drop)
}

/// Gives each item its marker. Returns the hashes of the step's own files, if it is itself an item.
fn mark_items(step: &Folder) -> Result<Checksums> {
    let metadata = step.read(STEP_METADATA)?.unwrap_or_default();
    let items = StepMetadata::decode(&metadata).unwrap_or_default().items;
    if items.is_empty() {
        return hash_item(step);
    }
    for name in items.keys().filter(|name| check_name(name).is_ok()) {
        let item = step.child(name);
        item.create()?;
        put_file(&item, COMMIT_MARKER, &hash_item(&item)?.encode())?;
    }
    Ok(Checksums::default())
}

/// For a tree, the same files as [`write_description`](super::outline::Outline::write_description).
fn hash_item(item: &Folder) -> Result<Checksums> {
    if !item.has(TREE_METADATA)? {
        return hash_small_files(item);
    }
    let mut checksums = Checksums::default();
    for name in [STRINGS, &format!("{ARRAY_METADATA}/process_0"), TREE_METADATA] {
        if let Some(contents) = item.read(name)? {
            checksums.add(name, &contents);
        }
    }
    Ok(checksums)
}
