//! The catalog of every foreign format: each array is a zarr array, or a range of a file.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use shardkeep_array::{Dims, Grid, Region};
use shardkeep_format::native::SavedSharding;
use shardkeep_format::zarr::Metadata;
use shardkeep_format::{ArrayInfo, Unreadable, abridge, limits, printable};
use shardkeep_store::sync::Mutex;

use super::extent::{Extent, StoredRegion};
use super::raw::{self, Raw};
use super::watch::Watch;
use super::zarr::read::{Missing, Zarr};
use super::zarr::shard_indexes::ShardIndexes;
use crate::error::Hint;
use crate::folder::ReadFolder;
use crate::read::{Block, Blocks, Catalog, Coding, DataFile, Split, Strided};
use crate::runtime::{Monitor, ThreadGroup};
use crate::{Error, Result};

/// Past this much damage, the search for more ends.
const MOST_DAMAGE: usize = 1000;
/// Chunks that one warning names.
const MOST_NAMED: usize = 5;

pub(crate) enum Elements {
    Zarr(Zarr),
    Raw(Raw),
    /// One range, which is decoded as the only chunk of this array.
    Encoded(Extent, Arc<Metadata>),
    /// One range, in which they lie with any strides.
    Strided(Extent, Arc<Strided>),
    /// The bytes of a string that was parsed from a file, and which no plain value can hold.
    Text(Extent),
    /// Shardkeep cannot read the elements, and the array's role says why.
    Unreadable,
    /// The elements are gone, and this message says why.
    Lost(String),
}

pub(crate) struct Stored {
    pub info: ArrayInfo,
    pub elements: Elements,
    pub sharding: Option<SavedSharding>,
}

pub(crate) struct Foreign {
    pub files: ReadFolder,
    pub arrays: Vec<Stored>,
    pub watch: Watch,
}

#[derive(Default)]
struct Found {
    all: Blocks,
    /// The position of each file in `all.files`, by its name and the address of its content.
    numbers: HashMap<(Arc<str>, usize), usize>,
    missing: usize,
    unclear: ChunkNames,
    suspect: ChunkNames,
}

/// A count of chunks, with the names of the first few.
#[derive(Default)]
struct ChunkNames {
    count: usize,
    first: BTreeSet<String>,
}

impl ChunkNames {
    fn add(&mut self, name: String) {
        self.count += 1;
        self.first.insert(name);
        if self.first.len() > MOST_NAMED {
            self.first.pop_last();
        }
    }

    /// `None` if there are none.
    fn listed(self) -> Option<String> {
        let names = abridge(self.first, self.count, MOST_NAMED);
        (self.count > 0).then(|| printable(&names.join(", ")))
    }
}

impl Found {
    fn add(&mut self, array: usize, StoredRegion { region, extent, coding }: StoredRegion) {
        let length = extent.length();
        let Extent { file, range, content } = extent;
        let address = content.as_ref().map_or(0, |bytes| Arc::as_ptr(bytes).addr());
        let file = *self.numbers.entry((file, address)).or_insert_with_key(|(name, _)| {
            self.all.files.push(DataFile { name: name.to_string(), size: None, content });
            self.all.files.len() - 1
        });
        let offset = range.start;
        let block = Block { array, region, file, offset, length, padding: 0, coding, hash: None };
        self.all.blocks.push(block);
    }

    fn note(&mut self, missing: Missing) {
        self.missing += 1;
        match missing {
            Missing::LeftOut => {}
            Missing::Unclear(name) => self.unclear.add(name),
            Missing::Suspect(name) => self.suspect.add(name),
        }
    }

    fn finish(mut self, place: &str) -> Blocks {
        self.all.warnings.extend(self.unclear.listed().map(|names| {
            format!(
                "{place}: the fill value stands in for the missing chunks {names}. Their writer may \
                 have left them out for holding nothing else, or they may be lost."
            )
        }));
        self.all.absent_chunks = self.suspect.listed().map(|names| {
            let why = format!(
                "{place}: the chunks {names} are absent. JAX leaves out chunks that hold only zeros, \
                 but a save that was killed looks the same."
            );
            Error::corrupt(why).with_hint(Hint::FillAbsentChunks)
        });
        self.all
    }
}

impl Foreign {
    /// The chunks of an array. One that has none counts as a single chunk.
    fn grid(&self, array: usize) -> Grid {
        let Stored { info, elements, .. } = &self.arrays[array];
        match elements {
            Elements::Zarr(zarr) => zarr.metadata.grid(),
            Elements::Strided(_, strided) => strided.layout.slabs(),
            _ => Grid::over(info.region(), &info.shape),
        }
    }

