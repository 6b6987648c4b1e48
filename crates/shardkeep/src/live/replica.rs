//! The tiles that a subscriber needs of one version: from a full version, and then patched.

use std::io;
use std::sync::Arc;

use shardkeep_array::{Casting, Region};
use shardkeep_format::Hash;
use shardkeep_format::live::{FullName, PartName, RecordName, Streams, with_values};
use shardkeep_format::native::{Manifest, ROOT, SaveId};
use shardkeep_store::Reader;
use shardkeep_store::sync::Mutex;

use super::host_copy::{HostCopy, Tiles, has_any_of};
use super::log::Log;
use super::route::Entry;
use super::sweep::may_be_swept;
use crate::commit::hold::Hold;
use crate::error::if_there;
use crate::formats::native::read::Native;
use crate::read::{Contents, Reading, Source, SuppliedBlock, Supplier, Target};
use crate::runtime::map_in_parallel;
use crate::{Error, Result};

/// Makes the reads of a load, from a source that fills in nothing and only notes what is asked for.
pub type Rehearse<'a> = &'a dyn Fn(Source) -> Result<()>;

/// Which version a subscriber has.
#[derive(Clone, Copy)]
pub struct Arrived {
    pub position: u64,
    pub id: SaveId,
    pub number: u64,
}

#[derive(Clone)]
pub(super) struct Replica {
    pub arrived: Arrived,
    contents: Arc<Contents>,
    manifest: Arc<Manifest>,
    copy: HostCopy,
}

/// The parts of a patch that a replica needs. Each has been checked against its hash.
pub(super) struct Fetched<'a> {
    entry: &'a Entry,
    parts: Vec<(String, Vec<u8>)>,
}

impl Replica {
    /// Reads what `rehearse` asks for of a full version, which the publisher spares meanwhile.
    pub fn load(
        log: &Log,
        entry: &Entry,
        rehearse: Rehearse<'_>,
        reading: &Reading<'_>,
    ) -> Result<Self> {
        let full = log.full(entry.name());
        let native = Native::open(full.read_only())?;
        if native.root.id != entry.version.id {
            return Err(full.damaged(ROOT, "is that of another checkpoint"));
        }
        let manifest = Arc::new(native.root.manifest.clone());
        let mut contents = native.contents();
        let source =
            Source::new(full.read_only(), full.to_string(), native.contents(), Arc::new(native));
        source.ensure_plausible(&Vec::from_iter(0..manifest.arrays.len()))?;

        let asked = Arc::new(Rehearsal::default());
        rehearse(Source::supplied(
            source.place(),
            contents.with_tree(contents.tree.clone()),
            asked.clone(),
        ))?;
        let mut tiles = Vec::new();
        for (array, region) in asked.0.lock().iter() {
            tiles.extend(manifest.tiling(*array).overlapping(region).map(|tile| (*array, tile)));
        }
        let copy = HostCopy::allocate(&manifest, tiles)?;
        // A subscriber that may not write does without a hold.
        let hold = Hold::take_while(full.clone(), entry.version.id, || full.has(ROOT));
        let read = copy.with_memory(|memory| {
            let targets = copy.tiles.iter().zip(memory).map(|((array, tile), bytes)| {
                let dtype = manifest.arrays[*array].info.dtype;
                Target { array: *array, region: tile.region.clone(), dtype, bytes }
            });
            source.read(targets.collect(), Casting::Exact, reading)
        });
        hold.into_iter().for_each(Hold::release);
        // Patches do not bring these counts up to date.
        contents.notes.nonfinite = None;
        read.map(|()| Self {
            arrived: arrived(entry),
            contents: Arc::new(contents),
            manifest,
            copy,
        })
    }

    pub fn tiles(&self) -> Tiles {
        self.copy.tiles.clone()
    }

