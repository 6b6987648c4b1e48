//! Some tiles of a version in host memory.
//!
//! A clone shares the tiles, and a shared tile is copied before it is changed. So a full version or
//! a load can take its time over one version while the next ones arrive.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use shardkeep_array::{Arena, Buffer, ensure_capacity};
use shardkeep_format::live::Part;
use shardkeep_format::native::{Manifest, Tile};
use shardkeep_store::Reader;
use shardkeep_store::sync::Mutex;

use crate::{Error, Result};

/// Each with its array's position, in ascending order. A tile's place here is its slot.
pub(super) type Tiles = Arc<[(usize, Tile)]>;

pub(super) struct HostCopy {
    pub tiles: Tiles,
    bytes: Vec<Mutex<Arc<Buffer>>>,
}

fn key((array, tile): &(usize, Tile)) -> (usize, u64) {
    (*array, tile.number)
}

/// Whether a part of a patch may change any of `tiles`.
pub(super) fn has_any_of(tiles: &Tiles, part: &Part) -> bool {
    let from_first = &tiles[tiles.partition_point(|tile| key(tile) < part.first)..];
    let mut within = from_first.iter().take_while(|tile| key(tile) <= part.last);
    within.any(|(_, tile)| tile.writer == part.process)
}

impl HostCopy {
    /// Tiles of zeros.
    pub fn allocate(manifest: &Manifest, mut tiles: Vec<(usize, Tile)>) -> Result<Self> {
        tiles.sort_unstable_by_key(key);
        tiles.dedup_by_key(|tile| key(tile));
        let sizes = (tiles.iter())
            .map(|(array, tile)| tile.region.len() * manifest.arrays[*array].info.dtype.size());
        let total = sizes.clone().fold(0, usize::saturating_add);
        ensure_capacity(total).map_err(Error::resources)?;
        let mut arena = Arena::new(total);
        let bytes = sizes.map(|size| arena.allocate(size).map(Arc::new).map(Mutex::new));
        let bytes = bytes.collect::<io::Result<_>>().map_err(Error::resources)?;
        Ok(Self { tiles: tiles.into(), bytes })
    }

    /// The slot of a tile, by its array's position and its number.
    pub fn slot(&self, wanted: (usize, u64)) -> Option<usize> {
        self.tiles.binary_search_by_key(&wanted, key).ok()
    }

    pub fn get(&self, slot: usize) -> SharedTile {
        SharedTile(Arc::clone(&self.bytes[slot].lock()))
    }

    pub fn change<T>(&self, slot: usize, change: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        let mut shared = self.bytes[slot].lock();
        if let Some(own) = Arc::get_mut(&mut shared) {
            return Ok(change(own));
        }
        let mut own = Arena::new(shared.len()).allocate(shared.len()).map_err(Error::resources)?;
        own.copy_from_slice(&shared);
        let result = change(&mut own);
        *shared = Arc::new(own);
        Ok(result)
    }

    /// The memory of each tile, in a copy that has shared none yet.
    pub fn with_memory<T>(&self, fill: impl FnOnce(Vec<&mut [u8]>) -> T) -> T {
        let mut guards = Vec::from_iter(self.bytes.iter().map(Mutex::lock));
        let memory = guards.iter_mut().map(|tile| Arc::get_mut(tile).map(|own| &mut own[..]));
        fill(memory.map(Option::unwrap_or_default).collect())
    }
}

impl Clone for HostCopy {
    fn clone(&self) -> Self {
        let bytes = self.bytes.iter().map(|tile| Mutex::new(Arc::clone(&tile.lock()))).collect();
        Self { tiles: Arc::clone(&self.tiles), bytes }
    }
}

/// A tile's bytes, which never change.
pub(super) struct SharedTile(Arc<Buffer>);

impl AsRef<[u8]> for SharedTile {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// The loader takes each tile for a file.
impl Reader for SharedTile {
    fn size(&self) -> u64 {
        self.0.len() as u64
    }

    fn fetch(&mut self, range: Range<u64>, scratch: &mut Buffer) -> io::Result<Range<usize>> {
        let length = (range.end - range.start) as usize;
        self.read_in_place(range.start, &mut [scratch.reserve(length)?]).map(|_| 0..length)
    }

    fn read_in_place(&mut self, offset: u64, parts: &mut [&mut [u8]]) -> io::Result<bool> {
        let mut rest = self.0.get(offset as usize..).unwrap_or_default();
        for part in parts {
            part.copy_from_slice(rest.split_off(..part.len()).ok_or(ErrorKind::UnexpectedEof)?);
        }
        Ok(true)
    }
}
