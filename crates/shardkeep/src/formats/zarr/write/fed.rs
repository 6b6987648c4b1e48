//! Writes the tiles of a save's feed as they arrive, each as one chunk of a database.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use shardkeep_array::Region;
use shardkeep_format::Hash;
use shardkeep_format::native::Tile;
use shardkeep_store::sync::Mutex;

use super::chunks::{PendingChunk, Workload};
use super::{Export, ZarrPiece};
use crate::formats::native::write::Intake;
use crate::formats::native::write::agreement::tile_digest;
use crate::runtime::receive;
use crate::{Error, Result};

impl Export {
    /// Writes until the feed ends. `arrays` has, for each spec of the plan, its array here.
    /// Returns the digests of the arrays that the plan compares between processes.
    pub(crate) fn write_fed(&self, intake: Intake, arrays: &[usize]) -> Result<Vec<Hash>> {
        let Intake { plan, batches } = intake;
        let Some(first) = self.kvstores.first() else { return Ok(Vec::new()) };
        let mut by_position = vec![0; arrays.len()];
        for (spec, &array) in arrays.iter().enumerate() {
            by_position[plan.position(spec).unwrap_or(spec)] = array;
        }
        let mut workload = Workload::default();
        let mut expected = 0;
        for (position, tile, _) in plan.own_tiles() {
            expected += 1;
            if tile.writer != plan.process {
                continue;
            }
            let metadata = self.metadata(by_position[position]);
            let size = metadata.chunks.iter().product::<usize>() * metadata.dtype.size();
            workload.chunks += 1;
            workload.database_bytes += size;
            workload.largest = size.max(workload.largest);
        }
        workload.total = workload.database_bytes as u64;
        let received = AtomicUsize::new(0);
        let digests = Mutex::new(BTreeMap::<usize, u128>::new());
        self.write_chunks(&workload, first.store.tuning(), |group| {
            let Some(batch) = receive(group, &batches)? else { return Ok(None) };
            received.fetch_add(batch.len(), Relaxed);
            let mut elements = Vec::new();
            for (held, tile) in batch.iter().filter(|(held, _)| plan.compare[held.array]) {
                let view = &held.piece.view;
                elements.resize(tile.region.len() * view.dtype().size(), 0);
                view.gather((*held.piece.bytes).as_ref(), &tile.region, &mut elements);
                let digest = tile_digest(tile, Hash::of(&elements));
                *digests.lock().entry(held.array).or_default() ^= digest;
            }
            let own = batch.into_iter().filter(|(_, tile)| tile.writer == plan.process);
            let chunks = own.map(|(held, tile)| {
                let array = by_position[held.array];
                let view = held.piece.view.clone();
                let piece = Arc::new(ZarrPiece { array, view, bytes: held });
                PendingChunk { array, region: self.chunk_of(array, &tile), pieces: vec![piece] }
            });
            Ok(Some(chunks.collect()))
        })?;
        self.monitor.check()?;
        if received.into_inner() != expected {
            return Err(Error::mismatch("the save was not given each chunk exactly once"));
        }
        Ok(digests.into_inner().into_values().map(Hash).collect())
    }

    /// A tile ends with its array, and a chunk has its full size.
    fn chunk_of(&self, array: usize, tile: &Tile) -> Region {
        let corner = tile.region.start().iter().zip(&self.metadata(array).chunks);
        Region::new(corner.map(|(&start, &length)| start..start + length))
    }
}
