//! Deletes and moves the folders of steps for Orbax's managers. After a kill, a step is either
//! whole or no longer listed, and a clean-up can finish the job.
//!
//! A deletion first puts a tombstone in the step, which lists the entries that go. Then it looks for
//! readers' holds. If all entries go, and folders can be renamed, the folder gets a name that ends
//! as the tombstone's does. Otherwise the files go one by one, from the one that commits the step to
//! the tombstone.

use shardkeep_format::json;
use shardkeep_format::native::{ROOT, SideFile};
use shardkeep_format::orbax::{COMMIT_MARKER, STEP_METADATA, TOMBSTONE};

use crate::commit::delete::delete_any;
use crate::commit::hold::has_live_hold;
use crate::error::if_there;
use crate::folder::{Folder, Inventory, ListedFile, Listing, TemporaryName, is_native_file};
use crate::formats::orbax::ownership::users_entries;
use crate::formats::state::is_half_deleted;
use crate::runtime::Location;
use crate::{Error, Result};

/// Why a step is deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// A policy has let it go. It stays if a reader holds it.
    Retention,
    /// The user has named it.
    Request,
}

/// A name in a folder.
#[derive(Clone)]
pub struct NamedFolder {
    pub parent: Folder,
    pub name: String,
}

impl NamedFolder {
    pub fn at(location: &Location) -> Result<Self> {
        let (parent, name) = location.split_step()?;
        Ok(Self { parent: parent.folder()?, name })
    }

    pub(crate) fn store(&self) -> Folder {
        self.parent.child(&self.name)
    }

    fn is_link(&self) -> bool {
        self.parent.is_link(&self.name)
    }
}

/// Deletes what saves wrote in a step's folder, and the folder unless users' files remain. Of a link
/// to a step, only the link goes. A step that is not there is no error.
///
/// Returns the bytes in the files, or `None` if retention must leave the step.
pub fn delete_step_folder(step: NamedFolder, cause: Cause) -> Result<Option<u64>> {
    if TemporaryName::is_unfinished(&step.name) || step.is_link() {
        return delete_folder(step).map(Some);
    }
    let store = step.store();
    let inside = Listing(store.names()?);
    if inside.0.is_empty() {
        return Ok(Some(0));
    }
    let doomed = doomed_entries(&store, &inside)?;
    if doomed.is_empty() && !inside.has(TOMBSTONE) {
        return match cause {
            Cause::Retention => Ok(None),
            Cause::Request => Err(Error::unsupported(format!(
                "{store} was saved by neither Orbax nor Shardkeep, so it is not deleted. Remove it \
                 yourself."
            ))),
        };
    }
    if !is_half_deleted(&inside) && !condemn(&store, &doomed, cause)? {
        return Ok(None);
    }
    let takes_all = inside.0.iter().all(|name| name == TOMBSTONE || doomed.contains(name));
    if takes_all && let Some(bytes) = delete_by_rename(&step)? {
        return Ok(Some(bytes));
    }
    delete_in_place(&store, doomed).map(Some)
}

/// Deletes a folder with all that is in it, or of a link only the link. Returns the bytes in its
/// files, or zero if there are links among them, which cannot be counted.
pub fn delete_folder(folder: NamedFolder) -> Result<u64> {
    if folder.is_link() {
        folder.parent.remove(&folder.name)?;
        return folder.parent.sync().map(|()| 0);
    }
    delete_by_rename(&folder)?.map_or_else(|| empty_folder(&folder.store()), Ok)
}

/// As [`delete_folder`], without a rename. Each checkpoint under the folder goes as a step does.
pub fn empty_folder(folder: &Folder) -> Result<u64> {
    let inventory = Inventory::list(folder)?;
    let is_top_of_checkpoint = |name: &str| name == ROOT || name == STEP_METADATA;
    if !inventory.files.iter().any(|file| is_top_of_checkpoint(&file.name)) {
        let tops = inventory.files.iter().filter_map(|file| file.name.rsplit_once('/'));
        let mut tops: Vec<_> = tops.filter(|(_, name)| is_top_of_checkpoint(name)).collect();
        // A step comes before its items.
        tops.sort_unstable();
        for inner in tops.into_iter().map(|(inner, _)| folder.child(inner)) {
            delete_in_place(&inner, inner.names()?)?;
        }
    }
    delete_in_place(folder, folder.names()?).map(|_| inventory.bytes() as u64)
}

/// Moves a step, with users' files, to `target` in place of what is there. Returns whether it did.
pub fn move_folder(step: NamedFolder, target: NamedFolder, cause: Cause) -> Result<bool> {
    let store = step.store();
    let inside = store.names()?;
    if inside.is_empty() {
        return Ok(true);
    }
    if cause == Cause::Retention && has_live_hold(&store)? {
        return Ok(false);
    }
    delete_folder(target.clone())?;
    // A tombstone would unlist a step that has no marker, and after a kill it would be deleted.
    let is_marked = inside.iter().any(|name| name == COMMIT_MARKER || name == ROOT);
    let is_condemned = is_marked && !step.is_link();
    if is_condemned && !condemn(&store, &inside, cause)? {
        return Ok(false);
    }
    let run = &step.parent;
    let trash = &target.parent;
    trash.create()?;
    if run.rename(&step.name, trash, &target.name).is_err() {
        store.copy_to(&target.store())?;
        return delete_folder(step).map(|_| true);
    }
    trash.sync().and_then(|()| run.sync())?;
    if is_condemned {
        target.store().remove(TOMBSTONE)?;
    }
    Ok(true)
}

