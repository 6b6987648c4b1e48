//! Makes what has been written appear: for one process, or by one process for many.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shardkeep_format::Hash;
use shardkeep_format::ocdbt::{Config, Reference, Value};
use shardkeep_store::{IfExists, Stop};

use super::metadata::MetadataFile;
use super::overwrite::Side;
use super::{Export, KvStore};
use crate::commit::debris::best_effort;
use crate::error::if_there;
use crate::folder::Folder;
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

/// What one process has reported for one database.
struct Contribution {
    rank: usize,
    identity: String,
    written: Written,
}

impl Contribution {
    /// Whether process 0, which has the database in `store`, can see the data files.
    fn is_visible_in(&self, store: &Folder) -> Result<bool> {
        let Some(file) = self.written.files.first().filter(|_| self.rank != 0) else {
            return Ok(true);
        };
        Ok(if_there(store.open(file))?.is_some())
    }
}

impl Drop for KvStore {
    fn drop(&mut self) {
        let written = self.written.get_mut();
        if written.is_handed_over {
            return;
        }
        for file in &written.files {
            let _ = self.store.remove(file);
        }
        if self.new_side == Side::Staging {
            best_effort(Stop::briefly(|| self.remove_staged_chunks()));
        }
    }
}

impl KvStore {
    pub(super) fn in_folder<T>(&self, folder: &str, action: impl FnOnce(&Folder) -> T) -> T {
        if folder.is_empty() { action(&self.store) } else { action(&self.store.child(folder)) }
    }
}

impl Export {
    /// The bytes of the chunks that this process has put into databases.
    pub(crate) fn written_bytes(&self) -> u64 {
        let of_database = |kvstore: &KvStore| -> u64 {
            kvstore.written.lock().values.iter().map(|(_, _, range)| range.end - range.start).sum()
        };
        self.databases().map(of_database).sum()
    }

    /// As [`publish`](Self::publish), where all processes must share their storage.
    pub(crate) fn publish_all(&self, reports: &[impl AsRef<[u8]>]) -> Result<()> {
        match decode::<Vec<(usize, String)>>(&self.publish(reports)?)?.first() {
            Some((rank, _)) => Err(Error::mismatch(format!(
                "process 0 does not see the files that process {rank} wrote"
            ))),
            None => Ok(()),
        }
    }

    /// Ends and publishes the work of a process that writes by itself.
    pub fn commit(&self) -> Result<()> {
        self.publish(&[self.finish()?])?;
        self.install()?;
        self.conclude()
    }

    /// Makes the names of the files that have been written durable.
    pub(super) fn sync_folders(&self) -> Result<()> {
        let mut folders = Vec::new();
        for kvstore in &self.kvstores {
            folders.extend(kvstore.folders.lock().drain().map(|folder| (kvstore, folder)));
        }
        self.each(&folders, |(kvstore, folder)| kvstore.in_folder(folder, Folder::sync))
    }

    /// Makes all chunks durable, and returns this process's report for [`publish`](Self::publish).
    pub fn finish(&self) -> Result<Vec<u8>> {
        self.close_data_files()?;
        self.sync_folders()?;
        self.kvstores.iter().for_each(|kvstore| kvstore.written.lock().is_handed_over = true);
        let written: Vec<_> =
            self.databases().map(|s| (self.identity(s), s.written.lock())).collect();
        let report: Vec<_> =
            written.iter().map(|(identity, written)| (identity, &**written)).collect();
        serde_json::to_vec(&report).map_err(|error| Error::resources(error.into()))
    }

    /// Publishes this process's arrays, given the `reports` of all processes by rank.
    ///
    /// A report is left out if it is for other arrays, or if its files are not to be seen here, as
    /// when each host has a disk of its own. Returns a list of those for [`publish_rest`](Self::publish_rest).
    pub fn publish(&self, reports: &[impl AsRef<[u8]>]) -> Result<Vec<u8>> {
        let databases: Vec<_> =
            self.databases().map(|kvstore| (self.identity(kvstore), kvstore)).collect();
        let mut parts = Vec::new();
        for (rank, report) in reports.iter().enumerate() {
            let report: Vec<(String, Written)> = decode(report.as_ref())?;
            parts.extend(report.into_iter().map(|(identity, written)| Contribution {
                rank,
                identity,
                written,
            }));
        }
        let targets = self.map(&parts, |part| {
            let kvstore = databases.iter().find(|(ours, _)| *ours == part.identity);
            let Some(&(_, kvstore)) = kvstore else { return Ok(None) };
            Ok(part.is_visible_in(&kvstore.store)?.then_some(kvstore))
        })?;
        let placed = || parts.iter().zip(&targets);
        let publish = |kvstore: &KvStore| {
            let ours =
                placed().filter(|(_, target)| target.is_some_and(|to| std::ptr::eq(to, kvstore)));
            self.publish_kvstore(kvstore, &ours.map(|(part, _)| &part.written).collect::<Vec<_>>())
        };
        self.switch(|| self.each(&self.kvstores, publish)).inspect_err(|_| self.switch_back())?;
        let rest = placed().filter(|(_, target)| target.is_none());
        let rest: Vec<_> = rest.map(|(part, _)| (part.rank, &part.identity)).collect();
        serde_json::to_vec(&rest).map_err(|error| Error::resources(error.into()))
    }

