//! Writes zarr arrays, in folders or in OCDBT databases, as TensorStore reads them.
//!
//! ```text
//! let mut export = Export::begin(arrays, budget, &monitor)?;
//! export.write(pieces)?; // As often as it takes.
//! export.commit()?;
//! ```
//!
//! Chunks are written and synced first. An array in a folder then gets its metadata, and a database
//! gets one new version with all of its arrays.

mod chunks;
mod fed;
mod place;
mod publish;
mod spool;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use shardkeep_array::{Cast, Casting, DType, View};
use shardkeep_format::zarr::{Effort, Metadata, Version};
use shardkeep_format::{FormatError, ocdbt, printable};
use shardkeep_store::Store;
use shardkeep_store::sync::Mutex;

use self::chunks::WorkerState;
pub use self::place::ZarrPlace;
use crate::formats::native::write::Bytes;
use crate::formats::ocdbt::write::{Database, random};
use crate::runtime::{Budget, Files, Location, Monitor, map_in_parallel};
use crate::{Error, Result};

/// An array to write. If one is there already, it must have the same shape, dtype, chunks and codecs.
pub struct ZarrArray {
    pub place: ZarrPlace,
    /// For a database that does not exist yet, the `config` of a TensorStore spec: `{}` will do.
    pub config: String,
    pub version: Version,
    /// The `.zarray` or `zarr.json`, such as `format::zarr::document` makes.
    pub document: String,
    /// The dtype of the pieces.
    pub dtype: DType,
    /// How the pieces are cast if the document has another dtype.
    pub casting: Casting,
    /// Unset if another process writes the document.
    pub with_document: bool,
}

/// A region of an array, with its elements.
pub struct ZarrPiece {
    /// A position in what [`Export::begin`] was given.
    pub array: usize,
    pub view: View,
    pub bytes: Bytes,
}

/// A folder that holds one array, or a database.
struct KvStore {
    store: Arc<dyn Store>,
    /// Set for a database.
    config: Option<ocdbt::Config>,
    arrays: Vec<usize>,
    /// Of a folder, itself as "" and those within it, where they have been written to.
    folders: Mutex<HashSet<String>>,
    /// Of a database, the data files and the values in them.
    written: Mutex<publish::Written>,
}

impl KvStore {
    fn files(&self) -> Files {
        Files { store: self.store.clone() }
    }
}

struct PlannedArray {
    given: ZarrArray,
    kvstore: usize,
    metadata: Metadata,
    effort: Effort,
    cast: Option<Arc<Cast>>,
}

impl PlannedArray {
    fn key(&self, name: &str) -> String {
        self.given.place.key(name)
    }

    fn name(&self) -> String {
        let name = format!("{}/{}", self.given.place.location, printable(&self.key("")));
        name.trim_end_matches('/').into()
    }

    /// Fails unless this array's chunks will be read rightly under the `stored` document.
    fn fits(&self, stored: &[u8], store: &dyn Store) -> Result<()> {
        let (ours, file) = (&self.metadata, self.metadata.version.file());
        let found = Metadata::decode(ours.version, stored)
            .map_err(|error| Error::decoding(store, &printable(&self.key(file)), error))?;
        // Every chunk is written, so the fill value makes no difference.
        if (Metadata { fill_value: ours.fill_value.clone(), ..found.clone() }) == *ours {
            return Ok(());
        }
        let [found, ours] =
            [&found, ours].map(|m| format!("{}{:?} in chunks of {:?}", m.dtype, m.shape, m.chunks));
        let difference = if found == ours { "other codecs".into() } else { ours };
        Err(Error::Mismatch(format!(
            "{} already holds {found}, and cannot take {difference}. Delete it, or write elsewhere.",
            self.name()
        )))
    }
}

/// One process's part in writing some arrays. Dropping it unfinished publishes nothing.
pub struct Export {
    arrays: Vec<PlannedArray>,
    kvstores: Vec<KvStore>,
    budget: Budget,
    monitor: Arc<Monitor>,
    /// Unset if the databases must be new.
    may_add: bool,
    /// Those that no thread is using.
    idle_workers: Mutex<Vec<WorkerState>>,
}

impl Export {
    /// Checks the arrays against what is stored, and writes nothing.
    pub fn begin(given: Vec<ZarrArray>, budget: Budget, monitor: &Arc<Monitor>) -> Result<Self> {
        let export =
            Self { may_add: true, ..Self::begin_in(given, Location::store, budget, monitor)? };
        export.each(&export.kvstores, |kvstore| match kvstore.config {
            Some(_) => export.undescribed(kvstore, &Database::open(kvstore.files())?).map(drop),
            None => export.is_described(kvstore).map(drop),
        })?;
        Ok(export)
    }

