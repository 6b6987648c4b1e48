//! The loader's way with an object store: many requests in flight, and few threads.
//!
//! The calling thread starts the downloads in file order, as fast as the memory and the link take
//! them. It cuts their blocks into jobs, and a worker takes a job once its bytes have arrived. A large
//! chunk is one job, whose ranges download side by side while a worker decodes them in order.
//!
//! Memory is reserved in that same order. So only the last chunk to start can keep a worker waiting
//! for memory, and any other worker frees it. Runs that share a pool, as the waves of a load to
//! devices do, reserve their memory in the order in which they get their workers.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender};
use shardkeep_store::sync::Mutex;
use shardkeep_store::{Download, ObjectVersion};

use super::arrivals::{Awaited, Cutter, PIECE, Piece, PieceMemory, PieceStream, Signal};
use super::catalog::{Coding, DataFile};
use super::chunks::ChunkRead;
use super::loader::{Assignment, Loader, SCRATCH};
use super::patches::{self, PatchReader};
use super::reading::{ReadBuffers, Reading};
use super::reads::{Read, plan_reads};
use crate::error::During;
use crate::runtime::{ThreadGroup, receive};
use crate::{Error, Result};

/// A load of few bytes has requests of this size, so that it spreads over more connections.
const SMALL_REQUEST: usize = 4 << 20;
const ENOUGH_REQUESTS: u64 = 256;
/// With little memory, requests shrink until this many fit.
const FEWEST_IN_FLIGHT: usize = 64;

/// The most bytes that one request should bring, in a load of `stored` bytes.
pub(super) fn request_size(stored: u64, memory: usize) -> usize {
    let spread = ((stored / ENOUGH_REQUESTS) as usize).max(SMALL_REQUEST);
    spread.min(memory / FEWEST_IN_FLIGHT).max(PIECE)
}

/// What a worker needs of the network for some blocks.
enum Input {
    /// Their bytes, and those of their patches, each with its file.
    Piece(Awaited, Vec<(usize, Awaited)>),
    Stream(Receiver<Awaited>),
}

/// One run of the loader, as far as it downloads.
pub(super) struct Downloads<'a, 'l> {
    pub loader: &'a Loader<'l>,
    pub files: &'a [DataFile],
    pub read_size: usize,
    pub reading: &'a Reading<'a>,
}

/// By their numbers, the jobs that no worker has taken yet.
type Jobs<'w, 't> = Mutex<HashMap<usize, (Assignment<'w, 't>, Input)>>;

impl Downloads<'_, '_> {
    /// Whether it is known ahead which bytes of a bucket the read needs. Of a chunk whose start is all
    /// that is wanted, only decoding tells.
    pub fn suits(&self, assignment: &mut Assignment<'_, '_>, group: &ThreadGroup<'_>) -> bool {
        let Assignment { read, outputs } = assignment;
        let file = &self.files[read.file];
        let is_alone = read.blocks.len() == 1;
        let is_known = outputs.iter_mut().all(|output| {
            let block = output.block();
            let Coding::Chunk(metadata) = &block.coding else { return block.length > 0 };
            let chunk = ChunkRead { metadata, output, group };
            let is_small = block.length <= chunk.fetch_size(self.read_size) as u64;
            block.length > 0 && (is_small || is_alone && chunk.is_needed_whole())
        });
        is_known
            && file.content.is_none()
            && self.loader.store.store().bucket_object(&file.name).is_some()
    }

    fn is_streamed(&self, read: &Read<'_>) -> bool {
        let block = &read.blocks[0];
        matches!(block.coding, Coding::Chunk(_)) && block.length > self.read_size as u64
    }

    /// Failures go to `group`.
    pub fn run(&self, work: Vec<Assignment<'_, '_>>, memory: usize, group: &ThreadGroup<'_>) {
        if work.is_empty() {
            return;
        }
        // The workers of the next run start while those of this one finish.
        let per_worker = 2 * SCRATCH + PIECE;
        let fewest = if work.iter().any(|one| self.is_streamed(&one.read)) { 2 } else { 1 };
        let workers = self.reading.budget.threads.min(memory / 2 / per_worker).max(fewest);
        let blocks: usize = work.iter().map(|one| one.read.blocks.len()).sum();
        let jobs = Jobs::default();
        let (queue, ready) = crossbeam_channel::unbounded();
        let mut dispatcher = Dispatcher {
            downloads: self,
            group,
            memory: self.reading.pool.pieces(),
            limit: memory.saturating_sub(workers * per_worker),
            jobs: &jobs,
            count: 0,
            queue: Some(queue),
            versions: HashMap::new(),
            running: Vec::new(),
        };
        dispatcher.memory.keep_idle(workers);
        std::thread::scope(|scope| {
            let (jobs, ready) = (&jobs, &ready);
            let _turn = self.reading.pool.pieces().turn.lock();
            let leases = self.reading.leases(2 * workers).take(workers.min(blocks));
            // The downloads do not wait for the workers, which earlier runs may still have.
            group.spawn(scope, "sk-read", move || {
                for mut lease in leases {
                    group.spawn(scope, "sk-read", move || {
                        self.work(jobs, ready, lease.buffers(), group)
                    });
                }
                Ok(())
            });
            group.run_here(|| work.into_iter().try_for_each(|one| dispatcher.start(one)));
            dispatcher.queue = None;
        });
    }

