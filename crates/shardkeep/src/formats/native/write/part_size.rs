//! How large the parts of an upload are. A service takes only so many requests a second, however
//! many processes send them, so parts grow with the job.

use shardkeep_store::Tuning;

use crate::folder::Folder;
use crate::runtime::Budget;

/// Parts double at each of these numbers of processes.
const LARGER_FROM: [u32; 3] = [128, 512, 2048];
/// They grow only while this many fit the memory, so that several can be on their way.
const FEWEST_IN_MEMORY: usize = 8;

/// Sets the store's part size, and returns the budget for the save. Larger parts get no more memory.
pub(crate) fn fit_parts_to_job(store: &Folder, budget: Budget, processes: u32) -> Budget {
    let tuning = store.tuning();
    let suited = budget.suited_to(tuning);
    let size = part_size(tuning, suited.memory, processes);
    if size == tuning.part_size {
        return budget;
    }
    store.store().set_part_size(size);
    Budget { is_limited: true, ..suited }
}

fn part_size(tuning: Tuning, memory: usize, processes: u32) -> usize {
    let doublings = LARGER_FROM.iter().filter(|&&from| processes >= from).count();
    (tuning.part_size << doublings).min(memory / FEWEST_IN_MEMORY).max(tuning.part_size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_grow_with_the_job_as_far_as_the_memory_allows() {
        let bucket =
            Tuning { write_size: 0, read_size: 0, read_gap: 0, in_flight: 32, part_size: 8 << 20 };
        let sizes = |tuning, memory| {
            [1, 127, 128, 1024, 4096].map(|processes| part_size(tuning, memory, processes) >> 20)
        };
        assert_eq!(sizes(bucket, 512 << 20), [8, 8, 16, 32, 64]);
        assert_eq!(sizes(bucket, 160 << 20), [8, 8, 16, 20, 20]);
        assert_eq!(sizes(bucket, 20 << 20), [8; 5]);
        assert_eq!(sizes(Tuning { part_size: 0, ..bucket }, 512 << 20), [0; 5]);
    }
}