    fn cannot_read(&self, array: &Unreadable) -> Error {
        let message = format!("{}: {}", self.files, array.reason);
        if array.is_damage { Error::corrupt(message) } else { Error::unsupported(message) }
    }

    fn too_many(&self, most: usize, what: &str) -> Error {
        Error::unsupported(format!(
            "{}: this read needs more than {most} {what}. Select fewer leaves at a time.",
            self.files
        ))
    }

    fn regions(
        &self,
        (array, chunk): (usize, usize),
        wanted: &[&Region],
        indexes: &ShardIndexes,
        out: &mut Vec<StoredRegion>,
    ) -> Result<Option<Missing>> {
        match &self.arrays[array].elements {
            Elements::Zarr(zarr) => {
                return zarr.regions(zarr.metadata.grid().cell(chunk), wanted, indexes, out);
            }
            Elements::Raw(raw) => raw.regions(&self.arrays[array].info, wanted, out),
            Elements::Text(extent) => {
                raw::cut(&self.arrays[array].info.region(), 1, extent, wanted, out);
            }
            Elements::Encoded(extent, metadata) => out.push(StoredRegion {
                region: self.arrays[array].info.region(),
                extent: extent.clone(),
                coding: Coding::Chunk(Arc::clone(metadata)),
            }),
            Elements::Strided(extent, strided) => {
                let region = strided.layout.slabs().cell(chunk);
                let extent = extent.part(strided.layout.range(&region));
                out.push(StoredRegion {
                    region,
                    extent,
                    coding: Coding::Strided(Arc::clone(strided)),
                });
            }
            Elements::Unreadable => match self.arrays[array].info.as_unreadable() {
                // `verify` lists this among other damage, where advice on loading has no place.
                Some(lost) if lost.is_damage => return Err(self.cannot_read(lost)),
                _ => self.ensure_plausible(&[array])?,
            },
            Elements::Lost(why) => return Err(Error::corrupt(why.clone())),
        }
        Ok(None)
    }

    /// The shape of the parts in which an array was written.
    fn chunks(&self, array: usize) -> &Dims {
        match &self.arrays[array].elements {
            Elements::Zarr(zarr) => &zarr.metadata.chunks,
            _ => &self.arrays[array].info.shape,
        }
    }
}

impl Catalog for Foreign {
    fn blocks(&self, wanted: &[(usize, &Region)], threads: usize) -> Result<Blocks> {
        let inside = |&(array, region): &(usize, &Region)| {
            Some((array, self.arrays[array].info.region().intersect(region)?))
        };
        let inside: Vec<_> = wanted.iter().filter_map(inside).collect();
        let mut by_array: BTreeMap<usize, Vec<&Region>> = BTreeMap::new();
        inside.iter().for_each(|(array, region)| by_array.entry(*array).or_default().push(region));
        // A few bytes can declare any number of chunks, so they are never listed ahead of their use.
        let counts = by_array.iter().map(|(&array, regions)| {
            let grid = self.grid(array);
            let counts = regions.iter().flat_map(|region| grid.overlapping(region).size_hint().1);
            counts.sum::<usize>().min(grid.count())
        });
        let count: usize = counts.sum();
        if count > limits::WANTED_CHUNKS {
            return Err(self.too_many(limits::WANTED_CHUNKS, "chunks"));
        }
        let chunks = || {
            by_array.iter().flat_map(|(&array, regions)| {
                let grid = self.grid(array);
                let mut seen = HashSet::new();
                let numbers = regions.iter().flat_map(move |region| grid.overlapping(region));
                let distinct =
                    numbers.filter(move |&number| regions.len() == 1 || seen.insert(number));
                distinct.map(move |number| (array, number))
            })
        };
        let mut indexes = ShardIndexes::default();
        if self.files.capabilities().has_high_latency {
            let places = chunks().map(|(array, chunk)| match &self.arrays[array].elements {
                Elements::Zarr(zarr) => zarr.shard_index(chunk),
                _ => Ok(None),
            });
            indexes = ShardIndexes::fetch(&self.files, places, threads)?;
        }
        // Only zarr's chunks take requests to find.
        let is_zarr = |&array: &usize| matches!(self.arrays[array].elements, Elements::Zarr(_));
        let threads = if by_array.keys().any(is_zarr) { threads } else { 1 };
        let work = Mutex::new(chunks());
        let found = Mutex::new(Found::default());
        let next = || work.lock().next();
        ThreadGroup::new(&Monitor::default()).run(threads.min(count), "sk-index", |group| {
            let mut regions = Vec::new();
            while let Some((array, chunk)) = next() {
                group.check()?;
                let result =
                    self.regions((array, chunk), &by_array[&array], &indexes, &mut regions);
                let mut found = found.lock();
                regions.drain(..).for_each(|stored| found.add(array, stored));
                match result {
                    Err(Error::Corrupt(_)) if found.all.damage.len() >= MOST_DAMAGE => break,
                    Err(error @ Error::Corrupt(_)) => found.all.damage.push(error),
                    result => result?.into_iter().for_each(|missing| found.note(missing)),
                }
                if found.missing > limits::MISSING_CHUNKS {
                    return Err(self.too_many(limits::MISSING_CHUNKS, "chunks that are not there"));
                }
            }
            Ok(())
        })?;
        Ok(found.into_inner().finish(&self.files.to_string()))
    }