    /// As [`begin`](Self::begin), in the stores that `open` gives. It does not look at what they
    /// hold now, which the caller may yet remove, and publishes only databases that are new.
    pub(crate) fn begin_in(
        given: Vec<ZarrArray>,
        open: impl Fn(&Location) -> Result<Arc<dyn Store>>,
        budget: Budget,
        monitor: &Arc<Monitor>,
    ) -> Result<Self> {
        let (mut arrays, mut kvstores) = (Vec::new(), Vec::<KvStore>::new());
        let (mut numbers, mut casts, mut taken) = (HashMap::new(), HashMap::new(), HashSet::new());
        for given in given {
            let (ZarrPlace { location, prefix }, document) =
                (&given.place, given.document.as_bytes());
            let malformed = |what: &str, error| match error {
                FormatError::Damaged(why) => {
                    Error::Mismatch(format!("the {what} for {location} {why}"))
                }
                FormatError::Unsupported(why) => {
                    Error::Unsupported(format!("the {what} for {location} {why}"))
                }
            };
            let kvstore =
                *numbers.entry((location.spelling(), prefix.is_some())).or_insert(kvstores.len());
            if kvstore == kvstores.len() {
                let config = ocdbt::Config::from_json(&given.config, random()?);
                let config = prefix.as_ref().map(|_| config).transpose();
                kvstores.push(KvStore {
                    config: config.map_err(|error| malformed("config", error))?,
                    store: open(location)?,
                    arrays: Vec::new(),
                    folders: Mutex::default(),
                    written: Mutex::default(),
                });
            }
            let metadata =
                Metadata::decode(given.version, document).map_err(|e| malformed("metadata", e))?;
            let effort =
                Effort::of(document, metadata.dtype).map_err(|e| malformed("metadata", e))?;
            let (from, casting, to) = (given.dtype, given.casting, metadata.dtype);
            let cast = (from != to).then(|| {
                let slot = casts.entry((from, to, casting == Casting::Checked));
                Arc::clone(slot.or_insert_with(|| Arc::new(Cast::new(from, to, casting))))
            });
            let array = PlannedArray { given, kvstore, metadata, effort, cast };
            if !taken.insert((kvstore, array.key(""))) {
                return Err(Error::Mismatch(format!("{} would be written twice", array.name())));
            }
            kvstores[kvstore].arrays.push(arrays.len());
            arrays.push(array);
        }
        let monitor = Arc::clone(monitor);
        Ok(Self {
            arrays,
            kvstores,
            budget,
            monitor,
            may_add: false,
            idle_workers: Mutex::default(),
        })
    }

    /// From now on, zstd compresses only the chunks that it should shrink a lot.
    pub(crate) fn favour_speed(&mut self) {
        self.arrays.iter_mut().for_each(|array| array.effort.favours_speed = true);
    }

    pub fn metadata(&self, array: usize) -> &Metadata {
        &self.arrays[array].metadata
    }

    /// Whether a folder has its array's document. One that does not fit is an error.
    fn is_described(&self, kvstore: &KvStore) -> Result<bool> {
        let (array, store) = (&self.arrays[kvstore.arrays[0]], &*kvstore.store);
        let stored = kvstore.files().read(array.metadata.version.file())?;
        stored.map_or(Ok(false), |stored| array.fits(&stored, store).map(|()| true))
    }

    /// The arrays whose documents a database lacks. One that does not fit is an error.
    fn undescribed(&self, kvstore: &KvStore, database: &Database) -> Result<Vec<&PlannedArray>> {
        let key = |array: &PlannedArray| array.key(array.metadata.version.file());
        let arrays = kvstore.arrays.iter().map(|&array| &self.arrays[array]);
        let (described, rest): (Vec<_>, _) = arrays.partition(|array| database.has(&key(array)));
        self.each(&described, |array| {
            array.fits(&database.get(&key(array))?.unwrap_or_default(), &*kvstore.store)
        })?;
        Ok(rest)
    }

    fn each<T: Sync>(&self, items: &[T], work: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
        self.map(items, work).map(drop)
    }

    /// Runs `work`, which mostly waits for storage, on several items at a time.
    fn map<T: Sync, U: Send>(
        &self,
        items: &[T],
        work: impl Fn(&T) -> Result<U> + Sync,
    ) -> Result<Vec<U>> {
        let in_flight = self.kvstores.first().map_or(0, |kvstore| kvstore.store.tuning().in_flight);
        let threads = self.budget.threads + 3 * in_flight;
        let work = |item: &T| self.monitor.check().and_then(|()| work(item));
        self.monitor.watching(|| map_in_parallel(items, threads, work))
    }
}
