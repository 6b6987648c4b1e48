//! Writes zarr arrays, in folders or in OCDBT databases, as TensorStore reads them.
//!
//! ```text
//! let mut export = Export::begin(arrays, Writers::Together, budget, &monitor)?;
//! export.write(pieces)?; // As often as it takes.
//! export.commit()?;
//! ```
//!
//! Chunks are written and synced first. An array in a folder then gets its metadata, and a database
//! gets one new version with all of its arrays. `overwrite.rs` replaces an array in a folder.

mod chunks;
mod fed;
mod metadata;
mod overwrite;
mod place;
mod publish;
mod spool;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use shardkeep_array::{Cast, Casting, DType, View};
use shardkeep_format::zarr::{Effort, Metadata, Version};
use shardkeep_format::{FormatError, ocdbt, printable};
use shardkeep_store::UploadMemory;
use shardkeep_store::sync::Mutex;

use self::chunks::{LARGEST_DATA_FILE, WorkerState};
use self::overwrite::Side;
pub use self::place::ZarrPlace;
use crate::commit::owner;
use crate::folder::Folder;
use crate::formats::native::write::Bytes;
use crate::formats::ocdbt::write::Database;
use crate::runtime::{Budget, Location, Monitor, map_in_parallel};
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

/// How the processes that share the writing of an array go about it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Writers {
    /// Each step of the commit waits for all of them, or there is only one.
    Together,
    /// Each commits its own chunks, and knows nothing of the others.
    Separately,
}

/// A folder that holds one array, or a database.
struct KvStore {
    store: Folder,
    /// Set for a database.
    config: Option<ocdbt::Config>,
    arrays: Vec<usize>,
    /// The folders that have been written to and need a sync. The kvstore's own is "".
    folders: Mutex<HashSet<String>>,
    /// For a database: the data files and the values in them.
    written: Mutex<publish::Written>,
    /// For a folder: the keys of the chunks that this process has written.
    chunks: Mutex<Vec<String>>,
    /// Where an array is that this write replaces, and where the new one goes.
    old_side: Option<Side>,
    new_side: Side,
}

struct PlannedArray {
    given: ZarrArray,
    kvstore: usize,
    metadata: Metadata,
    /// The given one, or that of the array that this one replaces.
    document: Vec<u8>,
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
}

/// What is stored where one of [`Export::arrays`] goes.
struct OldArray {
    array: usize,
    side: Side,
    document: Vec<u8>,
}

/// One process's part in writing some arrays. Dropping it unfinished publishes nothing.
pub struct Export {
    arrays: Vec<PlannedArray>,
    kvstores: Vec<KvStore>,
    budget: Budget,
    monitor: Arc<Monitor>,
    /// Unset if the databases must be new.
    may_add: bool,
    writers: Writers,
    /// A database's data file ends once it has this many bytes.
    largest_data_file: u64,
    /// The workers that no thread is using.
    idle_workers: Mutex<Vec<WorkerState>>,
    /// Shared by all kvstores, if they are in buckets.
    upload_memory: OnceLock<UploadMemory>,
}

impl Export {
    /// Checks the arrays against what is stored, and changes nothing that can be read.
    pub fn begin(
        given: Vec<ZarrArray>,
        writers: Writers,
        budget: Budget,
        monitor: &Arc<Monitor>,
    ) -> Result<Self> {
        let mut export = Self::begin_in(given, Location::folder, budget, monitor)?;
        export.may_add = true;
        export.writers = writers;
        let found = export.map(&export.kvstores, |kvstore| export.find_old_arrays(kvstore))?;
        for OldArray { array, side, document } in found.into_iter().flatten() {
            let array = &mut export.arrays[array];
            let kvstore = &mut export.kvstores[array.kvstore];
            array.adopt(document, &kvstore.store)?;
            kvstore.old_side = Some(side);
            kvstore.keep_private(array, side)?;
            if kvstore.config.is_none() && writers == Writers::Together {
                // The document must move before any process touches the old chunks.
                array.given.with_document = true;
                if side == Side::Main {
                    kvstore.new_side = Side::Staging;
                }
            }
        }
        export.clear_staging()?;
        Ok(export)
    }

    /// As [`begin`](Self::begin), in the stores that `open` gives. It does not look at what they
    /// hold now, which the caller may yet remove, and publishes only databases that are new.
    pub(crate) fn begin_in(
        given: Vec<ZarrArray>,
        open: impl Fn(&Location) -> Result<Folder>,
        budget: Budget,
        monitor: &Arc<Monitor>,
    ) -> Result<Self> {
        let mut arrays = Vec::new();
        let mut kvstores = Vec::<KvStore>::new();
        let mut numbers = HashMap::new();
        let mut casts = HashMap::new();
        let mut taken = HashSet::new();
        for given in given {
            let ZarrPlace { location, prefix } = &given.place;
            let document = given.document.as_bytes();
            let malformed = |what: &str, error| match error {
                FormatError::Damaged(why) => {
                    Error::mismatch(format!("the {what} for {location} {why}"))
                }
                FormatError::Unsupported(why) => {
                    Error::unsupported(format!("the {what} for {location} {why}"))
                }
            };
            let kvstore =
                *numbers.entry((location.spelling(), prefix.is_some())).or_insert(kvstores.len());
            if kvstore == kvstores.len() {
                let config =
                    ocdbt::Config::from_json(&given.config, owner::random()?.to_le_bytes());
                let config = prefix.as_ref().map(|_| config).transpose();
                kvstores.push(KvStore {
                    config: config.map_err(|error| malformed("config", error))?,
                    store: open(location)?,
                    arrays: Vec::new(),
                    folders: Mutex::default(),
                    written: Mutex::default(),
                    chunks: Mutex::default(),
                    old_side: None,
                    new_side: Side::Main,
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
            let document = document.to_vec();
            let array = PlannedArray { given, kvstore, metadata, document, effort, cast };
            if !taken.insert((kvstore, array.key(""))) {
                return Err(Error::mismatch(format!("{} would be written twice", array.name())));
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
            writers: Writers::Together,
            largest_data_file: LARGEST_DATA_FILE,
            idle_workers: Mutex::default(),
            upload_memory: OnceLock::new(),
        })
    }

    /// From now on, zstd compresses only the chunks that it should shrink a lot.
    pub(crate) fn favour_speed(&mut self) {
        self.arrays.iter_mut().for_each(|array| array.effort.favours_speed = true);
    }

    /// From now on, a data file ends once it has this many bytes, if not before.
    pub(crate) fn limit_data_files(&mut self, bytes: u64) {
        self.largest_data_file = self.largest_data_file.min(bytes);
    }

    pub fn metadata(&self, array: usize) -> &Metadata {
        &self.arrays[array].metadata
    }

    /// The one array of a folder.
    fn array_in(&self, kvstore: &KvStore) -> &PlannedArray {
        &self.arrays[kvstore.arrays[0]]
    }

    fn find_old_arrays(&self, kvstore: &KvStore) -> Result<Vec<OldArray>> {
        if kvstore.config.is_none() {
            let array = kvstore.arrays[0];
            let found = self.find_old_array(kvstore)?;
            return Ok(Vec::from_iter(found.map(|(side, document)| OldArray {
                array,
                side,
                document,
            })));
        }
        let database = Database::open(&kvstore.store)?;
        let found = self.map(&kvstore.arrays, |&array| {
            let planned = &self.arrays[array];
            let document = database.get(&planned.key(planned.metadata.version.file()))?;
            Ok(document.map(|document| OldArray { array, side: Side::Main, document }))
        })?;
        Ok(found.into_iter().flatten().collect())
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
