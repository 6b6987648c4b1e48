//! The catalog of every foreign format: each array is a zarr array, or raw bytes in a file.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use parking_lot::Mutex;
use shardkeep_array::{Dims, Region};
use shardkeep_format::ArrayInfo;
use shardkeep_format::native::SavedSharding;

use super::files::Files;
use super::keys::Extent;
use super::raw::{self, Raw};
use super::zarr::Zarr;
use crate::control::{Crew, Monitor};
use crate::load::{Block, Blocks, Catalog, Coding, DataFile, Split};
use crate::{Error, Result};

/// Past this much damage, the search for more ends.
const MOST_DAMAGE: usize = 1000;
/// Chunks that one warning names.
const MOST_NAMED: usize = 5;

pub(super) enum Elements {
    Zarr(Zarr),
    Raw(Raw),
    /// Why they cannot be had.
    Lost(String),
}

pub(super) struct Stored {
    pub info: ArrayInfo,
    pub elements: Elements,
    pub sharding: Option<SavedSharding>,
}

/// A block, less its array's and its file's numbers.
pub(super) struct Piece {
    pub region: Region,
    pub extent: Extent,
    pub coding: Coding,
}

pub(super) struct Foreign {
    pub files: Files,
    pub arrays: Vec<Stored>,
    /// Files that change whenever the checkpoint does, and their times when it was opened.
    pub witnesses: Vec<(String, SystemTime)>,
}

#[derive(Default)]
struct Found {
    all: Blocks,
    /// By name, and by the address of the content.
    numbers: HashMap<(Arc<str>, usize), usize>,
    guessed: Vec<String>,
}

impl Found {
    fn add(&mut self, array: usize, Piece { region, extent, coding }: Piece) {
        let (length, Extent { file, range, content }) = (extent.length(), extent);
        let address = content.as_ref().map_or(0, |bytes| Arc::as_ptr(bytes).addr());
        let file = *self.numbers.entry((file, address)).or_insert_with_key(|(name, _)| {
            self.all.files.push(DataFile { name: name.to_string(), size: None, content });
            self.all.files.len() - 1
        });
        let offset = range.start;
        let block = Block { array, region, file, offset, length, padding: 0, coding, hash: None };
        self.all.blocks.push(block);
    }

    fn finish(mut self, place: &str) -> Blocks {
        if !self.guessed.is_empty() {
            self.guessed.sort_unstable();
            let more = self.guessed.len().saturating_sub(MOST_NAMED);
            self.guessed.truncate(MOST_NAMED);
            self.guessed.extend((more > 0).then(|| format!("{more} more")));
            self.all.warnings.push(format!(
                "{place}: the fill value stands in for the missing chunks {}. Their writer may have \
                 left them out for holding nothing else, or they may be lost.",
                self.guessed.join(", ")
            ));
        }
        self.all
    }
}

impl Foreign {
    /// Returns the chunk's name if it was filled in on a guess.
    fn pieces(
        &self,
        (array, chunk): (usize, usize),
        wanted: &[&Region],
        out: &mut Vec<Piece>,
    ) -> Result<Option<String>> {
        match &self.arrays[array].elements {
            Elements::Zarr(zarr) => {
                return zarr.pieces(zarr.metadata.grid().cell(chunk), wanted, out);
            }
            Elements::Raw(raw) => raw.pieces(&self.arrays[array].info, wanted, out),
            Elements::Lost(why) => return Err(Error::Corrupt(why.clone())),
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
        let chunks = |(&array, regions): (&usize, &Vec<&Region>)| {
            let numbers = match &self.arrays[array].elements {
                Elements::Zarr(zarr) => raw::overlapping(&zarr.metadata.grid(), regions),
                _ => vec![0],
            };
            numbers.into_iter().map(move |number| (array, number))
        };
        let work: Vec<_> = by_array.iter().flat_map(chunks).collect();
        let (found, next) = (Mutex::new(Found::default()), AtomicUsize::new(0));
        Crew::new(&Monitor::default()).run(threads.min(work.len()), "sk-index", |crew| {
            let mut pieces = Vec::new();
            while let Some(&chunk) = work.get(next.fetch_add(1, Relaxed)) {
                crew.check()?;
                let result = self.pieces(chunk, &by_array[&chunk.0], &mut pieces);
                let mut found = found.lock();
                pieces.drain(..).for_each(|piece| found.add(chunk.0, piece));
                match result {
                    Err(Error::Corrupt(_)) if found.all.damage.len() >= MOST_DAMAGE => break,
                    Err(error @ Error::Corrupt(_)) => found.all.damage.push(error),
                    result => found.guessed.extend(result?),
                }
            }
            Ok(())
        })?;
        Ok(found.into_inner().finish(&self.files.place()))
    }

    fn edges(&self, array: usize) -> Vec<Vec<usize>> {
        let Stored { info, elements, .. } = &self.arrays[array];
        let (chunks, is_plain) = match elements {
            Elements::Zarr(Zarr { metadata, .. }) => {
                (metadata.inner_chunks(), metadata.encoding.is_plain())
            }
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
            mesh.filter(|axis| names.contains(&axis.0)).fold(1, |n, axis| axis.1.saturating_mul(n))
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
        let (mut databases, mut bytes, mut others) = (HashSet::new(), 0u64, Vec::new());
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
                _ => bytes = bytes.saturating_add(info.nbytes() as u64),
            }
        }
        let wanted: Vec<_> = others.iter().map(|(array, region)| (*array, region)).collect();
        let blocks = self.blocks(&wanted, threads)?.blocks;
        let stored = blocks.iter().filter(|block| !matches!(block.coding, Coding::Fill));
        Ok(stored.fold(bytes, |sum, block| sum.saturating_add(block.length)))
    }

    fn is_gone(&self) -> bool {
        self.witnesses.iter().any(|(file, time)| match self.files.store.modified(file) {
            Ok(now) => now != *time,
            Err(error) => error.kind() == std::io::ErrorKind::NotFound,
        })
    }
}
