//! Encodes chunks on all cores, each straight into its own file or into its thread's data file.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;

use shardkeep_array::{Buffer, LossyCast, PAGE, Region};
use shardkeep_format::zarr::{ChunkEncoder, Elements};
use shardkeep_store::sync::Mutex;
use shardkeep_store::{IfExists, Tuning, UploadMemory};

use super::spool::{self, Cores, Finishing, Spool};
use super::{Export, KvStore, PlannedArray, Writers, ZarrPiece};
use crate::folder::Folder;
use crate::formats::ocdbt::write::new_file_name;
use crate::runtime::ThreadGroup;
use crate::{Error, Result};

/// A thread's slabs, and its compressor.
const SCRATCH: usize = 4 << 20;
/// An object store sends files in the background, so threads wait for it only to start an upload.
const WAITING_FOR_BUCKET: usize = 8;
/// A database gets another data file for about this many bytes, while there are threads for more.
const BYTES_PER_DATA_FILE: usize = 16 << 20;
pub(super) const LARGEST_DATA_FILE: u64 = 2 << 30;

pub(super) struct PendingChunk {
    pub array: usize,
    pub region: Region,
    pub pieces: Vec<Arc<ZarrPiece>>,
}

/// What there is to write, which decides how many threads and files it gets.
#[derive(Default)]
pub(super) struct Workload {
    pub chunks: usize,
    /// Those of them that are files of their own.
    pub files: usize,
    /// Bytes in the others, in the largest, and in all.
    pub database_bytes: usize,
    pub largest: usize,
    pub total: u64,
}

/// What one thread keeps between chunks.
#[derive(Default)]
pub(super) struct WorkerState {
    encoder: ChunkEncoder,
    /// The write buffer, while no open data file is using it.
    buffer: Option<Buffer>,
    /// The open data file, with the number of its kvstore.
    data_file: Option<(usize, Spool)>,
    finishing: Finishing,
}

/// What the threads of one call share.
struct WriteContext<'a> {
    cores: &'a Cores,
    group: &'a ThreadGroup<'a>,
    buffer_size: usize,
    data_file_size: u64,
}

impl Export {
    /// Writes every chunk that `pieces` reach into, each of which they must cover without overlap.
    /// A piece is let go once its chunks are encoded.
    pub fn write(&self, pieces: Vec<ZarrPiece>) -> Result<()> {
        let chunks = self.chunks(pieces)?;
        if self.writers == Writers::Separately {
            self.remove_old_chunks(&chunks)?;
        }
        let mut workload = Workload { chunks: chunks.len(), ..Workload::default() };
        for chunk in &chunks {
            let array = &self.arrays[chunk.array];
            let size = self.size(chunk);
            match self.kvstores[array.kvstore].config {
                Some(_) => workload.database_bytes += size,
                None => workload.files += 1,
            }
            workload.largest = size.max(workload.largest);
            workload.total += size as u64;
        }
        let Some(first) = chunks.first() else { return Ok(()) };
        let tuning = self.kvstores[self.arrays[first.array].kvstore].store.tuning();
        let queue = Mutex::new(chunks.into_iter());
        self.write_chunks(&workload, tuning, |_| Ok(queue.lock().next().map(|chunk| vec![chunk])))
    }