    fn ensure_plausible(&self, arrays: &[usize]) -> Result<()> {
        let mut unreadable = arrays.iter().filter_map(|&n| self.arrays[n].info.as_unreadable());
        unreadable
            .next()
            .map_or(Ok(()), |array| Err(self.cannot_read(array).with_hint(Hint::SelectOthers)))
    }

    fn edges(&self, array: usize) -> Vec<Vec<usize>> {
        let Stored { info, elements, .. } = &self.arrays[array];
        if info.nbytes() == 0 {
            return vec![Vec::new(); info.shape.len()];
        }
        let grid = self.grid(array);
        let (chunks, is_plain) = match elements {
            Elements::Zarr(Zarr { metadata, .. }) => {
                (metadata.inner_chunks(), metadata.encoding.is_plain())
            }
            Elements::Encoded(..) => (&info.shape[..], false),
            Elements::Strided(..) => (grid.step(), false),
            _ => (&info.shape[..], true),
        };
        let slabs = raw::slabs(&Region::whole(chunks), info.dtype.size());
        let axes = info.shape.iter().zip(chunks).zip(if is_plain { slabs.step() } else { chunks });
        axes.map(|((&n, &chunk), &step)| {
            let starts = (0..n).step_by(chunk.max(1));
            starts.flat_map(|start| (start..(start + chunk).min(n)).step_by(step)).collect()
        })
        .collect()
    }

    fn split(&self, array: usize) -> Split {
        let Stored { info, sharding, .. } = &self.arrays[array];
        let parts = |names: &Vec<String>| {
            let mesh = sharding.iter().flat_map(|sharding| &sharding.mesh);
            mesh.filter(|(name, _)| names.contains(name))
                .fold(1, |n, (_, size)| size.saturating_mul(n))
        };
        // Orbax cuts a shard further when its replicas share the writing.
        let shard = match sharding {
            Some(sharding) => (info.shape.iter().enumerate())
                .map(|(axis, n)| n.div_ceil(sharding.spec.get(axis).map_or(1, parts).max(1)))
                .collect(),
            None => self.chunks(array).iter().zip(&info.shape).map(|(a, b)| *a.min(b)).collect(),
        };
        Split { shard, holders: Vec::new(), sharding: sharding.clone() }
    }

    fn stored_bytes(&self, threads: usize) -> Result<u64> {
        let mut databases = HashSet::new();
        let mut ranges = HashSet::new();
        let mut bytes = 0u64;
        let mut others = Vec::new();
        for (array, Stored { info, elements, .. }) in self.arrays.iter().enumerate() {
            match elements {
                Elements::Zarr(Zarr { keys, .. }) => match &keys.database {
                    Some(database) if databases.insert(Arc::as_ptr(database)) => {
                        let version = &database.version;
                        bytes = bytes.saturating_add(version.tree_bytes);
                        bytes = bytes.saturating_add(version.indirect_value_bytes);
                    }
                    Some(_) => {}
                    None => others.push((array, info.region())),
                },
                Elements::Encoded(extent, _) => bytes = bytes.saturating_add(extent.length()),
                // Tied weights are stored once.
                Elements::Strided(extent, _) => {
                    if extent.content.is_some() || ranges.insert((&extent.file, &extent.range)) {
                        bytes = bytes.saturating_add(extent.length());
                    }
                }
                Elements::Unreadable => {}
                _ => bytes = bytes.saturating_add(info.nbytes() as u64),
            }
        }
        let wanted: Vec<_> = others.iter().map(|(array, region)| (*array, region)).collect();
        let blocks = self.blocks(&wanted, threads)?.blocks;
        let stored = blocks.iter().filter(|block| !matches!(block.coding, Coding::Fill));
        Ok(stored.fold(bytes, |sum, block| sum.saturating_add(block.length)))
    }

    fn is_gone(&self) -> bool {
        self.watch.has_changed()
    }
}
