//! Writes, renames and removes what is in a folder. [`Store`] says what each call guarantees.

use std::fmt;
use std::io::{self, ErrorKind};
use std::ops::Deref;
use std::sync::Arc;

use shardkeep_store::{IfExists, RenameStore, Store, Writer};

use super::ReadFolder;
use crate::Result;
use crate::error::During;
use crate::runtime::Location;

/// A folder that can be written, and has all methods of a [`ReadFolder`] too.
#[derive(Clone)]
pub struct Folder {
    store: Arc<dyn Store>,
    read_only: ReadFolder,
}

impl Location {
    /// This location as a folder.
    pub fn folder(&self) -> Result<Folder> {
        self.store().map(Folder::shared)
    }
}

impl Deref for Folder {
    type Target = ReadFolder;

    fn deref(&self) -> &ReadFolder {
        &self.read_only
    }
}

impl fmt::Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.read_only.fmt(f)
    }
}

impl Folder {
    pub fn new(store: impl Store + 'static) -> Self {
        Self::shared(Arc::new(store))
    }

    fn shared(store: Arc<dyn Store>) -> Self {
        Self { read_only: ReadFolder::shared(store.clone()), store }
    }

    pub fn store(&self) -> &Arc<dyn Store> {
        &self.store
    }

    pub fn read_only(&self) -> ReadFolder {
        self.read_only.clone()
    }

    pub fn child(&self, name: &str) -> Self {
        Self::shared(self.store.child(name))
    }

    /// Creates the folder and its parents, durably. Returns whether it was missing.
    pub fn create(&self) -> Result<bool> {
        self.store.create_folder().during("create", self, "")
    }

    /// Makes the appearance and removal of files so far durable.
    pub fn sync(&self) -> Result<()> {
        self.store.sync_folder().during("sync", self, "")
    }

    /// Makes all files and folders under this one durable, whoever wrote them.
    pub fn sync_tree(&self) -> Result<()> {
        let synced = self.store.as_rename_store().map_or(Ok(()), RenameStore::sync_tree);
        synced.during("sync", self, "")
    }

    /// Keeps what this handle creates from now on as private as `name` in `model` is.
    pub fn restrict_like(&self, model: &ReadFolder, name: &str) -> Result<()> {
        self.store.restrict_like(&**model.store(), name).during("look at", model, name)
    }

    /// Creates a small file. Fails if it exists.
    pub fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.store.put(name, bytes).during("create", self, name)
    }

    /// Creates a large file that many threads extend at once.
    pub fn create_large(&self, name: &str, size_hint: u64) -> Result<Box<dyn Writer>> {
        self.store.create(name, size_hint).during("create", self, name)
    }

    /// Makes sure that an empty file of this name exists.
    pub fn mark(&self, name: &str) -> Result<()> {
        match self.put(name, &[]) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            result => result,
        }
    }

    /// Changes a small file if it holds `expected`, or for `None` is missing. Returns whether it did.
    pub fn swap(&self, name: &str, expected: Option<&[u8]>, bytes: &[u8]) -> Result<bool> {
        self.store.swap(name, expected, bytes).during("write", self, name)
    }

    /// Makes `name` share the contents of a file in `source`.
    pub fn link(&self, name: &str, source: &ReadFolder, source_name: &str) -> Result<()> {
        self.store.link(name, &**source.store(), source_name).during("copy", source, source_name)
    }

    pub fn create_marker(&self, marker: &str) -> Result<()> {
        self.store.create_marker(marker).during("create", self, marker)
    }

    /// Turns the file `marker` into `name` with these contents, all at once.
    pub fn publish(
        &self,
        marker: &str,
        name: &str,
        bytes: &[u8],
        if_exists: IfExists,
    ) -> Result<()> {
        self.store.publish(marker, name, bytes, if_exists).during("commit", self, name)
    }

    /// Removes `marker`, unless it is too late to keep it from becoming `name`. Returns whether it did.
    pub fn revoke(&self, marker: &str, name: &str) -> Result<bool> {
        self.store.revoke(marker, name).during("remove", self, marker)
    }

    /// Whether it is too late to [revoke](Self::revoke) `marker`.
    pub fn is_sealed(&self, marker: &str, name: &str) -> Result<bool> {
        self.store.is_sealed(marker, name).during("read", self, marker)
    }

    /// Removes a file. One that is already gone is no error.
    pub fn remove(&self, name: &str) -> Result<()> {
        self.store.remove(name).during("remove", self, name)
    }

    pub fn remove_all(&self, names: impl IntoIterator<Item = impl ToString>) -> Result<()> {
        let names: Vec<_> = names.into_iter().map(|name| name.to_string()).collect();
        self.store.remove_all(&names).during("remove files from", self, "")
    }

    /// Removes the folder itself. Fails if it holds anything.
    pub fn remove_empty(&self) -> Result<()> {
        self.store.remove_folder().during("remove", self, "")
    }

    /// Whether the storage has the calls below. Some mounts have them, and still refuse them.
    pub fn can_rename(&self) -> bool {
        self.store.as_rename_store().is_some()
    }

    fn renamer(&self) -> io::Result<&dyn RenameStore> {
        self.store.as_rename_store().ok_or(ErrorKind::Unsupported.into())
    }

    /// Renames a file or a folder in this one to `new_name` in `target`, which must be free.
    pub fn rename(&self, name: &str, target: &Self, new_name: &str) -> Result<()> {
        let renamed = target.renamer().and_then(|to| to.move_here(new_name, &*self.store, name));
        renamed.during("move", self, name)
    }

    /// Gives the finished folder `draft` its real name, which must be free.
    pub fn commit_folder(&self, draft: &str, name: &str) -> Result<()> {
        let renamed = self.renamer().and_then(|store| store.move_here(name, &*self.store, draft));
        renamed.during("commit", self, name)
    }

    /// As [`commit_folder`](Self::commit_folder), and the folder that has the name takes the draft's.
    pub fn exchange(&self, draft: &str, name: &str) -> Result<()> {
        self.renamer().and_then(|store| store.exchange(draft, name)).during("commit", self, name)
    }

    /// Removes a file, or a folder with all that it holds, in no particular order. It follows no link.
    pub fn remove_tree(&self, name: &str) -> Result<()> {
        self.renamer().and_then(|store| store.remove_tree(name)).during("remove", self, name)
    }
}