    fn work(
        &self,
        jobs: &Jobs<'_, '_>,
        ready: &Receiver<usize>,
        buffers: &mut ReadBuffers,
        group: &ThreadGroup<'_>,
    ) -> Result<()> {
        let Self { loader, files, read_size, .. } = *self;
        while let Some(number) = receive(group, ready)? {
            let Some((mut job, input)) = jobs.lock().remove(&number) else { continue };
            let file = &files[job.read.file];
            let downloaded = match input {
                Input::Piece(data, patches) => {
                    self.decode_piece(&mut job, data, patches, buffers, group)?
                }
                Input::Stream(pieces) => self.decode_stream(&mut job, pieces, buffers, group)?,
            };
            match downloaded {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    loader.unreadable(job.read.blocks, file, "is missing")?;
                }
                // The file has the wrong size. An ordinary read finds out which blocks that costs.
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    if let Some(mut open) = loader.open(files, &job.read, read_size)? {
                        loader.read(
                            &job.read,
                            job.outputs,
                            &mut open,
                            buffers,
                            read_size,
                            group,
                        )?;
                    }
                }
                result => result.during("read", loader.store, &file.name)?,
            }
            self.reading.monitor.advance(loader.decoded_sizes(job.read.blocks));
        }
        Ok(())
    }

    /// The inner error is that of the download.
    fn decode_piece(
        &self,
        job: &mut Assignment<'_, '_>,
        data: Awaited,
        patches: Vec<(usize, Awaited)>,
        buffers: &mut ReadBuffers,
        group: &ThreadGroup<'_>,
    ) -> Result<io::Result<()>> {
        let Self { loader, files, read_size, .. } = *self;
        let data = match data.wait(group)? {
            Ok(data) => data,
            Err(error) => return Ok(Err(error)),
        };
        let mut reader = PatchReader::new(loader.store, files, read_size / 4);
        for (file, piece) in patches {
            match piece.wait(group)? {
                // The reader will say what is wrong with the file.
                Err(error)
                    if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) => {}
                piece => reader.add(file, piece.during("read", loader.store, &files[file].name)?),
            }
        }
        let ReadBuffers { tiles, unpacker, .. } = buffers;
        let source = (&files[job.read.file], &mut reader);
        loader
            .decode_all(job.read.blocks, job.outputs, &data, source, (tiles, unpacker), group)
            .map(Ok)
    }

    /// The inner error is that of a download.
    fn decode_stream(
        &self,
        job: &mut Assignment<'_, '_>,
        pieces: Receiver<Awaited>,
        buffers: &mut ReadBuffers,
        group: &ThreadGroup<'_>,
    ) -> Result<io::Result<()>> {
        let output = &mut job.outputs[0];
        let block = output.block();
        let Coding::Chunk(metadata) = &block.coding else {
            return Ok(Err(io::Error::other("only a chunk can be decoded as a stream")));
        };
        let mut stream = PieceStream::new(pieces, group);
        let decoded =
            buffers.unpacker.unpack(ChunkRead { metadata, output, group }, &mut stream)?;
        if let Err(error) = stream.finish()? {
            return Ok(Err(error));
        }
        // A dispatcher that fails ends the stream too.
        group.check()?;
        let file = &self.files[block.file];
        decoded.or_else(|error| self.loader.undecodable(block, file, &error)).map(Ok)
    }
}

/// Starts the downloads of a run. Dropping it gives up those that are still under way.
struct Dispatcher<'a, 'l, 'w, 't> {
    downloads: &'a Downloads<'a, 'l>,
    group: &'a ThreadGroup<'a>,
    memory: &'a Arc<PieceMemory>,
    limit: usize,
    jobs: &'a Jobs<'w, 't>,
    /// Of all jobs so far.
    count: usize,
    /// Takes the numbers of the jobs that can run. It is closed once all downloads have started.
    queue: Option<Sender<usize>>,
    /// By position in the list of files.
    versions: HashMap<usize, ObjectVersion>,
    running: Vec<Download>,
}

