//! The newest version of an OCDBT database, whole, and the making of the next.

use std::collections::BTreeMap;
use std::time::SystemTime;

use shardkeep_format::limits;
use shardkeep_format::ocdbt::{
    Config, Entry, History, MANIFEST, NewFile, Node, Reference, Value, Version, encode_tree,
};
use shardkeep_store::Store;

use crate::error::During;
use crate::formats::zarr::write::random;
use crate::runtime::Files;
use crate::{Error, Result};

/// The folder of a database's data files.
pub(crate) const DATA: &str = "d";

pub(crate) fn new_file_name() -> Result<String> {
    Ok(format!("{DATA}/{:032x}", u128::from_le_bytes(random()?)))
}

pub(crate) struct Database {
    files: Files,
    /// The bytes of the manifest, and what they say.
    manifest: Option<(Vec<u8>, History)>,
    pub values: BTreeMap<Vec<u8>, Value>,
}

impl Database {
    /// One that does not exist is empty.
    pub fn open(files: Files) -> Result<Self> {
        let manifest =
            files.decode(MANIFEST, |bytes| Ok((bytes.into(), History::decode(bytes)?)))?;
        let newest = manifest.as_ref().and_then(|(_, history)| history.manifest.versions.last());
        let Version { root, height, .. } = newest.cloned().unwrap_or_default();
        let mut database = Self { files, manifest, values: BTreeMap::new() };
        root.map_or(Ok(()), |root| database.collect(&root, height, &[], &mut 0)).map(|()| database)
    }

    /// `spent` counts bytes: nodes are compressed, so a small file can decode to any size.
    fn collect(
        &mut self,
        place: &Reference,
        height: u8,
        prefix: &[u8],
        spent: &mut usize,
    ) -> Result<()> {
        let node = Node::decode(&self.fetch(place)?, place);
        let node = node.map_err(|error| self.files.undecodable(&place.file, error))?;
        if node.height != height || node.entries.is_empty() {
            return Err(self.files.damaged(&place.file, "has an impossible node"));
        }
        *spent += node.footprint + node.entries.len() * prefix.len();
        if *spent > limits::DATABASE_BYTES {
            let (place, most) = (self.files.place(), limits::DATABASE_BYTES);
            let why = format!("{place}: {MANIFEST} has more than {most} bytes of nodes and keys");
            return Err(Error::Unsupported(why));
        }
        for (i, entry) in node.entries.iter().enumerate() {
            let value = match entry {
                Entry::Inline(range) => Value::Bytes(node.body[range.clone()].into()),
                Entry::Indirect(place) => Value::Stored(place.clone()),
                Entry::Child { node: child, shared } => {
                    let prefix = [prefix, &node.key(i)[..*shared]].concat();
                    self.collect(child, height - 1, &prefix, spent)?;
                    continue;
                }
            };
            let is_repeated = self.values.insert([prefix, node.key(i)].concat(), value).is_some();
            if is_repeated || self.values.len() > limits::CHUNKS {
                return Err(self.files.damaged(&place.file, "repeats a key, or has too many"));
            }
        }
        Ok(())
    }

    fn fetch(&self, Reference { file, offset, length, .. }: &Reference) -> Result<Vec<u8>> {
        self.files.read_range(file, &mut *self.files.open_needed(file)?, *offset..offset + length)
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
    pub fn commit(mut self, store: &dyn Store, config: &Config) -> Result<bool> {
        let (before, history) = self.manifest.take().unzip();
        let history = history.unwrap_or_else(|| History::new(config.clone()));
        let fetched = history.wanted().map(|node| self.fetch(node)).collect::<Result<_>>()?;
        let mut file = NewFile { name: new_file_name()?.into(), bytes: Vec::new() };
        let version = encode_tree(self.values, &history.manifest.config, &mut file);
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64);
        let manifest = history.add(version, now, fetched, &mut file);
        let manifest = manifest.map_err(|error| self.files.undecodable(MANIFEST, error))?;

        let data = store.child(DATA);
        let stored = data.create_folder().and_then(|_| store.put(&file.name, &file.bytes));
        stored.and_then(|()| data.sync_folder()).during("write", store, &file.name)?;
        let is_ours =
            store.swap(MANIFEST, before.as_deref(), &manifest).during("write", store, MANIFEST)?;
        // A lost file of nodes stays: on a network, a swap can take effect and still be reported lost.
        store.sync_folder().during("sync", store, "").map(|()| is_ours)
    }
}
