//! What bounds and watches the reads of one operation, and the memory that they hand on.

use std::sync::Arc;

use shardkeep_array::Buffer;
use shardkeep_format::codec::Decoder;
use shardkeep_store::sync::Mutex;

use super::chunks::Unpacker;
use crate::runtime::{Budget, Monitor};

/// What one thread keeps between requests.
#[derive(Default)]
pub(super) struct Desk {
    pub fetched: Buffer,
    pub decoded: Buffer,
    pub decoder: Decoder,
    pub unpacker: Unpacker,
}

/// The desks of threads that have ended. In a run of short reads, the page faults of new ones would
/// cost as much as the reading.
#[derive(Clone, Default)]
pub struct Desks(Arc<Mutex<Vec<Desk>>>);

pub struct Reading<'a> {
    pub budget: Budget,
    pub monitor: &'a Monitor,
    pub desks: Desks,
}

impl<'a> Reading<'a> {
    pub fn new(budget: Budget, monitor: &'a Monitor) -> Self {
        Self { budget, monitor, desks: Desks::default() }
    }

    /// Under a memory limit no desk is kept: the next read may have a smaller share of it.
    pub(super) fn at_desk<T>(&self, work: impl FnOnce(&mut Desk) -> T) -> T {
        let mut desk = self.desks.0.lock().pop().unwrap_or_default();
        let result = work(&mut desk);
        if !self.budget.is_limited {
            self.desks.0.lock().push(desk);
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
            reading.at_desk(|desk| desk.fetched.reserve(4096).map(drop)).unwrap();
            assert_eq!(reading.at_desk(|desk| desk.fetched.len()), kept);
        }
    }
}
