//! Makes what has been written appear: for one process, or by one process for many.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use shardkeep_array::Buffer;
use shardkeep_format::Hash;
use shardkeep_format::ocdbt::{Config, Reference, Value};
use shardkeep_store::Store;

use super::{Export, Shelf};
use crate::error::During;
use crate::formats::ocdbt::write::Database;
use crate::{Error, Result};

/// What one process has put into a database's data files.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Written {
    files: Vec<String>,
    /// Each key, a position in `files`, and the bytes there.
    values: Vec<(String, usize, Range<u64>)>,
    /// Set once another process may have published them.
    #[serde(skip)]
    is_handed_over: bool,
}

impl Written {
    pub fn add(&mut self, key: String, file: &str, range: Range<u64>) {
        let number = self.files.iter().rposition(|known| known == file).unwrap_or_else(|| {
            self.files.push(file.into());
            self.files.len() - 1
        });
        self.values.push((key, number, range));
    }

    fn add_to(&self, database: &mut Database) {
        let files: Vec<Arc<str>> = self.files.iter().map(|file| file[..].into()).collect();
        database.values.extend(self.values.iter().map(|(key, file, range)| {
            let (file, offset, length) =
                (Arc::clone(&files[*file]), range.start, range.end - range.start);
            (key.clone().into_bytes(), Value::Stored(Reference { file, base: 0, offset, length }))
        }));
    }
}

impl Drop for Shelf {
    fn drop(&mut self) {
        let written = self.written.get_mut();
        for file in written.files.iter().filter(|_| !written.is_handed_over) {
            let _ = self.store.remove(file);
        }
    }
}

impl Shelf {
    pub(super) fn in_folder<T>(&self, folder: &str, action: impl FnOnce(&dyn Store) -> T) -> T {
        if folder.is_empty() { action(&*self.store) } else { action(&*self.store.child(folder)) }
    }
}

impl Export {
    /// Ends and publishes the work of a process that writes by itself.
    pub fn commit(&self) -> Result<()> {
        self.publish(&[self.finish()?]).map(drop)
    }

    /// Makes all chunks durable, and returns this process's share for [`publish`](Self::publish).
    pub fn finish(&self) -> Result<Vec<u8>> {
        self.clear_desks()?;
        let of_shelf = |(number, shelf): (usize, &Shelf)| {
            std::mem::take(&mut *shelf.folders.lock())
                .into_iter()
                .map(move |folder| (number, folder))
        };
        let folders: Vec<_> = self.shelves.iter().enumerate().flat_map(of_shelf).collect();
        self.each(&folders, |(number, folder)| {
            let shelf = &self.shelves[*number];
            shelf.in_folder(folder, |store| store.sync_folder()).during(
                "sync",
                &*shelf.store,
                folder,
            )
        })?;
        let mut written: Vec<_> =
            self.databases().map(|s| (self.identity(s), s.written.lock())).collect();
        written.iter_mut().for_each(|(_, written)| written.is_handed_over = true);
        let share: Vec<_> =
            written.iter().map(|(identity, written)| (identity, &**written)).collect();
        serde_json::to_vec(&share).map_err(|error| Error::resources(error.into()))
    }

