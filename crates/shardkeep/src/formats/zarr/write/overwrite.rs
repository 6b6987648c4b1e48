//! Replaces arrays in folders, so that old and new chunks are never read as one array.
//!
//! Chunks have fixed names, so they cannot change all at once. But an array is only read where its
//! metadata is, and our reader looks for that in the array's folder and then in [`STAGING`]:
//!
//! 1. Each process writes its chunks to `STAGING`. The old array is untouched.
//! 2. The metadata moves to `STAGING`. This is the commit.
//! 3. Each process links or copies its chunks to their places.
//! 4. The metadata moves back, and `STAGING` goes.
//!
//! After a kill between 2 and 4 the array lies in `STAGING`, so the next write goes straight to the
//! array's own folder.

use std::io::ErrorKind;

use shardkeep_array::Buffer;
use shardkeep_format::{ocdbt, path};
use shardkeep_store::{IfExists, Stop};

use super::chunks::PendingChunk;
use super::{Export, KvStore, PlannedArray};
use crate::Result;
use crate::commit::debris::best_effort;
use crate::error::{During, if_there};
use crate::folder::Folder;
use crate::formats::ocdbt::write::Database;
use crate::formats::zarr::STAGING;

/// One of the two places for an array's files.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Side {
    /// The array's own folder, where other libraries look.
    #[default]
    Main,
    Staging,
}

impl Side {
    /// The path of one of the array's files on this side.
    pub fn path(self, name: &str) -> String {
        match self {
            Self::Main => name.into(),
            Self::Staging => path::join(STAGING, name),
        }
    }
}

impl KvStore {
    /// The side with an old array that the commit must withdraw.
    fn outdated_side(&self) -> Option<Side> {
        self.old_side.filter(|&side| side != self.new_side)
    }

    /// Makes the new files no more open to other accounts than the old array on `side` is.
    pub(super) fn keep_private(&self, array: &PlannedArray, side: Side) -> Result<()> {
        let name = match self.config {
            Some(_) => ocdbt::MANIFEST.into(),
            None => side.path(array.metadata.version.file()),
        };
        self.store.restrict_like(&self.store, &name)
    }

    /// Removes the array's document from one side, durably.
    fn withdraw(&self, array: &PlannedArray, side: Side) -> Result<()> {
        let name = side.path(array.metadata.version.file());
        self.store.remove(&name)?;
        self.sync_side(side)
    }

    pub(super) fn sync_side(&self, side: Side) -> Result<()> {
        let folder = if side == Side::Staging { STAGING } else { "" };
        if_there(self.in_folder(folder, Folder::sync)).map(drop)
    }

    /// Removes the chunks of this process from `STAGING`.
    pub(super) fn remove_staged_chunks(&self) -> Result<()> {
        let names: Vec<_> = self.chunks.lock().iter().map(|key| Side::Staging.path(key)).collect();
        self.store.remove_all(&names)
    }
}

impl Export {
    /// The side of a folder that holds an array now, and that array's document.
    pub(super) fn find_old_array(&self, kvstore: &KvStore) -> Result<Option<(Side, Vec<u8>)>> {
        let name = self.array_in(kvstore).metadata.version.file();
        for side in [Side::Main, Side::Staging] {
            if let Some(document) = kvstore.store.read(&side.path(name))? {
                return Ok(Some((side, document)));
            }
        }
        Ok(None)
    }

    /// Removes the documents that killed overwrites left in `STAGING`, whose chunks will now change.
    pub(super) fn clear_staging(&self) -> Result<()> {
        let staging = self.kvstores_where(|kvstore| kvstore.new_side == Side::Staging);
        self.each(&staging, |kvstore| kvstore.withdraw(self.array_in(kvstore), Side::Staging))
    }

    /// For a process that cannot commit together with the others: removes the old versions of its
    /// own `chunks`. If it then fails, readers find those absent, and not beside the others' new ones.
    pub(super) fn remove_old_chunks(&self, chunks: &[PendingChunk]) -> Result<()> {
        let mut keys = vec![Vec::new(); self.kvstores.len()];
        for chunk in chunks {
            let array = &self.arrays[chunk.array];
            keys[array.kvstore].push(array.key(&array.metadata.chunk_key(chunk.region.start())));
        }
        let mut places: Vec<_> = self.kvstores.iter().zip(keys).collect();
        places.retain(|(kvstore, _)| kvstore.old_side == Some(Side::Main));
        self.each(&places, |(kvstore, keys)| {
            let store = &kvstore.store;
            // The document may be that of another process's first write, with nothing to remove.
            let Some(config) = &kvstore.config else {
                for key in keys {
                    if store.has(key)? {
                        self.write_metadata(kvstore, Side::Main)?;
                        return store.remove_all(keys);
                    }
                }
                return Ok(());
            };
            let database = Database::open(&kvstore.store)?;
            if !keys.iter().any(|key| database.has(key)) {
                return Ok(());
            }
            Database::update(&kvstore.store, config, &self.monitor, |database| {
                keys.iter().for_each(|key| drop(database.values.remove(key.as_bytes())));
                self.add_metadata(kvstore, database)
            })
        })
    }

