//! Copies and moves the folder of a checkpoint of any format, so that a part of it never passes
//! for the whole.

mod checkpoint;
mod inventory;
mod shared;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub use checkpoint::{Copied, Copier};
pub use inventory::{Inventory, ListedFile, is_commit_marker};
use shardkeep_store::Store;

use crate::Result;
use crate::error::During;
pub use crate::runtime::Transfer;
use crate::runtime::{Monitor, map_in_parallel};

/// Each holds the buffers of one file.
const MOST_THREADS: usize = 16;

/// Moves a folder within an object store, which cannot rename. The server copies every file before
/// any is removed.
pub fn relocate(from: &dyn Store, to: &dyn Store) -> Result<()> {
    let inventory = Inventory::list(from)?;
    let copy =
        |file: &ListedFile| to.link(&file.name, from, &file.name).during("copy", from, &file.name);
    write_in_order(&inventory, to, to.tuning().in_flight, copy)?;
    inventory.remove(from)?;
    // A server with real folders would go on listing them, so that the path would look taken.
    let depth = |name: &String| name.matches('/').count();
    for level in inventory.folders.chunk_by(|a, b| depth(a) == depth(b)).rev() {
        let _ = from.remove_all(level);
    }
    Ok(())
}

/// Copies a folder. Where the storage can, the copies share the bytes of their originals.
pub(crate) fn duplicate(from: &dyn Store, to: &dyn Store) -> Result<()> {
    let transfer = Transfer { from, to, monitor: &Monitor::default() };
    let copy = |file: &ListedFile| transfer.link_or_copy(&file.name, &file.name);
    to.restrict_like(from, "").during("look at", from, "")?;
    write_in_order(&Inventory::list(from)?.without_holds(), to, transfer.threads(), copy)
}

/// Has `write` make the files in `to`, rank by rank. Each rank is durable before the next begins.
fn write_in_order(
    inventory: &Inventory,
    to: &dyn Store,
    threads: usize,
    write: impl Fn(&ListedFile) -> Result<()> + Sync,
) -> Result<()> {
    let inner: Vec<_> = inventory.folders.iter().map(|name| to.child(name)).collect();
    let folders = || [to].into_iter().chain(inner.iter().map(|folder| &**folder));
    for folder in folders() {
        folder.create_folder().during("create", folder, "")?;
    }
    for rank in inventory.ranks() {
        map_in_parallel(rank, threads, &write)?;
        for folder in folders() {
            folder.sync_folder().during("sync", folder, "")?;
        }
    }
    Ok(())
}

impl Transfer<'_> {
    /// Reads each file back before a later rank begins. Files that are there already, with the right
    /// bytes, are not written again.
    pub fn copy(&self, inventory: &Inventory) -> Result<()> {
        write_in_order(inventory, self.to, self.threads(), |ListedFile { name, .. }| {
            if self.has_arrived(name, name)? { Ok(()) } else { self.copy_file(name, name) }
        })
    }

    /// Whether the target has all these files, with the same bytes.
    pub fn is_done(&self, inventory: &Inventory) -> Result<bool> {
        let is_done = AtomicBool::new(true);
        map_in_parallel(&inventory.files, self.threads(), |file| {
            if is_done.load(Relaxed) && !self.has_arrived(&file.name, &file.name)? {
                is_done.store(false, Relaxed);
            }
            Ok(())
        })?;
        Ok(is_done.into_inner())
    }

    fn threads(&self) -> usize {
        self.from.tuning().in_flight.max(self.to.tuning().in_flight).min(MOST_THREADS)
    }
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
        relocate(&from, &to).unwrap();
        let files = |store: &FaultyStore, call| -> Vec<_> {
            let is_wanted = |done: &Operation| done.call == call && order.contains(&&*done.file);
            store.log().into_iter().filter(is_wanted).map(|done| done.file).collect()
        };
        assert_eq!(files(&to, "link"), order);
        assert!(files(&from, "remove").iter().rev().eq(order));
        assert!(!old.exists() && order.iter().all(|name| new.join(name).is_file()));
    }
}
