//! What the reads of one operation share: a budget, a monitor and a pool of buffers.

use std::sync::Arc;

use shardkeep_array::Buffer;
use shardkeep_store::sync::{Condvar, Mutex};

use super::arrivals::PieceMemory;
use super::chunks::Unpacker;
use super::tiles::TileDecoder;
use crate::runtime::{Budget, Monitor, POLL};

/// What one thread keeps between requests.
#[derive(Default)]
pub(super) struct ReadBuffers {
    pub fetched: Buffer,
    pub tiles: TileDecoder,
    pub unpacker: Unpacker,
}

/// The buffers of all reading threads of an operation. In a run of short reads, the page faults of
/// new ones would cost as much as the reading.
#[derive(Clone, Default)]
pub struct BufferPool(Arc<Pool>);

#[derive(Default)]
struct Pool {
    /// Held by the read that is starting its threads, so that reads finish one after another.
    turn: Mutex<()>,
    stock: Mutex<Stock>,
    returned: Condvar,
    pieces: Arc<PieceMemory>,
}

impl BufferPool {
    pub(super) fn pieces(&self) -> &Arc<PieceMemory> {
        &self.0.pieces
    }
}

#[derive(Default)]
struct Stock {
    idle: Vec<ReadBuffers>,
    leased: usize,
}

/// One thread's buffers, which go back to the pool when this is dropped.
pub(super) struct Lease<'a> {
    buffers: ReadBuffers,
    reading: &'a Reading<'a>,
}

impl Lease<'_> {
    pub fn buffers(&mut self) -> &mut ReadBuffers {
        &mut self.buffers
    }
}

impl Drop for Lease<'_> {
    /// Under a memory limit no buffers are kept: the next read may have a smaller share of it.
    fn drop(&mut self) {
        let Reading { budget, pool: BufferPool(pool), .. } = self.reading;
        let kept = Some(std::mem::take(&mut self.buffers)).filter(|_| !budget.is_limited);
        let mut stock = pool.stock.lock();
        stock.idle.extend(kept);
        stock.leased -= 1;
        pool.returned.notify_one();
    }
}

pub struct Reading<'a> {
    pub budget: Budget,
    pub monitor: &'a Monitor,
    pub pool: BufferPool,
}

impl<'a> Reading<'a> {
    pub fn new(budget: Budget, monitor: &'a Monitor) -> Self {
        Self { budget, monitor, pool: BufferPool::default() }
    }

    /// Yields a lease whenever the pool has fewer than `most` out. Other reads get none until the
    /// iterator is dropped. A cancellation ends the waits too, since it ends the leases' threads.
    pub(super) fn leases(&self, most: usize) -> impl Iterator<Item = Lease<'_>> {
        let pool = &*self.pool.0;
        let turn = pool.turn.lock();
        std::iter::repeat_with(move || {
            let _held = &turn;
            let mut stock = pool.stock.lock();
            while stock.leased >= most {
                stock = pool.returned.wait_for(stock, POLL);
            }
            stock.leased += 1;
            Lease { buffers: stock.idle.pop().unwrap_or_default(), reading: self }
        })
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
            reading.leases(1).next().unwrap().buffers().fetched.reserve(4096).unwrap();
            assert_eq!(reading.leases(1).next().unwrap().buffers().fetched.len(), kept);
        }
    }

    #[test]
    fn a_later_read_gets_a_thread_when_one_of_an_earlier_read_ends() {
        let monitor = Monitor::default();
        let reading = Reading::new(Budget::new(None).unwrap(), &monitor);
        let mut earlier: Vec<_> = reading.leases(2).take(2).collect();
        earlier[1].buffers().fetched.reserve(4096).unwrap();
        std::thread::scope(|scope| {
            let later = scope.spawn(|| reading.leases(2).next().unwrap().buffers().fetched.len());
            std::thread::sleep(2 * POLL);
            assert!(!later.is_finished());
            earlier.pop();
            assert_eq!(later.join().unwrap(), 4096);
        });
    }
}
