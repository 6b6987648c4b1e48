//! The blocks of a zarr array.

use std::sync::Arc;

use shardkeep_array::{Grid, Region};
use shardkeep_format::zarr::{Metadata, Version, has_note};
use shardkeep_format::{ArrayInfo, Role, path};

use super::shard_indexes::ShardIndexes;
use crate::Result;
use crate::folder::unless_pointer;
use crate::formats::extent::{Extent, StoredRegion};
use crate::formats::ocdbt::keys::Keys;
use crate::formats::raw;
use crate::read::Coding;

/// What it means that a chunk is not there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Absent {
    /// Its writer wrote every chunk.
    Lost,
    /// Its writer left out those that hold only the fill value, and none can get lost unnoticed.
    Fill,
    /// Either, and there is no telling which. Zarr's specification says to take the fill value.
    Unclear,
    /// Either, and a save that was killed would look the same. So the caller must decide.
    Suspect,
}

pub(crate) struct Zarr {
    pub keys: Keys,
    pub prefix: String,
    pub metadata: Arc<Metadata>,
    pub absent: Absent,
    /// The one element of a chunk that is not there.
    fill: Extent,
}

/// A chunk that is not there, and so holds the fill value.
pub(crate) enum Missing {
    LeftOut,
    /// As [`Absent`] says, with the chunk's name.
    Unclear(String),
    Suspect(String),
}

impl Zarr {
    /// `None` if there is no array of this version under `prefix`.
    pub fn open(keys: &Keys, prefix: &str, version: Version) -> Result<Option<Self>> {
        let key = path::join(prefix, version.file());
        let Some(bytes) = keys.get(&key)? else { return Ok(None) };
        let metadata = match Metadata::decode(version, &bytes) {
            Err(_) if Metadata::is_group(&bytes) => return Ok(None),
            result => result.map_err(|error| keys.files.undecodable(&keys.name(&key), error))?,
        };
        // A writer leaves out only chunks of the fill value, so without one it stores them all.
        let is_dense = metadata.fill_value.is_none()
            || match version {
                Version::V3 => has_note(version, &bytes),
                Version::V2 => (keys.get(&path::join(prefix, version.attributes_file()))?)
                    .is_some_and(|attributes| has_note(version, &attributes)),
            };
        let absent = match &keys.database {
            _ if is_dense => Absent::Lost,
            Some(_) => Absent::Fill,
            None => Absent::Unclear,
        };
        let size = metadata.dtype.size();
        let element = metadata.fill_value.clone().unwrap_or_else(|| vec![0; size]);
        let fill =
            Extent { file: key.into(), range: 0..size as u64, content: Some(element.into()) };
        let keys = keys.clone();
        let prefix = prefix.into();
        Ok(Some(Self { keys, prefix, metadata: Arc::new(metadata), absent, fill }))
    }

    pub fn info(&self) -> ArrayInfo {
        let Metadata { shape, dtype, .. } = &*self.metadata;
        ArrayInfo { shape: shape.clone(), dtype: *dtype, role: Role::Array }
    }

    /// Where the index of a chunk is, if it is a shard in a database.
    pub fn shard_index(&self, number: usize) -> Result<Option<Extent>> {
        let (Some(sharding), Some(_)) = (&self.metadata.sharding, &self.keys.database) else {
            return Ok(None);
        };
        let chunk = self.metadata.grid().cell(number);
        let key = path::join(&self.prefix, &self.metadata.chunk_key(chunk.start()));
        let count = Grid::over(chunk, &sharding.chunks).count();
        Ok(self.keys.find(&key)?.and_then(|extent| {
            sharding.index_range(count, extent.length()).ok().map(|range| extent.part(range))
        }))
    }

    /// Adds the `wanted` regions of one chunk.
    pub fn regions(
        &self,
        chunk: Region,
        wanted: &[&Region],
        indexes: &ShardIndexes,
        out: &mut Vec<StoredRegion>,
    ) -> Result<Option<Missing>> {
        let key = path::join(&self.prefix, &self.metadata.chunk_key(chunk.start()));
        let Some(extent) = self.keys.find(&key)? else {
            self.fill(chunk, &key, out)?;
            return Ok(Some(match self.absent {
                Absent::Lost | Absent::Fill => Missing::LeftOut,
                Absent::Unclear => Missing::Unclear(self.keys.name(&key)),
                Absent::Suspect => Missing::Suspect(key),
            }));
        };
        let Some(sharding) = &self.metadata.sharding else {
            return self.add(chunk, &key, extent, wanted, out).map(|()| None);
        };
        let inner = Grid::over(chunk, &sharding.chunks);
        let length = extent.length();
        let damaged = |error: shardkeep_format::FormatError| self.damaged(&key, &extent, error);
        let range = sharding.index_range(inner.count(), length).map_err(damaged)?;
        let place = extent.part(range);
        let index = indexes.get(&place).map_or_else(|| self.keys.read(&place), Ok)?;
        let index = sharding.decode_index(&index, length).map_err(damaged)?;
        for number in raw::overlapping(&inner, wanted) {
            match index[number].clone() {
                Some(range) => {
                    self.add(inner.cell(number), &key, extent.part(range), wanted, out)?
                }
                None => self.fill(inner.cell(number), &key, out)?,
            }
        }
        Ok(None)
    }

    fn add(
        &self,
        region: Region,
        key: &str,
        extent: Extent,
        wanted: &[&Region],
        out: &mut Vec<StoredRegion>,
    ) -> Result<()> {
        if !self.metadata.encoding.is_plain() {
            out.push(StoredRegion {
                region,
                extent,
                coding: Coding::Chunk(Arc::clone(&self.metadata)),
            });
            return Ok(());
        }
        let item_size = self.metadata.dtype.size();
        let found = extent.length();
        let size = (region.len() * item_size) as u64;
        if found != size {
            let why = format!("has {found} bytes and not {size}");
            return Err(self.damaged(key, &extent, why));
        }
        raw::cut(&region, item_size, &extent, wanted, out);
        Ok(())
    }

    fn fill(&self, region: Region, key: &str, out: &mut Vec<StoredRegion>) -> Result<()> {
        if self.absent == Absent::Lost {
            return Err(self.keys.files.missing(&self.keys.name(key)));
        }
        out.push(StoredRegion { region, extent: self.fill.clone(), coding: Coding::Fill });
        Ok(())
    }

    fn damaged(&self, key: &str, extent: &Extent, why: impl ToString) -> crate::Error {
        let files = &self.keys.files;
        let why = why.to_string();
        match (&self.keys.database, files.open_if_there(&extent.file)) {
            (None, Ok(Some(mut file))) => {
                files.damaged(&extent.file, &unless_pointer(&mut *file, why))
            }
            _ => files.damaged(&format!("{key} in {}", extent.file), &why),
        }
    }
}