    /// Publishes this process's arrays, given the `shares` of all processes by rank.
    ///
    /// A share is left out if it is for other arrays, or if its files are not to be seen here, as
    /// when each host has a disk of its own. Returns a list of those for [`publish_rest`](Self::publish_rest).
    pub fn publish(&self, shares: &[impl AsRef<[u8]>]) -> Result<Vec<u8>> {
        let databases: Vec<_> =
            self.databases().map(|shelf| (self.identity(shelf), shelf)).collect();
        let mut parts = Vec::new();
        for (rank, share) in shares.iter().enumerate() {
            let share: Vec<(String, Written)> = decode(share.as_ref())?;
            for (identity, written) in share {
                let shelf = databases.iter().find(|(ours, _)| *ours == identity).map(|pair| pair.1);
                parts.push((rank, identity, written, shelf, AtomicBool::new(shelf.is_some())));
            }
        }
        self.each(&parts, |(rank, _, written, shelf, is_here)| {
            if let (1.., Some(shelf), Some(file)) = (rank, shelf, written.files.first()) {
                match shelf.store.open(file) {
                    Err(error) if error.kind() == ErrorKind::NotFound => {
                        is_here.store(false, Relaxed)
                    }
                    result => drop(result.during("open", &*shelf.store, file)?),
                }
            }
            Ok(())
        })?;
        let (here, rest): (Vec<_>, Vec<_>) = parts.iter().partition(|part| part.4.load(Relaxed));
        self.each(&self.shelves, |shelf| {
            let ours =
                here.iter().filter(|part| part.3.is_some_and(|other| std::ptr::eq(other, shelf)));
            self.publish_shelf(shelf, &ours.map(|part| &part.2).collect::<Vec<_>>())
        })?;
        let rest: Vec<_> = rest.iter().map(|(rank, identity, ..)| (rank, identity)).collect();
        serde_json::to_vec(&rest).map_err(|error| Error::resources(error.into()))
    }

    /// In the other processes, publishes what [`publish`](Self::publish) could not.
    pub fn publish_rest(&self, rest: &[u8], rank: usize) -> Result<()> {
        let rest: Vec<(usize, String)> = decode(rest)?;
        self.each(&self.shelves, |shelf| {
            if shelf.config.is_some() && !rest.contains(&(rank, self.identity(shelf))) {
                return Ok(());
            }
            self.publish_shelf(shelf, &[&shelf.written.lock()])
        })
    }

    fn databases(&self) -> impl Iterator<Item = &Shelf> {
        self.shelves.iter().filter(|shelf| shelf.config.is_some())
    }

    /// The same in processes that write the same arrays to the same place.
    fn identity(&self, shelf: &Shelf) -> String {
        let arrays = shelf.arrays.iter().map(|&array| &self.arrays[array].given);
        let arrays: Vec<_> = arrays.map(|array| (&array.place.prefix, &array.document)).collect();
        Hash::of(format!("{:?}", (shelf.store.location(), arrays)).as_bytes()).to_string()
    }

    fn publish_shelf(&self, shelf: &Shelf, written: &[&Written]) -> Result<()> {
        match &shelf.config {
            Some(config) => self.publish_database(shelf, config, written),
            None => self.publish_folder(shelf),
        }
    }

    fn publish_database(&self, shelf: &Shelf, config: &Config, written: &[&Written]) -> Result<()> {
        loop {
            let mut database = Database::open(shelf.files())?;
            for array in self.undescribed(shelf, &database)? {
                if array.given.with_document {
                    let key = array.key(array.metadata.version.file()).into_bytes();
                    database.values.insert(key, Value::Bytes(array.given.document.clone().into()));
                }
            }
            written.iter().for_each(|written| written.add_to(&mut database));
            self.monitor.check()?;
            if database.commit(config)? {
                return Ok(());
            }
        }
    }

    fn publish_folder(&self, shelf: &Shelf) -> Result<()> {
        let (array, store) = (&self.arrays[shelf.arrays[0]].given, &*shelf.store);
        if !array.with_document || self.is_described(shelf)? {
            return Ok(());
        }
        let name = array.version.file();
        store.create_folder().during("create", store, "")?;
        match put_whole(store, name, array.document.as_bytes()) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                self.is_described(shelf).map(drop)?
            }
            result => result.during("write", store, name)?,
        }
        store.sync_folder().during("sync", store, "")
    }
}

/// Makes a new small file appear all at once.
fn put_whole(store: &dyn Store, name: &str, bytes: &[u8]) -> io::Result<()> {
    let file = store.stage(name, bytes.len() as u64, false)?;
    let mut padded = Buffer::paged(bytes.len().next_multiple_of(file.alignment()))?;
    padded[..bytes.len()].copy_from_slice(bytes);
    file.append(&padded)?;
    file.finish(bytes.len() as u64)
}

fn decode<'a, T: Deserialize<'a>>(message: &'a [u8]) -> Result<T> {
    serde_json::from_slice(message)
        .map_err(|_| Error::Mismatch("processes run different versions of Shardkeep".into()))
}
