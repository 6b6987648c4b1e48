//! How a conversion divides its memory limit.

use crate::Result;
use crate::read::cut::Sizes;
use crate::runtime::Budget;

const DEFAULT_LIMIT: usize = 1 << 30;
/// Enough to keep an object store's requests in flight.
const USUAL_BATCH: usize = 128 << 20;
const SMALLEST_BATCH: usize = 1 << 20;

/// A memory limit in quarters: the batch being read, the batch in use, the reader's buffers and
/// the writer's.
#[derive(Clone, Copy)]
pub(crate) struct MemorySplit {
    pub quarter: Budget,
}

impl MemorySplit {
    pub fn new(memory_limit: Option<usize>) -> Result<Self> {
        let quarter = (memory_limit.unwrap_or(DEFAULT_LIMIT) / 4).max(SMALLEST_BATCH);
        Ok(Self { quarter: Budget { memory: quarter, ..Budget::new(memory_limit)? } })
    }

    /// For elements of `item_size` bytes.
    pub fn sizes(self, item_size: usize) -> Sizes {
        let most = self.quarter.memory;
        Sizes { usual: most.min(USUAL_BATCH) / item_size, most: most / item_size }
    }
}
