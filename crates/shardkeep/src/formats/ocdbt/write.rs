//! The newest version of an OCDBT database, whole, and the making of the next.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant, SystemTime};

use shardkeep_format::limits;
use shardkeep_format::ocdbt::{
    Config, Entry, History, MANIFEST, NewFile, Node, Reference, Value, Version, encode_tree,
};

use crate::commit::owner::random;
use crate::error::During;
use crate::folder::{Folder, ReadFolder};
use crate::runtime::Monitor;
use crate::{Error, Result};

/// The folder of a database's data files.
pub(crate) const DATA: &str = "d";

/// How often a commit may lose to other writers before it fails.
const MOST_ATTEMPTS: u32 = 40;
/// The pauses stop growing once they leave room for the commits of 2^12 writers.
const MOST_DOUBLINGS: u32 = 12;

/// A random pause after the `lost`th lost commit, which `took` so long. Its range doubles with each
/// loss, until the rivals have spread out enough to take turns.
fn backoff(lost: u32, took: Duration) -> Result<Duration> {
    let longest = took.max(Duration::from_millis(1)) * (1 << lost.min(MOST_DOUBLINGS));
    Ok(longest.mul_f64(random()? as f64 / u128::MAX as f64))
}

pub(crate) fn new_file_name() -> Result<String> {
    Ok(format!("{DATA}/{:032x}", random()?))
}

pub(crate) struct Database {
    files: ReadFolder,
    /// The bytes of the manifest, and what they say.
    manifest: Option<(Vec<u8>, History)>,
    pub values: BTreeMap<Vec<u8>, Value>,
}

impl Database {
    /// One that does not exist is empty.
    pub fn open(files: &ReadFolder) -> Result<Self> {
        let manifest =
            files.decode(MANIFEST, |bytes| Ok((bytes.into(), History::decode(bytes)?)))?;
        let newest = manifest.as_ref().and_then(|(_, history)| history.manifest.versions.last());
        let Version { root, height, .. } = newest.cloned().unwrap_or_default();
        let mut database = Self { files: files.clone(), manifest, values: BTreeMap::new() };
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
            let why = format!("has more than {} bytes of nodes and keys", limits::DATABASE_BYTES);
            return Err(Error::unsupported(format!("{}: {MANIFEST} {why}", self.files)));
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

    /// What tells it from every other database, if it exists.
    pub fn uuid(&self) -> Option<[u8; 16]> {
        self.manifest.as_ref().map(|(_, history)| history.manifest.config.uuid)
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

    /// Makes a new version with what `change` does to the newest. If another writer makes one
    /// first, this pauses and starts again. `config` is for a database that does not exist.
    pub fn update(
        store: &Folder,
        config: &Config,
        monitor: &Monitor,
        change: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        Self::update_with(store, config, change, |pause| monitor.sleep(pause))
    }

    fn update_with(
        store: &Folder,
        config: &Config,
        mut change: impl FnMut(&mut Self) -> Result<()>,
        mut sleep: impl FnMut(Duration) -> Result<()>,
    ) -> Result<()> {
        for attempt in 1..=MOST_ATTEMPTS {
            let started = Instant::now();
            let mut database = Self::open(store)?;
            change(&mut database)?;
            if database.commit(store, config)? {
                return Ok(());
            } else if attempt < MOST_ATTEMPTS {
                tracing::debug!("another writer changed {store} first");
                sleep(backoff(attempt, started.elapsed())?)?;
            }
        }
        let why = format!("other writers changed it first, {MOST_ATTEMPTS} times in a row");
        Err(io::Error::new(ErrorKind::ResourceBusy, why)).during("write", store, MANIFEST)
    }

    /// Makes `values` the next version, unless another writer has made one since this was opened.
    /// Returns whether it did.
    fn commit(mut self, store: &Folder, config: &Config) -> Result<bool> {
        let (before, history) = self.manifest.take().unzip();
        let history = history.unwrap_or_else(|| History::new(config.clone()));
        let fetched = history.wanted().map(|node| self.fetch(node)).collect::<Result<_>>()?;
        let mut file = NewFile { name: new_file_name()?.into(), bytes: Vec::new() };
        let version = encode_tree(self.values, &history.manifest.config, &mut file);
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64);
        let manifest = history.add(version, now, fetched, &mut file);
        let manifest = manifest.map_err(|error| self.files.undecodable(MANIFEST, error))?;

        let data = store.child(DATA);
        data.create()?;
        store.put(&file.name, &file.bytes)?;
        data.sync()?;
        let is_ours = store.swap(MANIFEST, before.as_deref(), &manifest)?;
        // A lost file of nodes stays: on a network, a swap can take effect and still be reported lost.
        store.sync().map(|()| is_ours)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::Location;

    /// Adds the key `ours`, while a rival adds one of its own during each of the first `losses`
    /// attempts. Returns the outcome, the pauses, and the database afterwards.
    fn race(losses: u32) -> Result<(Result<()>, Vec<Duration>, Database)> {
        let folder = tempfile::tempdir().map_err(Error::resources)?;
        let store = Location::new(folder.path(), &Vec::new())?.folder()?;
        let config =
            Config::from_json("{}", [0; 16]).map_err(|e| Error::decoding(&*store, "", e))?;
        let add = |database: &mut Database, key: &str| {
            database.values.insert(key.into(), Value::Bytes(vec![1]));
            Ok(())
        };
        let mut rivals = 0..losses;
        let mut pauses = Vec::new();
        let change = |database: &mut Database| {
            if let Some(rival) = rivals.next() {
                let key = rival.to_string();
                Database::update(&store, &config, &Monitor::default(), |other| add(other, &key))?;
            }
            add(database, "ours")
        };
        let outcome = Database::update_with(&store, &config, change, |pause| {
            pauses.push(pause);
            Ok(())
        });
        Ok((outcome, pauses, Database::open(&store)?))
    }

    #[test]
    fn a_lost_commit_pauses_and_keeps_the_rivals_keys() {
        let (outcome, pauses, database) = race(2).unwrap();
        outcome.unwrap();
        assert_eq!(pauses.len(), 2);
        assert!(["0", "1", "ours"].iter().all(|key| database.has(key)));
    }

    #[test]
    fn a_commit_that_always_loses_gives_up() {
        let (outcome, _, database) = race(u32::MAX).unwrap();
        assert!(outcome.unwrap_err().to_string().contains("first, 40 times in a row"));
        assert!(!database.has("ours"));
    }

    #[test]
    fn pauses_double_up_to_a_limit() {
        let longest = |lost| {
            let pauses = (0..100).map(|_| backoff(lost, Duration::from_secs(1)).unwrap());
            pauses.max().unwrap().as_secs()
        };
        assert_eq!(longest(1), 1);
        assert!((16..32).contains(&longest(5)) && (2048..4096).contains(&longest(39)));
    }
}
