//! How many threads and buffers a save may have.

use shardkeep_store::Tuning;

use super::encode::WriteBuffer;
use super::plan::TILE_BYTES;
use crate::runtime::Budget;

/// A worker's gathered tile, and the codec's frame.
const SCRATCH: usize = 2 * TILE_BYTES;
/// What patching adds: the base's tile as stored and decoded, and a buffer of patches.
const PATCH_SCRATCH: usize = 3 * TILE_BYTES;
/// With less memory, a save shares unchanged tiles but makes no patches.
const LEAST_FOR_PATCHES: usize = 8 << 20;
/// Each open pack in an object store holds a part, so few are open.
const PARTS_PER_LANE: usize = 8;
/// A lane only copies into its part, so it keeps up with several threads that encode.
const THREADS_PER_LANE: usize = 8;

/// More writes at once gain nothing on a file system: these already keep 128 MiB in flight.
const MOST_WRITERS: usize = 32;
/// Every process of a job opens as many packs, and a shared file system pays for each.
const MOST_LANES: usize = 16;
/// Smaller saves use fewer lanes, and so make fewer files.
const BYTES_PER_LANE: u64 = 128 << 20;
/// In memory a file is cheap, but only one worker at a time can write to it. This many lanes take all
/// that a host's memory can.
const MOST_LANES_IN_MEMORY: usize = 64;
const BYTES_PER_LANE_IN_MEMORY: u64 = 32 << 20;

/// How many threads and buffers fit a budget.
#[derive(Debug)]
pub(super) struct Sizing {
    pub workers: usize,
    /// Those of the workers that start only once a base is being read, which makes workers wait.
    pub spare_workers: usize,
    pub writers: usize,
    /// The most packs that may be open at once, beside the side lane's.
    pub lanes: usize,
    /// The most parts that may be on their way to an object store at once.
    pub parts: usize,
    pub buffers: usize,
    pub buffer_size: usize,
    /// Whether the workers have the memory to make patches.
    pub allows_patches: bool,
}

impl Sizing {
    pub fn new(budget: Budget, tuning: Tuning, bytes: u64, has_base: bool) -> Self {
        let budget = budget.suited_to(tuning);
        if !has_base || budget.memory < LEAST_FOR_PATCHES + 4 * tuning.part_size {
            return Self::with_scratch(budget, tuning, bytes, SCRATCH);
        }
        // The pack of patches holds a part too.
        let memory = budget.memory - tuning.part_size;
        let threads = budget.threads + tuning.in_flight;
        let shared = Budget { memory, threads, ..budget };
        let sizing = Self::with_scratch(shared, tuning, bytes, SCRATCH + PATCH_SCRATCH);
        let spare_workers = sizing.workers.saturating_sub(budget.threads);
        Self { spare_workers, allows_patches: true, ..sizing }
    }

    fn with_scratch(budget: Budget, tuning: Tuning, bytes: u64, scratch: usize) -> Self {
        if tuning.part_size == 0 {
            return Self::within(budget, tuning, bytes, scratch);
        }
        // Up to two thirds of the memory go to the parts that an object store holds. One is spare, for
        // the end of a pack.
        let held = (budget.memory / 3 * 2 / tuning.part_size).max(3) - 1;
        let most_lanes = (budget.threads / THREADS_PER_LANE).clamp(4, 16);
        let lanes = held.div_ceil(PARTS_PER_LANE + 1).min(most_lanes);
        let parts = held - lanes;
        let memory = budget.memory.saturating_sub((parts + lanes) * tuning.part_size);
        // Writers only copy into parts. A lane's second one goes on while the first finishes a pack.
        let tuning = Tuning { in_flight: 2 * lanes, ..tuning };
        let lanes = lanes.min(lanes_for(bytes, BYTES_PER_LANE));
        Self { lanes, parts, ..Self::within(Budget { memory, ..budget }, tuning, bytes, scratch) }
    }

    fn within(budget: Budget, tuning: Tuning, bytes: u64, scratch: usize) -> Self {
        let useful = (bytes as usize).div_ceil(tuning.write_size).max(1);
        let per_worker = scratch + 2 * WriteBuffer::SMALLEST;
        let workers = budget.threads.min(budget.memory / per_worker).clamp(1, useful);
        let is_in_memory = tuning.in_flight == 0;
        let most_lanes = match is_in_memory {
            true => lanes_for(bytes, BYTES_PER_LANE_IN_MEMORY).min(MOST_LANES_IN_MEMORY),
            false => lanes_for(bytes, BYTES_PER_LANE).min(MOST_LANES),
        };
        // Of two workers on a lane in memory, one encodes while the other writes. A third would wait.
        let workers = if is_in_memory { workers.min(2 * most_lanes) } else { workers };
        let room = budget.memory.saturating_sub(workers * scratch);
        // More workers deserve more requests in flight, and as many buffers again queue behind those.
        let in_flight = tuning.in_flight.max((workers / 2).min(MOST_WRITERS));
        let writers = if is_in_memory { 0 } else { in_flight.min(useful) };
        let wanted = workers + 2 * writers;
        let whole_tiles = room / wanted / WriteBuffer::SMALLEST * WriteBuffer::SMALLEST;
        let buffer_size =
            whole_tiles.min(tuning.write_size).min(bytes as usize).max(WriteBuffer::SMALLEST);
        let buffers = (room / buffer_size).clamp(workers + 1, wanted.max(workers + 1));
        let writers = writers.min((buffers - workers).div_ceil(2));
        let lanes = most_lanes.min(if is_in_memory { workers } else { writers });
        let (spare_workers, parts, allows_patches) = (0, 0, false);
        Self { workers, spare_workers, writers, lanes, parts, buffers, buffer_size, allows_patches }
    }
}