    /// The next version. A patch that does not give the publisher's hashes leaves no replica.
    pub fn patched(mut self, log: &Log, fetched: &Fetched<'_>, threads: usize) -> Result<Self> {
        map_in_parallel(&fetched.parts, threads, |(name, bytes)| {
            let undecodable = |error| log.patches.undecodable(name, error);
            for tile in Streams::decode(bytes).map_err(undecodable)?.tiles() {
                let tile = tile.map_err(undecodable)?;
                let Some(slot) = self.copy.slot(tile.key) else { continue };
                let width = self.manifest.arrays[tile.key.0].info.dtype.component().size();
                if !self.copy.change(slot, |own| tile.apply(own, width))? {
                    let leaf = self.contents.name_of(tile.key.0);
                    let why = format!("does not give the values of {leaf} that were published");
                    return Err(log.patches.damaged(name, &why));
                }
            }
            Ok(())
        })?;
        let Entry { position, version } = fetched.entry;
        if let Some(patch) = version.patch.as_ref().filter(|patch| !patch.values.is_empty()) {
            let tree = with_values(&self.contents.tree, &patch.values)
                .map_err(|why| log.folder.undecodable(&RecordName(*position).to_string(), why))?;
            self.contents = Arc::new(self.contents.with_tree(tree));
        }
        self.arrived = arrived(fetched.entry);
        Ok(self)
    }

    /// This version as a checkpoint in memory, which later patches leave as it is.
    pub fn source(&self, log: &Log) -> Source {
        let mut contents = self.contents.with_tree(self.contents.tree.clone());
        contents.identity = self.arrived.id.to_string();
        let place = format!("version {} of {}", self.arrived.number, log.folder);
        Source::supplied(place, contents, Arc::new(self.clone()))
    }
}

impl<'a> Fetched<'a> {
    /// Downloads the parts that may have any of `tiles`.
    pub fn new(log: &Log, entry: &'a Entry, tiles: &Tiles) -> Result<Self> {
        let FullName { position, id } = entry.name();
        let parts = entry.version.patch.iter().flat_map(|patch| &patch.parts);
        let needed = Vec::from_iter(parts.filter(|part| has_any_of(tiles, part)));
        let parts = map_in_parallel(&needed, log.patches.threads(), |part| {
            let name = PartName { position, id, process: part.process, number: part.number };
            let name = name.to_string();
            match if_there(log.patches.read_start(&name, part.size))? {
                Some(bytes) if Hash::of(&bytes) == part.hash => Ok((name, bytes)),
                Some(_) => Err(log.patches.damaged(&name, "fails its checksum")),
                None if may_be_swept(log, position)? => {
                    Err(Error::not_found(format!("{name} has been swept from {}", log.patches)))
                }
                None => Err(log.patches.missing(&name)),
            }
        })?;
        Ok(Self { entry, parts })
    }

    pub fn size(&self) -> u64 {
        self.parts.iter().map(|(_, bytes)| bytes.len() as u64).sum()
    }
}

fn arrived(entry: &Entry) -> Arrived {
    Arrived { position: entry.position, id: entry.version.id, number: entry.version.number }
}

impl Supplier for Replica {
    fn blocks(&self, wanted: &[(usize, &Region)]) -> Result<Vec<SuppliedBlock>> {
        let mut slots = Vec::new();
        for &(array, region) in wanted {
            for tile in self.manifest.tiling(array).overlapping(region) {
                slots.push(self.copy.slot((array, tile.number)).ok_or_else(|| {
                    let name = self.contents.name_of(array);
                    Error::mismatch(format!("the subscriber does not follow {name} {region}"))
                })?);
            }
        }
        slots.sort_unstable();
        slots.dedup();
        let block = |slot: usize| {
            let (array, tile) = &self.copy.tiles[slot];
            let region = tile.region.clone();
            SuppliedBlock { array: *array, region, file: slot, offset: 0, hash: None }
        };
        Ok(slots.into_iter().map(block).collect())
    }

    fn open(&self, file: usize) -> io::Result<Box<dyn Reader>> {
        Ok(Box::new(self.copy.get(file)))
    }
}

/// The regions of stored arrays that a load has asked for.
#[derive(Default)]
struct Rehearsal(Mutex<Vec<(usize, Region)>>);

impl Supplier for Rehearsal {
    fn blocks(&self, wanted: &[(usize, &Region)]) -> Result<Vec<SuppliedBlock>> {
        self.0.lock().extend(wanted.iter().map(|&(array, region)| (array, region.clone())));
        Ok(Vec::new())
    }

    fn open(&self, _file: usize) -> io::Result<Box<dyn Reader>> {
        Err(io::ErrorKind::NotFound.into())
    }
}