impl<'w, 't> Dispatcher<'_, '_, 'w, 't> {
    fn start(&mut self, assignment: Assignment<'w, 't>) -> Result<()> {
        if self.downloads.is_streamed(&assignment.read) {
            self.start_stream(assignment)
        } else if assignment.read.blocks.iter().any(|block| block.patch().is_some()) {
            self.start_patched(assignment)
        } else {
            self.start_pieces(assignment)
        }
    }

    /// One request, and a job for each piece of it.
    fn start_pieces(&mut self, Assignment { read, outputs }: Assignment<'w, 't>) -> Result<()> {
        let parts = plan_reads(read.blocks, PIECE as u64, PIECE as u64);
        let pieces = self.reserve(parts.iter().map(Read::range).collect())?;
        let mut cutter = Cutter::default();
        for (job, piece) in Assignment::divide(parts, outputs).zip(pieces) {
            let signal = self.signal()?;
            let input = Input::Piece(cutter.add(piece, Some(Arc::clone(&signal))), Vec::new());
            self.jobs.lock().insert(signal.job, (job, input));
        }
        self.download(read.file, cutter)
    }

    /// One job, with a request for its tiles and others for their patches.
    fn start_patched(&mut self, job: Assignment<'w, 't>) -> Result<()> {
        let Downloads { loader, read_size, .. } = *self.downloads;
        let gap = loader.store.tuning().read_gap;
        let mut wanted = vec![(job.read.file, job.read.range())];
        wanted.extend(patches::first_requests(job.read.blocks, read_size as u64, gap));
        let (files, ranges): (Vec<_>, _) = wanted.into_iter().unzip();
        let pieces = self.reserve(ranges)?;
        let signal = self.signal()?;
        let mut awaited = Vec::new();
        for (file, piece) in files.into_iter().zip(pieces) {
            let mut cutter = Cutter::default();
            awaited.push((file, cutter.add(piece, Some(Arc::clone(&signal)))));
            self.download(file, cutter)?;
        }
        let (_, data) = awaited.remove(0);
        self.jobs.lock().insert(signal.job, (job, Input::Piece(data, awaited)));
        Ok(())
    }

    /// One job, which can run once its first piece is there, and many requests.
    fn start_stream(&mut self, job: Assignment<'w, 't>) -> Result<()> {
        let file = job.read.file;
        let whole = job.read.range();
        let (stream, pieces) = crossbeam_channel::unbounded();
        let signal = self.signal()?;
        self.jobs.lock().insert(signal.job, (job, Input::Stream(pieces)));
        let mut signal = Some(signal);
        let group = self.group;
        let request_all = || {
            for request in cut(whole, self.downloads.read_size) {
                let mut cutter = Cutter::default();
                for piece in self.reserve(cut(request, PIECE).collect())? {
                    // The worker stops at any damage, and then the rest is of no use.
                    if stream.send(cutter.add(piece, signal.take())).is_err() {
                        return Ok(());
                    }
                }
                self.download(file, cutter)?;
            }
            Ok(())
        };
        // The group must know of a failure before the stream ends.
        group.run_here(request_all);
        group.check()
    }

    fn reserve(&self, ranges: Vec<Range<u64>>) -> Result<Vec<Piece>> {
        self.memory.reserve(ranges, self.limit, self.group)
    }

    /// The signal of a new job.
    fn signal(&mut self) -> Result<Arc<Signal>> {
        let queue = self.queue.clone().ok_or(Error::Cancelled)?;
        self.count += 1;
        Ok(Arc::new(Signal { job: self.count, queue }))
    }

    fn download(&mut self, file: usize, cutter: Cutter) -> Result<()> {
        let store = self.downloads.loader.store;
        let DataFile { name, size, .. } = &self.downloads.files[file];
        let version = match self.versions.entry(file) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let object =
                    store.store().bucket_object(name).ok_or_else(|| store.missing(name))?;
                new.insert(ObjectVersion::new(object, *size))
            }
        };
        let download = version.download(cutter.range.clone(), cutter);
        self.running.retain(|download| !download.has_ended());
        self.running.push(download.during("read", store, name)?);
        Ok(())
    }
}

fn cut(range: Range<u64>, size: usize) -> impl Iterator<Item = Range<u64>> {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start.saturating_add(size as u64)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_shrink_for_a_small_load_and_for_little_memory() {
        let mib = |stored: u64, memory: usize| request_size(stored << 20, memory << 20) >> 20;
        assert_eq!([mib(1, 4096), mib(1024, 4096), mib(2048, 4096)], [4, 4, 8]);
        assert_eq!([mib(1 << 20, 128), mib(1 << 20, 8)], [2, 1]);
    }
}
