//! Runs the [`Loader`] on all cores.
//!
//! The blocks are merged into reads, which the threads of one group take from a queue in file order.
//! A thread does all of a read by itself: it fetches, decodes, checks and copies. With the read it
//! takes the outputs of its blocks, so no lock guards the targets. The first error stops all
//! threads, unless this is a survey, which collects the damage and goes on.
//!
//! From an object store the bytes come by [`Downloads`] instead, and the threads only decode them.
//!
//! Runs that share a buffer pool also share one limit on their threads. Those of a later run start as
//! those of an earlier one end, so the storage sees a single continuous read.

use shardkeep_store::sync::Mutex;

use super::catalog::{Blocks, DataFile};
use super::downloads::{Downloads, request_size};
use super::loader::{Assignment, Damage, Loader, OpenFile, SCRATCH, SMALLEST_READ};
use super::reading::{ReadBuffers, Reading};
use super::reads::plan_reads;
use super::targets::Targets;
use crate::Result;
use crate::runtime::ThreadGroup;

impl<'a> Loader<'a> {
    pub fn run(
        self,
        found: &'a mut Blocks,
        mut targets: Targets<'_>,
        reading: &Reading<'_>,
    ) -> Result<Vec<Damage>> {
        let tuning = self.store.tuning();
        let budget = reading.budget.suited_to(tuning);
        let most = (budget.memory / (SCRATCH + SMALLEST_READ.max(tuning.part_size / 2))).max(1);
        // Each thread also decodes, so it takes twice as many to keep the requests in flight.
        let threads = (budget.threads + 2 * tuning.in_flight).min(most);
        let mut read_size = (budget.memory / threads)
            .saturating_sub(SCRATCH)
            .clamp(SMALLEST_READ, tuning.read_size);
        let is_bucket = tuning.part_size > 0;
        if is_bucket {
            let stored = found.blocks.iter().map(|block| block.length).fold(0, u64::saturating_add);
            read_size = read_size.min(request_size(stored, budget.memory));
        }
        reading.monitor.expect(self.decoded_sizes(&found.blocks));
        found.blocks.sort_unstable_by_key(|block| (block.file, block.offset));
        let reads = plan_reads(&found.blocks, read_size as u64, tuning.read_gap);
        let mut outputs = targets.divide(&found.blocks)?;
        let mut work: Vec<_> = Assignment::divide(reads, &mut outputs).collect();
        let files = &found.files[..];
        let group = ThreadGroup::new(reading.monitor);
        if is_bucket {
            let downloads = Downloads { loader: &self, files, read_size, reading };
            let suited = work.extract_if(.., |one| downloads.suits(one, &group)).collect();
            downloads.run(suited, budget.memory, &group);
        }
        if !work.is_empty() {
            self.read_on_threads(work, files, (threads, read_size), reading, &group);
        }
        group.finish()?;
        Ok(self.survey.map(Mutex::into_inner).unwrap_or_default())
    }

    /// Failures go to `group`.
    fn read_on_threads(
        &self,
        work: Vec<Assignment<'_, '_>>,
        files: &[DataFile],
        (threads, read_size): (usize, usize),
        reading: &Reading<'_>,
        group: &ThreadGroup<'_>,
    ) {
        let count = work.len();
        let queue = Mutex::new(work.into_iter().peekable());
        let work = |buffers: &mut ReadBuffers| {
            let mut open = None::<OpenFile<'_>>;
            for Assignment { read, outputs } in std::iter::from_fn(|| queue.lock().next()) {
                group.check()?;
                let file = &files[read.file];
                if open.as_ref().is_none_or(|open| !std::ptr::eq(open.file, file)) {
                    open = self.open(files, &read, read_size)?;
                }
                if let Some(open) = &mut open {
                    self.read(&read, outputs, open, buffers, read_size, group)?;
                }
                reading.monitor.advance(self.decoded_sizes(read.blocks));
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let work = &work;
            let leases = reading.leases(threads).take(threads.min(count));
            for mut lease in leases.take_while(|_| queue.lock().peek().is_some()) {
                match threads {
                    // What the caller has read itself is in its core's cache.
                    1 => group.run_here(|| work(lease.buffers())),
                    _ => group.spawn(scope, "sk-read", move || work(lease.buffers())),
                }
            }
        });
    }
}