fn lanes_for(bytes: u64, per_lane: u64) -> usize {
    (bytes.div_ceil(per_lane) as usize).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::default_memory;

    #[test]
    fn buffers_keep_their_size_and_packs_stay_few_on_200_cores() {
        let disk =
            Tuning { write_size: 4 << 20, read_size: 0, read_gap: 0, in_flight: 4, part_size: 0 };
        let tmpfs = Tuning { in_flight: 0, ..disk };
        let sizing = |threads, tuning, bytes| {
            let memory = default_memory(threads, || Some(1 << 40));
            Sizing::new(Budget { memory, threads, is_limited: false }, tuning, bytes, false)
        };
        for threads in 1..=200 {
            let sizing = sizing(threads, disk, 1 << 40);
            assert_eq!(sizing.workers, threads);
            assert!(sizing.buffer_size >= 3 << 20 && sizing.lanes <= 16, "{sizing:?}");
        }
        let counts = |sizing: Sizing| (sizing.workers, sizing.writers, sizing.lanes);
        assert_eq!(counts(sizing(2, disk, 1 << 40)), (2, 4, 4));
        assert_eq!(counts(sizing(200, disk, 1 << 40)), (200, 32, 16));
        assert_eq!(counts(sizing(200, disk, 100 << 20)), (25, 12, 1));
        assert_eq!(counts(sizing(200, disk, 0)), (1, 1, 1));
        assert_eq!(counts(sizing(2, tmpfs, 1 << 40)), (2, 0, 2));
        assert_eq!(counts(sizing(200, tmpfs, 1 << 40)), (128, 0, 64));
        assert_eq!(counts(sizing(200, tmpfs, 1 << 30)), (64, 0, 32));
    }

    #[test]
    fn the_default_memory_grows_with_the_cores_as_far_as_it_is_free() {
        let mib = |threads, free: u64| default_memory(threads, || Some(free << 20)) >> 20;
        assert_eq!([mib(2, 1 << 20), mib(64, 1 << 20), mib(200, 1 << 20)], [128, 512, 1600]);
        assert_eq!([mib(200, 2000), mib(200, 0)], [500, 128]);
    }

    #[test]
    fn the_pipeline_fits_its_budget_on_any_host() {
        let disk =
            Tuning { write_size: 4 << 20, read_size: 0, read_gap: 0, in_flight: 4, part_size: 0 };
        let bucket = Tuning { write_size: 2 << 20, in_flight: 32, part_size: 8 << 20, ..disk };
        let sizing = |memory, threads, tuning, has_base| {
            Sizing::new(Budget { memory, threads, is_limited: true }, tuning, 1 << 40, has_base)
        };
        for (threads, has_base) in [1, 2, 16, 200].into_iter().flat_map(|n| [(n, false), (n, true)])
        {
            for (tuning, least) in [(disk, 4 << 20), (bucket, 20 << 20)] {
                for memory in
                    [least, least + (4 << 20), least + (6 << 20), 40 << 20, 64 << 20, 1 << 30]
                {
                    let sizing = sizing(memory, threads, tuning, has_base);
                    let (lanes, scratch) = match sizing.allows_patches {
                        true => (sizing.lanes + 1, SCRATCH + PATCH_SCRATCH),
                        false => (sizing.lanes, SCRATCH),
                    };
                    let parts = (sizing.parts + lanes) * tuning.part_size;
                    let own = sizing.buffers * sizing.buffer_size + sizing.workers * scratch;
                    assert!(own + parts <= memory, "{sizing:?}");
                    assert!(sizing.writers > 0 && sizing.buffers > sizing.workers, "{sizing:?}");
                }
            }
        }
        assert_eq!(sizing(512 << 20, 100, disk, false).workers, 100);
        let roomy = sizing(6 << 30, 16, bucket, false);
        assert_eq!((roomy.parts, roomy.lanes, roomy.writers), (507, 4, 8));
    }
}
