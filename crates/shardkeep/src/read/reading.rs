//! What bounds and watches the reads of one operation, and the memory that they hand on.

use std::sync::Arc;

use shardkeep_array::Buffer;
use shardkeep_format::codec::Decoder;
use shardkeep_store::sync::Mutex;

use super::chunks::Unpacker;
use crate::runtime::{Budget, Monitor};

/// What one thread keeps between requests.
#[derive(Default)]
pub(super) struct ReadBuffers {
    pub fetched: Buffer,
    pub decoded: Buffer,
    pub decoder: Decoder,
    pub unpacker: Unpacker,
}

/// The buffers of threads that have ended. In a run of short reads, the page faults of new ones would
/// cost as much as the reading.
#[derive(Clone, Default)]
pub struct BufferPool(Arc<Mutex<Vec<ReadBuffers>>>);

pub struct Reading<'a> {
    pub budget: Budget,
    pub monitor: &'a Monitor,
    pub pool: BufferPool,
}

impl<'a> Reading<'a> {
    pub fn new(budget: Budget, monitor: &'a Monitor) -> Self {
        Self { budget, monitor, pool: BufferPool::default() }
    }

    /// Under a memory limit no buffers are kept: the next read may have a smaller share of it.
    pub(super) fn with_buffers<T>(&self, work: impl FnOnce(&mut ReadBuffers) -> T) -> T {
        let mut buffers = self.pool.0.lock().pop().unwrap_or_default();
        let result = work(&mut buffers);
        if !self.budget.is_limited {
            self.pool.0.lock().push(buffers);
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_handed_on_unless_it_is_limited() {
        for (limit, kept) in [(None, 4096), (Some(1 << 30), 0)] {
            let monitor = Monitor::default();
            let reading = Reading::new(Budget::new(limit).unwrap(), &monitor);
            reading.with_buffers(|buffers| buffers.fetched.reserve(4096).map(drop)).unwrap();
            assert_eq!(reading.with_buffers(|buffers| buffers.fetched.len()), kept);
        }
    }
}
