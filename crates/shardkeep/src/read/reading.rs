//! What the reads of one operation share: a budget, a monitor and a pool of buffers.

use std::collections::VecDeque;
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
    stock: Mutex<Stock>,
    changed: Condvar,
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
    /// The reads that are still starting threads, in the order in which they came.
    line: VecDeque<u64>,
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
        pool.changed.notify_all();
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

    /// Joins the line of reads that want leases, of which the pool may have `most` out.
    pub(super) fn leases(&self, most: usize) -> Leases<'_> {
        let mut stock = self.pool.0.stock.lock();
        let place = stock.line.back().map_or(0, |last| last + 1);
        stock.line.push_back(place);
        Leases { reading: self, most, place }
    }
}

/// Yields a lease whenever one is free. Later reads get none until this is dropped, so reads finish
/// one after another. A cancellation ends the waits too, since it ends the leases' threads.
pub(super) struct Leases<'a> {
    reading: &'a Reading<'a>,
    most: usize,
    place: u64,
}

impl<'a> Iterator for Leases<'a> {
    type Item = Lease<'a>;

    fn next(&mut self) -> Option<Lease<'a>> {
        let pool = &*self.reading.pool.0;
        let mut stock = pool.stock.lock();
        while stock.line.front() != Some(&self.place) || stock.leased >= self.most {
            stock = pool.changed.wait_for(stock, POLL);
        }
        stock.leased += 1;
        Some(Lease { buffers: stock.idle.pop().unwrap_or_default(), reading: self.reading })
    }
}

impl Drop for Leases<'_> {
    fn drop(&mut self) {
        let pool = &*self.reading.pool.0;
        pool.stock.lock().line.retain(|&place| place != self.place);
        pool.changed.notify_all();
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
