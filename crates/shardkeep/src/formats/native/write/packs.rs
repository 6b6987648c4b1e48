//! The packs of one process, written through several lanes at once.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use shardkeep_format::native::{FileName, Record, SaveId};
use shardkeep_store::Writer;
use shardkeep_store::sync::Mutex;

use super::encode::WriteBuffer;
use crate::Result;
use crate::error::During;
use crate::folder::Folder;
use crate::runtime::map_in_parallel;

/// A lane starts a new pack once this much has gone to its last.
const PACK_BYTES: u64 = 1 << 30;

struct Pack {
    number: u32,
    writer: Box<dyn Writer>,
    records: Mutex<Vec<Record>>,
}

#[derive(Default)]
struct Lane {
    open: Option<Arc<Pack>>,
    /// Bytes sent to the open pack, and to all.
    filled: u64,
    total: u64,
}

/// Several files take writes at once, since buffered writes to one file hold its lock.
pub(super) struct Packs<'a> {
    pub store: &'a Folder,
    id: SaveId,
    process: u32,
    lanes: Vec<Mutex<Lane>>,
    /// Takes patches, and then the tiles that are moved out of a base's packs. They stay in use for
    /// a shorter or a longer time than new tiles do, and a later save can keep a pack only if most
    /// of it is in use.
    side_lane: Mutex<Lane>,
    expected_per_lane: u64,
    count: AtomicU32,
    finished: Mutex<Packed>,
}

/// The finished packs: their sizes by number, and their tiles.
#[derive(Default)]
pub(super) struct Packed {
    pub sizes: Vec<u64>,
    pub records: Vec<Record>,
}

impl<'a> Packs<'a> {
    pub fn new(store: &'a Folder, id: SaveId, process: u32, expected: u64, lanes: usize) -> Self {
        Self {
            store,
            id,
            process,
            lanes: (0..lanes).map(|_| Mutex::default()).collect(),
            side_lane: Mutex::default(),
            expected_per_lane: expected.div_ceil(lanes as u64),
            count: AtomicU32::new(0),
            finished: Mutex::default(),
        }
    }

    pub fn name(&self, number: u32) -> String {
        FileName::Pack { id: self.id, process: self.process, number }.to_string()
    }

    /// Sets a number aside for a pack. Whoever takes one accounts for its size.
    pub fn next_number(&self) -> u32 {
        self.count.fetch_add(1, Relaxed)
    }

    /// Writes out and empties `buffer`, in the lane of thread `thread`.
    pub fn append(&self, thread: usize, buffer: &mut WriteBuffer) -> Result<()> {
        self.append_to(&self.lanes[thread % self.lanes.len()], self.expected_per_lane, buffer)
    }

    /// The same in the side lane, which will take about `expected` bytes in all.
    pub fn append_aside(&self, buffer: &mut WriteBuffer, expected: u64) -> Result<()> {
        self.append_to(&self.side_lane, expected, buffer)
    }

    /// Finishes the side lane's pack, while no thread appends to it. What follows gets a new one.
    pub fn finish_aside(&self) -> Result<()> {
        let lane = std::mem::take(&mut *self.side_lane.lock());
        lane.open.map_or(Ok(()), |pack| self.finish_pack(&pack))
    }

    fn append_to(&self, lane: &Mutex<Lane>, expected: u64, buffer: &mut WriteBuffer) -> Result<()> {
        let length = buffer.records.iter().map(|record| u64::from(record.length)).sum();
        let (pack, full) = self.pack_for(&mut lane.lock(), expected, length)?;
        let written = pack.writer.append(buffer.seal(pack.writer.alignment()));
        let start = written.during("write", self.store, &self.name(pack.number))?;
        let place =
            |record: Record| Record { pack: pack.number, offset: start + record.offset, ..record };
        pack.records.lock().extend(buffer.records.drain(..).map(place));
        // The last to let go of a full pack finishes it, since an open upload holds memory.
        let mut ours = [Some(pack), full].into_iter().flatten().filter_map(Arc::into_inner);
        ours.try_for_each(|pack| self.finish_pack(&pack))
    }

    /// The pack that takes `length` more bytes, and the full one that it replaces.
    fn pack_for(
        &self,
        lane: &mut Lane,
        expected: u64,
        length: u64,
    ) -> Result<(Arc<Pack>, Option<Arc<Pack>>)> {
        let packs = match &lane.open {
            Some(pack) if lane.filled + length <= PACK_BYTES => (Arc::clone(pack), None),
            _ => {
                let number = self.next_number();
                let name = self.name(number);
                let hint = expected.saturating_sub(lane.total).clamp(length, PACK_BYTES);
                let writer = self.store.create_large(&name, hint)?;
                let pack = Arc::new(Pack { number, writer, records: Mutex::default() });
                lane.filled = 0;
                (Arc::clone(&pack), lane.open.replace(pack))
            }
        };
        lane.filled += length;
        lane.total += length;
        Ok(packs)
    }

    fn finish_pack(&self, pack: &Pack) -> Result<()> {
        let mut records = pack.records.lock();
        let size = records.iter_mut().max_by_key(|record| record.offset).map_or(0, |last| {
            last.padding = 0;
            last.offset + u64::from(last.length)
        });
        pack.writer.finish(size).during("sync", self.store, &self.name(pack.number))?;
        let mut finished = self.finished.lock();
        finished.sizes.resize(self.count.load(Relaxed) as usize, 0);
        finished.sizes[pack.number as usize] = size;
        finished.records.append(&mut records);
        Ok(())
    }

    /// Makes every pack durable. Numbers that were only set aside get the size 0.
    pub fn finish(&self) -> Result<Packed> {
        let open: Vec<_> = self
            .lanes
            .iter()
            .chain([&self.side_lane])
            .filter_map(|lane| lane.lock().open.take())
            .collect();
        map_in_parallel(&open, self.store.tuning().in_flight, |pack| self.finish_pack(pack))?;
        let mut packed = std::mem::take(&mut *self.finished.lock());
        packed.sizes.resize(self.count.load(Relaxed) as usize, 0);
        Ok(packed)
    }
}
