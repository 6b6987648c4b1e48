//! Copies one process's index and packs, byte for byte, and checks every tile on the way.

use shardkeep_format::native::FileName;
use shardkeep_store::IfExists;

use super::check::{TileReader, merge_reads};
use crate::folder::{Folder, NewFile, ReadFolder};
use crate::formats::native::read::StoredTile;
use crate::runtime::{Monitor, map_in_parallel};
use crate::{Error, Result};

const READ_SIZE: usize = 4 << 20;
const PACKS_AT_ONCE: usize = 8;

/// The packs of one process, as its index describes them.
pub(crate) struct PackCopy<'a> {
    /// The name and the size of each pack, by number.
    pub packs: Vec<(FileName, u64)>,
    pub tiles: Vec<StoredTile>,
    /// Each tile comes from the first of these that has it intact.
    pub sources: &'a [ReadFolder],
    pub target: &'a Folder,
    pub monitor: &'a Monitor,
}

impl PackCopy<'_> {
    /// Each pack appears whole or not at all, and replaces what had its name.
    pub fn run(mut self) -> Result<()> {
        self.tiles.sort_unstable_by_key(|tile| (tile.record.pack, tile.record.offset));
        let by_pack: Vec<_> = self.tiles.chunk_by(|a, b| a.record.pack == b.record.pack).collect();
        map_in_parallel(&by_pack, PACKS_AT_ONCE, |tiles| self.copy_pack(tiles)).map(drop)
    }

    fn copy_pack(&self, tiles: &[StoredTile]) -> Result<()> {
        let (name, size) = self.packs[tiles[0].record.pack as usize];
        let mut output =
            self.target.new_file(&name.to_string(), IfExists::Replace, size, READ_SIZE)?;
        let mut readers: Vec<_> =
            self.sources.iter().map(|source| (source, TileReader::default())).collect();
        for run in merge_reads(tiles, 0, READ_SIZE) {
            self.monitor.check()?;
            copy_tiles(run, &mut readers, &mut output)?;
            self.monitor.advance(run.iter().map(|tile| tile.size as u64).sum());
        }
        output.fill_with_zeros(size)?;
        output.finish().map(drop)
    }
}

fn copy_tiles(
    tiles: &[StoredTile],
    readers: &mut [(&ReadFolder, TileReader)],
    output: &mut NewFile<'_>,
) -> Result<()> {
    let name = output.name().to_owned();
    let Some(((source, reader), others)) = readers.split_first_mut() else {
        return Err(Error::corrupt(format!("{}: no host has {name}", output.folder)));
    };
    let mut visited = 0;
    let result = reader.read_pack(tiles, source, &name, |record, intact| {
        visited += 1;
        match intact {
            // Tiles with equal contents may share their bytes.
            _ if record.offset < output.position() => Ok(()),
            Some(tile) => {
                output.fill_with_zeros(record.offset).and_then(|()| output.write(tile.stored))
            }
            None if others.is_empty() => Err(Error::corrupt(format!(
                "{source}: {name} fails its checksum at byte {}",
                record.offset
            ))),
            None => copy_tiles(&tiles[visited - 1..visited], others, output),
        }
    });
    match result {
        Err(Error::Storage { .. }) if visited == 0 && !others.is_empty() => {
            copy_tiles(tiles, others, output)
        }
        result => result,
    }
}