    /// In the other processes, publishes what [`publish`](Self::publish) could not.
    pub fn publish_rest(&self, rest: &[u8], rank: usize) -> Result<()> {
        let rest: Vec<(usize, String)> = decode(rest)?;
        let publish = |kvstore: &KvStore| {
            if kvstore.config.is_some() && !rest.contains(&(rank, self.identity(kvstore))) {
                return Ok(());
            }
            self.publish_kvstore(kvstore, &[&kvstore.written.lock()])
        };
        self.switch(|| self.each(&self.kvstores, publish))
    }

    fn databases(&self) -> impl Iterator<Item = &KvStore> {
        self.kvstores.iter().filter(|kvstore| kvstore.config.is_some())
    }

    /// The same in processes that write the same arrays to the same place.
    fn identity(&self, kvstore: &KvStore) -> String {
        let arrays = kvstore.arrays.iter().map(|&array| &self.arrays[array].given);
        let arrays: Vec<_> = arrays.map(|array| (&array.place.prefix, &array.document)).collect();
        Hash::of(format!("{:?}", (kvstore.store.location(), arrays)).as_bytes()).to_string()
    }

    fn publish_kvstore(&self, kvstore: &KvStore, written: &[&Written]) -> Result<()> {
        match &kvstore.config {
            Some(config) => self.publish_database(kvstore, config, written),
            None if self.array_in(kvstore).given.with_document => {
                self.write_metadata(kvstore, kvstore.new_side)
            }
            None => Ok(()),
        }
    }

    fn publish_database(
        &self,
        kvstore: &KvStore,
        config: &Config,
        written: &[&Written],
    ) -> Result<()> {
        Database::update(&kvstore.store, config, &self.monitor, |database| {
            if !self.may_add && database.uuid().is_some_and(|uuid| uuid != config.uuid) {
                let why = format!("another save wrote to {} first", kvstore.store);
                return Err(Error::already_exists(why));
            }
            self.add_metadata(kvstore, database)?;
            written.iter().for_each(|written| written.add_to(database));
            self.monitor.check()
        })
    }

    /// Adds to a database the metadata that its arrays lack. A document that does not fit is an error.
    pub(super) fn add_metadata(&self, kvstore: &KvStore, database: &mut Database) -> Result<()> {
        let arrays: Vec<_> = kvstore.arrays.iter().map(|&array| &self.arrays[array]).collect();
        let lacking = self.map(&arrays, |array| {
            array.lacking_files(&kvstore.store, |name| database.get(&array.key(name)))
        })?;
        for (array, files) in arrays.into_iter().zip(lacking) {
            for file in files.into_iter().filter(|file| array.given.with_document || file.is_update)
            {
                database.values.insert(array.key(file.name).into_bytes(), Value::Bytes(file.bytes));
            }
        }
        Ok(())
    }

    /// The same for one side of a folder.
    pub(super) fn write_metadata(&self, kvstore: &KvStore, side: Side) -> Result<()> {
        let array = self.array_in(kvstore);
        let store = &kvstore.store;
        let lacking = || array.lacking_files(store, |name| kvstore.store.read(&side.path(name)));
        for MetadataFile { name, bytes, is_update } in lacking()? {
            let name = side.path(name);
            kvstore.make_folder_of(&name)?;
            match store.write(&name, &bytes, IfExists::replace_if(is_update)) {
                // Another writer was first, and its document must fit too.
                Err(Error::AlreadyExists(_)) => drop(lacking()?),
                result => drop(result?),
            }
            kvstore.sync_side(side)?;
        }
        Ok(())
    }
}

fn decode<'a, T: Deserialize<'a>>(message: &'a [u8]) -> Result<T> {
    serde_json::from_slice(message)
        .map_err(|_| Error::mismatch("processes run different versions of Shardkeep"))
}