    /// Runs `publish`, which gives the new arrays their metadata, and withdraws the old arrays.
    pub(super) fn switch(&self, publish: impl FnOnce() -> Result<()>) -> Result<()> {
        let withdraw = || {
            self.each(&self.kvstores, |kvstore| match kvstore.outdated_side() {
                Some(side) if self.array_in(kvstore).given.with_document => {
                    kvstore.withdraw(self.array_in(kvstore), side)
                }
                _ => Ok(()),
            })
        };
        if self.kvstores.len() == 1 {
            // Either array can be read at every moment.
            publish().and_then(|()| withdraw())
        } else {
            // Some arrays are briefly missing, so that none is new while another is still old.
            withdraw().and_then(|()| publish())
        }
    }

    /// Brings the old arrays back after a [`switch`](Self::switch) that failed. No process may have
    /// begun to [`install`](Self::install).
    pub(super) fn switch_back(&self) {
        let replaced = self.kvstores_where(|kvstore| kvstore.outdated_side().is_some());
        let restore = |kvstore: &KvStore| {
            let array = self.array_in(kvstore);
            let store = &kvstore.store;
            let side = kvstore.old_side.unwrap_or_default();
            let name = side.path(array.metadata.version.file());
            store.write(&name, &array.document, IfExists::Replace)?;
            kvstore.sync_side(side)
        };
        let withdraw =
            |kvstore: &KvStore| kvstore.withdraw(self.array_in(kvstore), kvstore.new_side);
        best_effort(Stop::briefly(|| match replaced[..] {
            [only] => restore(only).and_then(|()| withdraw(only)),
            _ => {
                replaced.iter().copied().try_for_each(withdraw)?;
                replaced.iter().copied().try_for_each(restore)
            }
        }));
    }

    /// After the commit, puts this process's staged chunks where other libraries look for them.
    pub fn install(&self) -> Result<()> {
        let mut staged = Vec::new();
        for kvstore in self.kvstores_where(|kvstore| kvstore.new_side == Side::Staging) {
            staged.extend(kvstore.chunks.lock().iter().map(|key| (kvstore, key.clone())));
        }
        self.each(&staged, |(kvstore, key)| {
            kvstore.make_folder_of(key)?;
            install_chunk(&kvstore.store, key)
        })?;
        self.sync_folders()
    }

    /// Once all processes have [installed](Self::install) their chunks, ends the overwrite.
    pub fn conclude(&self) -> Result<()> {
        let has_staging = |kvstore: &KvStore| {
            kvstore.outdated_side().is_some() && self.array_in(kvstore).given.with_document
        };
        self.each(&self.kvstores_where(has_staging), |kvstore| {
            self.write_metadata(kvstore, Side::Main)?;
            best_effort(self.remove_staging(kvstore));
            Ok(())
        })
    }

    fn remove_staging(&self, kvstore: &KvStore) -> Result<()> {
        let array = self.array_in(kvstore);
        let store = &kvstore.store;
        kvstore.withdraw(array, Side::Staging)?;
        if store.can_rename() {
            return store.remove_tree(STAGING);
        }
        store.remove(&Side::Staging.path(array.metadata.version.attributes_file()))?;
        kvstore.remove_staged_chunks()
    }

    fn kvstores_where(&self, is_wanted: impl Fn(&KvStore) -> bool) -> Vec<&KvStore> {
        self.kvstores.iter().filter(|kvstore| is_wanted(kvstore)).collect()
    }
}

/// The staged chunk stays, since readers use it until all chunks are in place.
fn install_chunk(store: &Folder, key: &str) -> Result<()> {
    let staged = Side::Staging.path(key);
    let linked = match store.link(key, store, &staged) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            store.remove(key)?;
            store.link(key, store, &staged)
        }
        linked => linked,
    };
    if linked.is_ok() {
        return Ok(());
    }
    // Some mounts have no hard links, and S3 copies no object above 5 GB.
    let mut reader = store.open(&staged)?;
    let size = reader.size();
    let part = store.tuning().read_size;
    let mut writer = store.new_file(key, IfExists::Replace, size, part)?;
    let mut scratch = Buffer::default();
    for start in (0..size).step_by(part) {
        let bytes = reader.read(start..size.min(start + part as u64), &mut scratch);
        writer.write(bytes.during("read", store, &staged)?)?;
    }
    writer.finish().map(drop)
}
