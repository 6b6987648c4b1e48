//! Copies and moves the folder of a checkpoint of any format, so that a part of it never passes
//! for the whole.

use std::io::ErrorKind;

use shardkeep_format::orbax::TOMBSTONE;

use super::walk::Node;
use super::{Folder, Inventory, ListedFile, Transfer, is_native_file};
use crate::error::if_there;
use crate::runtime::Monitor;
use crate::{Error, Result};

impl Folder {
    /// Copies all but readers' holds. Where the storage can, the copies share their originals' bytes.
    pub(crate) fn copy_to(&self, to: &Self) -> Result<()> {
        let transfer = Transfer { from: self, to, monitor: &Monitor::default() };
        let copy = |file: &ListedFile| transfer.link_or_copy(&file.name, &file.name);
        to.restrict_like(self, "")?;
        Inventory::list(self)?.without_holds().write_in_order(to, transfer.threads(), copy)
    }

    /// Gives a file or a folder in this one a new name, durably, by the best means that the storage
    /// has. One that is not there is no error.
    pub(crate) fn move_entry(&self, name: &str, new_name: &str) -> Result<()> {
        if !self.can_rename() {
            return relocate(&self.child(name), &self.child(new_name));
        }
        match rename_in_parts(self, name, self, new_name) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            renamed => renamed.and_then(|()| self.sync()),
        }
    }

    /// Records which entries of a step are about to be removed, so that a clean-up can finish that.
    pub(crate) fn put_tombstone(&self, doomed: &[String]) -> Result<()> {
        let bytes = serde_json::to_vec(doomed).map_err(|error| Error::resources(error.into()))?;
        match self.put(TOMBSTONE, &bytes) {
            // It is that of a deletion that was killed while the step was whole.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                self.remove(TOMBSTONE).and_then(|()| self.put(TOMBSTONE, &bytes))
            }
            put => put,
        }
    }
}

/// Renames a file or a folder. Where folders cannot be renamed, as on gcsfuse, it moves their files
/// one by one. A step that a kill leaves half moved is damaged, and is set aside again.
fn rename_in_parts(from: &Folder, name: &str, to: &Folder, new_name: &str) -> Result<()> {
    let renamed = from.rename(name, to, new_name);
    if renamed.is_ok() || !matches!(from.describe(name), Ok(Node::FolderOrNothing)) {
        return renamed;
    }
    let old = from.child(name);
    let new = to.child(new_name);
    let entries = old.list()?;
    new.restrict_like(&old, "")?;
    new.create()?;
    for entry in entries {
        // The new folder goes again if nothing could be moved into it.
        rename_in_parts(&old, &entry, &new, &entry).inspect_err(|_| drop(new.remove_empty()))?;
    }
    // An empty folder that stays does not keep the step from being saved again.
    let _ = old.remove_empty();
    Ok(())
}

/// Moves a folder within an object store, which cannot rename. The server copies every file before
/// any is removed.
fn relocate(from: &Folder, to: &Folder) -> Result<()> {
    let mut inventory = Inventory::list(from)?;
    let copy = |file: &ListedFile| to.link(&file.name, from, &file.name);
    inventory.write_in_order(to, to.tuning().in_flight, copy)?;
    // What is left of a step in another format could pass for a whole one. Ours looks damaged.
    let is_native = inventory.files.iter().any(|file| is_native_file(&file.name));
    if !is_native && !inventory.files.is_empty() && !inventory.has(TOMBSTONE) {
        from.put_tombstone(&from.names()?)?;
    }
    inventory.files.retain(|file| file.name != TOMBSTONE);
    inventory.remove_contents(from)?;
    from.remove(TOMBSTONE)?;
    if_there(from.remove_empty())?;
    // A server with real folders would go on listing them, so that the path would look taken.
    let depth = |name: &String| name.matches('/').count();
    for level in inventory.folders.chunk_by(|a, b| depth(a) == depth(b)).rev() {
        let _ = from.remove_all(level);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use shardkeep_store::faulty::{FaultyStore, Operation, Outcome};
    use shardkeep_store::{Features, LocalStore};

    use super::*;

    #[test]
    fn a_moved_orbax_step_gets_its_marker_last_and_loses_it_first() {
        let order = ["item/d/data", "item/manifest.ocdbt", "item/_METADATA", "commit_success.txt"];
        let folder = tempfile::tempdir().unwrap();
        let [old, new] = ["old", "new"].map(|name| folder.path().join(name));
        fs::create_dir_all(old.join("item/d")).unwrap();
        order.iter().for_each(|name| fs::write(old.join(name), name).unwrap());
        let [from, to] = [&old, &new]
            .map(|path| LocalStore::new(path.clone(), Features::default()))
            .map(|store| FaultyStore::new(store, |_, _| Outcome::Succeed));
        relocate(&Folder::new(from.clone()), &Folder::new(to.clone())).unwrap();
        let files = |store: &FaultyStore, call| -> Vec<_> {
            let is_wanted = |done: &Operation| done.call == call && order.contains(&&*done.file);
            store.log().into_iter().filter(is_wanted).map(|done| done.file).collect()
        };
        assert_eq!(files(&to, "link"), order);
        assert!(files(&from, "remove").iter().rev().eq(order));
        assert!(!old.exists() && order.iter().all(|name| new.join(name).is_file()));
    }
}