/// Copies a step to `target`, in place of what is there. The bytes are shared if storage can do so.
pub fn copy_folder(step: NamedFolder, target: NamedFolder) -> Result<()> {
    delete_folder(target.clone())?;
    step.store().copy_to(&target.store())
}

/// The files that [`finish_deletion`] removes.
pub(super) fn half_deleted_files(step: &Folder, inside: &Listing) -> Result<Vec<ListedFile>> {
    let mut entries = doomed_entries(step, inside)?;
    entries.push(TOMBSTONE.to_owned());
    Ok(step.walk_only(entries).unwrap_or_default().files)
}

/// Ends the killed deletion of a step, unless it has been saved again since.
pub(super) fn finish_deletion(step: &Folder) -> Result<()> {
    let inside = Listing(step.names()?);
    if is_half_deleted(&inside) {
        delete_in_place(step, doomed_entries(step, &inside)?)?;
    }
    Ok(())
}

/// The entries of a step that its deletion removes, the tombstone aside.
fn doomed_entries(step: &Folder, inside: &Listing) -> Result<Vec<String>> {
    // The metadata that tells users' files from the step's may be gone by now.
    let tombstone = if is_half_deleted(inside) { step.read(TOMBSTONE)? } else { None };
    let listed = tombstone.and_then(|bytes| json::parse::<Vec<String>>(&bytes).ok());
    let mut doomed = inside.0.clone();
    match listed {
        Some(listed) => doomed.retain(|name| listed.contains(name)),
        None => {
            let users = users_entries(step, inside)?;
            doomed.retain(|name| !users.contains(name));
        }
    }
    doomed.retain(|name| name != TOMBSTONE);
    Ok(doomed)
}

/// Puts the tombstone, unless a reader holds the step against retention. Returns whether the step
/// may go. A reader puts its hold and then looks for a tombstone, so at least one sees the other.
fn condemn(step: &Folder, doomed: &[String], cause: Cause) -> Result<bool> {
    let must_stay = || Ok::<_, Error>(cause == Cause::Retention && has_live_hold(step)?);
    if must_stay()? {
        return Ok(false);
    }
    match step.put_tombstone(doomed) {
        // Deleting is how a full disk gets room again, and a rename needs no tombstone.
        Err(error) if error.is_storage_full() => {}
        result => result?,
    }
    if must_stay()? {
        return step.remove(TOMBSTONE).map(|()| false);
    }
    Ok(true)
}

/// `None` if the storage cannot rename the folder, as buckets and mounts of them cannot.
fn delete_by_rename(folder: &NamedFolder) -> Result<Option<u64>> {
    let NamedFolder { parent, name } = folder;
    if !parent.can_rename() {
        return Ok(None);
    }
    let hidden = if TemporaryName::Deleted.strip(name).is_some() {
        name.clone()
    } else {
        TemporaryName::Deleted.of(name)
    };
    let remove = || {
        let bytes = Inventory::list(&parent.child(&hidden)).unwrap_or_default().bytes() as u64;
        parent.remove_tree(&hidden).map(|()| bytes)
    };
    let left_before = remove()?;
    match if_there(parent.rename(name, parent, &hidden)) {
        Ok(None) => Ok(Some(left_before)),
        Ok(Some(())) => {
            parent.sync()?;
            remove().map(Some)
        }
        Err(_) => Ok(None),
    }
}

/// Removes these entries of a step, and its folder if that is then empty. Returns their bytes.
fn delete_in_place(step: &Folder, mut doomed: Vec<String>) -> Result<u64> {
    let inside = Listing(step.names()?);
    if inside.0.is_empty() {
        return Ok(0);
    }
    doomed.retain(|name| name != TOMBSTONE);
    if !inside.has(TOMBSTONE) {
        step.put_tombstone(&doomed)?;
    }
    step.sync()?;
    let inventory = match Inventory::list_only(step, doomed.clone()) {
        // An item has links, which only the removal of its whole folder can deal with.
        Err(Error::Unsupported(_)) if step.can_rename() => None,
        listed => Some(listed?),
    };
    if inside.0.iter().any(|name| is_native_file(name)) {
        delete_any(step)?;
    }
    match &inventory {
        Some(inventory) => inventory.remove_contents(step)?,
        None => {
            step.remove(COMMIT_MARKER).and_then(|()| step.sync())?;
            for name in &doomed {
                step.remove_tree(name)?;
            }
        }
    }
    // Readers may have put holds since the entries were chosen.
    let mut last: Vec<_> =
        inside.0.into_iter().filter(|it| SideFile::parse(it).is_some()).collect();
    last.push(TOMBSTONE.to_owned());
    step.remove_all(&last)?;
    let _ = step.remove_empty();
    Ok(inventory.map_or(0, |inventory| inventory.bytes() as u64))
}