    /// Writes the chunks that `next` gives to each thread, until it has no more.
    pub(super) fn write_chunks(
        &self,
        workload: &Workload,
        tuning: Tuning,
        next: impl Fn(&ThreadGroup<'_>) -> Result<Option<Vec<PendingChunk>>> + Sync,
    ) -> Result<()> {
        let &Workload { chunks, files, database_bytes, largest, total } = workload;
        let mut memory = self.budget.suited_to(tuning).memory;
        let mut waiting = 3 * tuning.in_flight;
        if tuning.part_size > 0 {
            // Two thirds are for the parts on their way.
            let uploads = self.upload_memory.get_or_init(|| UploadMemory::new(memory / 3 * 2));
            self.kvstores.iter().for_each(|one| one.store.store().set_upload_memory(uploads));
            memory /= 3;
            waiting = WAITING_FOR_BUCKET;
        }
        let filling = tuning.part_size.min(largest.max(database_bytes));
        let buffer_size = tuning.write_size.min(memory / 2).max(1).next_multiple_of(PAGE);
        let threads = (self.budget.threads + waiting)
            .min(files + database_bytes.div_ceil(BYTES_PER_DATA_FILE))
            .min(memory / (SCRATCH + buffer_size + filling))
            .clamp(1, chunks.max(1));
        self.monitor.expect(total);
        let cores = &Cores::new(self.budget.threads);
        ThreadGroup::new(&self.monitor).run(threads, "sk-export", |group| {
            let data_file_size = ((database_bytes / threads) as u64).min(self.largest_data_file);
            let context = WriteContext { cores, group, buffer_size, data_file_size };
            let mut worker = self.idle_workers.lock().pop().unwrap_or_default();
            let mut batch = Vec::new().into_iter();
            group.repeat(|| {
                let Some(chunk) = batch.next() else {
                    return Ok(next(group)?.map(|chunks| batch = chunks.into_iter()).is_some());
                };
                group.check()?;
                self.write_chunk(&chunk, &mut worker, &context)?;
                self.monitor.advance(self.size(&chunk) as u64);
                Ok(true)
            })?;
            worker.finishing.wait()?;
            self.idle_workers.lock().push(worker);
            Ok(())
        })
    }

    /// Ends the data files that are still open.
    pub(super) fn close_data_files(&self) -> Result<()> {
        let idle_workers: Vec<_> = self.idle_workers.lock().drain(..).map(Mutex::new).collect();
        self.each(&idle_workers, |worker| {
            let worker = &mut *worker.lock();
            self.close_data_file(worker)?;
            worker.finishing.wait()
        })
    }

    fn size(&self, chunk: &PendingChunk) -> usize {
        chunk.region.len() * self.arrays[chunk.array].metadata.dtype.size()
    }

    fn chunks(&self, pieces: Vec<ZarrPiece>) -> Result<Vec<PendingChunk>> {
        let mut chunks = BTreeMap::new();
        for piece in pieces.into_iter().map(Arc::new) {
            let view = &piece.view;
            let region = piece.view.region();
            let array = self.arrays.get(piece.array).filter(|array| {
                let has_bytes = view.span() <= (*piece.bytes).as_ref().len();
                has_bytes
                    && view.dtype() == array.given.dtype
                    && Region::whole(&array.metadata.shape).contains(region)
            });
            let misfit = || Error::mismatch(format!("the piece {region} does not fit its array"));
            let array = array.ok_or_else(misfit)?;
            let grid = array.metadata.grid();
            for number in grid.overlapping(region) {
                let new = || PendingChunk {
                    array: piece.array,
                    region: grid.cell(number),
                    pieces: Vec::new(),
                };
                let chunk = chunks.entry((array.kvstore, piece.array, number)).or_insert_with(new);
                chunk.pieces.push(Arc::clone(&piece));
            }
        }
        for chunk in chunks.values() {
            let array = &self.arrays[chunk.array];
            let region = &chunk.region;
            let within = |other: &Region| region.intersect(other).map_or(0, |part| part.len());
            let given: usize = chunk.pieces.iter().map(|piece| within(piece.view.region())).sum();
            if given != within(&Region::whole(&array.metadata.shape)) {
                return Err(Error::mismatch(format!(
                    "the chunk {region} of {} is not whole",
                    array.name()
                )));
            }
        }
        Ok(chunks.into_values().collect())
    }

    fn write_chunk(
        &self,
        chunk: &PendingChunk,
        worker: &mut WorkerState,
        context: &WriteContext<'_>,
    ) -> Result<()> {
        let array = &self.arrays[chunk.array];
        let PlannedArray { kvstore: number, metadata, effort, cast, .. } = array;
        let kvstore = &self.kvstores[*number];
        let key = array.key(&metadata.chunk_key(chunk.region.start()));
        if worker.data_file.as_ref().is_some_and(|(open, spool)| {
            open != number || spool.position() >= self.largest_data_file
        }) {
            self.close_data_file(worker)?;
        }
        let mut spool = match worker.data_file.take() {
            Some((_, spool)) => spool,
            None => {
                let (name, size_hint) = match kvstore.config {
                    Some(_) => (new_file_name()?, context.data_file_size),
                    None => (kvstore.new_side.path(&key), self.size(chunk) as u64),
                };
                kvstore.make_folder_of(&name)?;
                let buffer =
                    worker.buffer.take().map_or_else(|| Buffer::paged(context.buffer_size), Ok);
                Spool::new(
                    Arc::clone(kvstore.store.store()),
                    &name,
                    size_hint,
                    IfExists::Replace,
                    buffer.map_err(Error::resources)?,
                )
            }
        };
        let pieces: Vec<_> =
            chunk.pieces.iter().map(|piece| (&piece.view, (*piece.bytes).as_ref())).collect();
        let elements = Elements { metadata, effort, pieces: &pieces, cast: cast.as_deref() };
        let offset = spool.position();
        let encode = |out: &mut dyn Write| worker.encoder.encode(elements, &chunk.region, out);
        spool::append(&mut spool, context.cores, context.group, encode)
            .map_err(|error| explain(error, array))?;
        if kvstore.config.is_some() {
            kvstore.written.lock().add(key, spool.name(), offset..spool.position());
            worker.data_file = Some((*number, spool));
        } else {
            kvstore.chunks.lock().push(key);
            worker.buffer = Some(worker.finishing.add(spool)?);
        }
        Ok(())
    }

    fn close_data_file(&self, worker: &mut WorkerState) -> Result<()> {
        if let Some((_, spool)) = worker.data_file.take() {
            worker.buffer = Some(worker.finishing.add(spool)?);
        }
        Ok(())
    }
}

impl KvStore {
    /// Makes the folder that the file `name` goes in, and notes that it needs a sync.
    pub(super) fn make_folder_of(&self, name: &str) -> Result<()> {
        let folder = name.rsplit_once('/').map_or("", |(folder, _)| folder);
        if !self.folders.lock().contains(folder) {
            self.in_folder(folder, Folder::create)?;
            self.folders.lock().insert(folder.into());
        }
        Ok(())
    }
}

fn explain(error: io::Error, array: &PlannedArray) -> Error {
    match error.downcast::<Error>().map_err(io::Error::downcast::<LossyCast>) {
        Ok(error) => error,
        Err(Ok(lossy)) => Error::mismatch(format!("{}: {lossy}", array.name())),
        Err(Err(source)) => {
            Error::Storage { context: format!("cannot encode {}", array.name()), source }
        }
    }
}
