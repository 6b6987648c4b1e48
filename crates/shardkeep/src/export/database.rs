//! The newest version of an OCDBT database, whole, and the making of the next.

use std::collections::BTreeMap;
use std::time::SystemTime;

use shardkeep_format::ocdbt::{
    Config, Entry, History, MANIFEST, NewFile, Node, Reference, Value, encode_tree,
};
use shardkeep_format::{limits, printable};
use shardkeep_store::Store;

use super::{random, read_file, read_range};
use crate::error::{During, place};
use crate::{Error, Result};

const DATA: &str = "d";

pub(super) fn new_file_name() -> Result<String> {
    Ok(format!("{DATA}/{:032x}", u128::from_le_bytes(random()?)))
}

pub(super) struct Database<'a> {
    store: &'a dyn Store,
    /// The bytes of the manifest, and what they say.
    manifest: Option<(Vec<u8>, History)>,
    pub values: BTreeMap<Vec<u8>, Value>,
}

impl<'a> Database<'a> {
    /// One that does not exist is empty.
    pub fn open(store: &'a dyn Store) -> Result<Self> {
        let mut database = Self { store, manifest: None, values: BTreeMap::new() };
        if let Some(bytes) = read_file(store, MANIFEST)? {
            let history =
                History::decode(&bytes).map_err(|e| Error::decoding(store, MANIFEST, e))?;
            if let Some(newest) = history.manifest.versions.last()
                && let Some(root) = &newest.root
            {
                database.collect(root, newest.height, &[])?;
            }
            database.manifest = Some((bytes, history));
        }
        Ok(database)
    }

    fn collect(&mut self, node: &Reference, height: u8, prefix: &[u8]) -> Result<()> {
        let file = printable(&node.file);
        let node = Node::decode(&self.fetch(node)?, node)
            .map_err(|e| Error::decoding(self.store, &file, e))?;
        if node.height != height || node.entries.is_empty() || self.values.len() > limits::CHUNKS {
            return Err(Error::Corrupt(format!(
                "{}: {file} has an impossible node",
                place(self.store)
            )));
        }
        for (i, entry) in node.entries.iter().enumerate() {
            let value = match entry {
                Entry::Inline(range) => Value::Bytes(node.body[range.clone()].into()),
                Entry::Indirect(place) => Value::Stored(place.clone()),
                Entry::Child { node: child, shared } => {
                    self.collect(child, height - 1, &[prefix, &node.key(i)[..*shared]].concat())?;
                    continue;
                }
            };
            if self.values.insert([prefix, node.key(i)].concat(), value).is_some() {
                return Err(Error::Corrupt(format!("{}: {file} repeats a key", place(self.store))));
            }
        }
        Ok(())
    }

    fn fetch(&self, at: &Reference) -> Result<Vec<u8>> {
        let missing =
            || Error::Corrupt(format!("{}: {} is missing", place(self.store), printable(&at.file)));
        read_range(self.store, &at.file, Some(at.offset..at.offset + at.length))?
            .ok_or_else(missing)
    }

    pub fn has(&self, key: &str) -> bool {
        self.values.contains_key(key.as_bytes())
    }

    pub fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let bytes = self.values.get(key.as_bytes()).map(|value| match value {
            Value::Bytes(bytes) => Ok(bytes.clone()),
            Value::Stored(place) => self.fetch(place),
        });
        bytes.transpose()
    }

    /// Makes `values` the next version, unless another writer has made one since this was opened.
    /// Returns whether it did. `config` is for a database that does not exist.
    pub fn commit(mut self, config: &Config) -> Result<bool> {
        let (store, (before, history)) = (self.store, self.manifest.take().unzip());
        let history = history.unwrap_or_else(|| History::new(config.clone()));
        let fetched = history.wanted().map(|node| self.fetch(node)).collect::<Result<_>>()?;
        let mut file = NewFile { name: new_file_name()?.into(), bytes: Vec::new() };
        let version = encode_tree(self.values, &history.manifest.config, &mut file);
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64);
        let manifest = history.add(version, now, fetched, &mut file);
        let manifest = manifest.map_err(|error| Error::decoding(store, MANIFEST, error))?;

        let data = store.child(DATA);
        let stored = data.create_folder().and_then(|_| store.put(&file.name, &file.bytes));
        stored.and_then(|()| data.sync_folder()).during("write", store, &file.name)?;
        let is_ours =
            store.swap(MANIFEST, before.as_deref(), &manifest).during("write", store, MANIFEST)?;
        // A lost file of nodes stays: on a network, a swap can take effect and still be reported lost.
        store.sync_folder().during("sync", store, "").map(|()| is_ours)
    }
}
