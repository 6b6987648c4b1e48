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
use crate::commit::debris::best_effort;
use crate::commit::owner;
use crate::folder::{Folder, TemporaryName};
use crate::runtime::{Location, Monitor};
use crate::{Error, Result};

/// Tells a staged step from the drafts of our own saves, whose ids are random.
const STAGED: SaveId = SaveId(Hash(0));

/// Where Orbax is to finish the checkpoint `name`. Another job that saves there gets another name.
pub fn staged_orbax_name(name: &str) -> String {
    TemporaryName::Draft(STAGED, owner::this_process()).of(name)
}

/// Removes what processes that have died had staged for `target`.
pub fn clear_staged_orbax_steps(target: &Location) -> Result<()> {
    let Some((parent, name)) = target.split() else { return Ok(()) };
    let parent = parent.folder()?;
    for entry in parent.names()? {
        let is_silent = || owner::is_silent(&parent.child(&entry), STEP_METADATA);
        if stager(&entry, &name).is_some_and(|owner| owner::has_ended(owner) || is_silent()) {
            best_effort(parent.remove_tree(&entry));
        }
    }
    Ok(())
}

/// The process that staged `entry` for the checkpoint `name`, if one did.
fn stager(entry: &str, name: &str) -> Option<Owner> {
    let owner_of = |staged: &str| match TemporaryName::parse(staged)? {
        (target, TemporaryName::Draft(id, owner)) if (target, id) == (name, STAGED) => Some(owner),
        _ => None,
    };
    // While Orbax writes, the name has Orbax's own ending too.
    owner_of(entry).or_else(|| owner_of(entry.rsplit_once(TEMPORARY)?.0))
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
