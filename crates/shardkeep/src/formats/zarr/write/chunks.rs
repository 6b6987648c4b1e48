//! Encodes chunks on all cores, each straight into its own file or into its thread's data file.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;

use shardkeep_array::{Buffer, LossyCast, PAGE, Region};
use shardkeep_format::zarr::{ChunkEncoder, Elements};
use shardkeep_store::sync::Mutex;

use super::spool::{Cores, Spool};
use super::{Array, Export, Shelf, ZarrPiece};
use crate::error::During;
use crate::formats::ocdbt::write::new_file_name;
use crate::runtime::Crew;
use crate::{Error, Result};

/// A thread's slabs, and its compressor.
const SCRATCH: usize = 4 << 20;
/// What an object store holds of one large file.
const UPLOADING_PARTS: usize = 6;
/// A database gets another data file for about this many bytes, while there are threads for more.
const BYTES_PER_DATA_FILE: usize = 16 << 20;
const LARGEST_DATA_FILE: u64 = 2 << 30;

struct Chunk {
    array: usize,
    region: Region,
    pieces: Vec<Arc<ZarrPiece>>,
}

/// What one thread keeps between chunks.
#[derive(Default)]
pub(super) struct Desk {
    encoder: ChunkEncoder,
    /// Unless the data file has it.
    buffer: Option<Buffer>,
    /// With the number of its shelf.
    data_file: Option<(usize, Spool)>,
}

/// What the threads of one call share.
struct Shift<'a> {
    cores: &'a Cores,
    crew: &'a Crew<'a>,
    buffer_size: usize,
    data_file_size: u64,
}

impl Export {
    /// Writes every chunk that `pieces` reach into, each of which they must cover without overlap.
    /// A piece is let go once its chunks are encoded.
    pub fn write(&self, pieces: Vec<ZarrPiece>) -> Result<()> {
        let chunks = self.chunks(pieces)?;
        let (mut files, mut database_bytes, mut largest, mut total) = (0, 0, 0, 0);
        for chunk in &chunks {
            let (array, size) = (&self.arrays[chunk.array], self.size(chunk));
            match self.shelves[array.shelf].config {
                Some(_) => database_bytes += size,
                None => files += 1,
            }
            (largest, total) = (size.max(largest), total + size as u64);
        }
        let Some(first) = chunks.first() else { return Ok(()) };
        let tuning = self.shelves[self.arrays[first.array].shelf].store.tuning();
        let memory = self.budget.suited_to(tuning).memory;
        let uploading = (UPLOADING_PARTS * tuning.part_size).min(largest.max(database_bytes));
        let buffer_size = tuning.write_size.min(memory / 2).max(1).next_multiple_of(PAGE);
        let threads = (self.budget.threads + 3 * tuning.in_flight)
            .min(files + database_bytes.div_ceil(BYTES_PER_DATA_FILE))
            .min(memory / (SCRATCH + buffer_size + uploading))
            .clamp(1, chunks.len());
        self.monitor.expect(total);
        let (cores, queue) = (&Cores::new(self.budget.threads), Mutex::new(chunks.into_iter()));
        Crew::new(&self.monitor).run(threads, "sk-export", |crew| {
            let data_file_size = ((database_bytes / threads) as u64).min(LARGEST_DATA_FILE);
            let shift = Shift { cores, crew, buffer_size, data_file_size };
            let mut desk = self.desks.lock().pop().unwrap_or_default();
            for chunk in std::iter::from_fn(|| queue.lock().next()) {
                crew.check()?;
                self.write_chunk(&chunk, &mut desk, &shift)?;
                self.monitor.advance(self.size(&chunk) as u64);
            }
            self.desks.lock().push(desk);
            Ok(())
        })
    }

    /// Ends the data files that are still open.
    pub(super) fn clear_desks(&self) -> Result<()> {
        let desks: Vec<_> = self.desks.lock().drain(..).map(Mutex::new).collect();
        self.each(&desks, |desk| self.close_data_file(&mut desk.lock()))
    }

    fn size(&self, chunk: &Chunk) -> usize {
        chunk.region.len() * self.arrays[chunk.array].metadata.dtype.size()
    }

    fn chunks(&self, pieces: Vec<ZarrPiece>) -> Result<Vec<Chunk>> {
        let mut chunks = BTreeMap::new();
        for piece in pieces.into_iter().map(Arc::new) {
            let (view, region) = (&piece.view, piece.view.region());
            let array = self.arrays.get(piece.array).filter(|array| {
                let has_bytes = view.span() <= (*piece.bytes).as_ref().len();
                has_bytes
                    && view.dtype() == array.given.elements.0
                    && Region::whole(&array.metadata.shape).contains(region)
            });
            let misfit = || Error::Mismatch(format!("the piece {region} does not fit its array"));
            let array = array.ok_or_else(misfit)?;
            let grid = array.metadata.grid();
            for number in grid.overlapping(region) {
                let new =
                    || Chunk { array: piece.array, region: grid.cell(number), pieces: Vec::new() };
                let chunk = chunks.entry((array.shelf, piece.array, number)).or_insert_with(new);
                chunk.pieces.push(Arc::clone(&piece));
            }
        }
        for chunk in chunks.values() {
            let (array, region) = (&self.arrays[chunk.array], &chunk.region);
            let within = |other: &Region| region.intersect(other).map_or(0, |part| part.len());
            let given: usize = chunk.pieces.iter().map(|piece| within(piece.view.region())).sum();
            if given != within(&Region::whole(&array.metadata.shape)) {
                return Err(Error::Mismatch(format!(
                    "the chunk {region} of {} is not whole",
                    array.name()
                )));
            }
        }
        Ok(chunks.into_values().collect())
    }

    fn write_chunk(&self, chunk: &Chunk, desk: &mut Desk, shift: &Shift<'_>) -> Result<()> {
        let array = &self.arrays[chunk.array];
        let Array { shelf: number, metadata, effort, cast, .. } = array;
        let (shelf, key) =
            (&self.shelves[*number], array.key(&metadata.chunk_key(chunk.region.start())));
        if desk
            .data_file
            .as_ref()
            .is_some_and(|(open, spool)| open != number || spool.length >= LARGEST_DATA_FILE)
        {
            self.close_data_file(desk)?;
        }
        let mut spool = match desk.data_file.take() {
            Some((_, spool)) => spool,
            None => {
                let (name, size_hint) = match shelf.config {
                    Some(_) => (new_file_name()?, shift.data_file_size),
                    None => (key.clone(), self.size(chunk) as u64),
                };
                shelf.make_folder_of(&name)?;
                let buffer =
                    desk.buffer.take().map_or_else(|| Buffer::paged(shift.buffer_size), Ok);
                Spool::new(&shelf.store, &name, size_hint, buffer.map_err(Error::resources)?)
            }
        };
        let pieces: Vec<_> =
            chunk.pieces.iter().map(|piece| (&piece.view, (*piece.bytes).as_ref())).collect();
        let (elements, offset) =
            (Elements { metadata, effort, pieces: &pieces, cast: cast.as_deref() }, spool.length);
        let encode = |out: &mut dyn Write| desk.encoder.encode(elements, &chunk.region, out);
        spool.append(shift.cores, shift.crew, encode).map_err(|error| explain(error, array))?;
        if shelf.config.is_some() {
            shelf.written.lock().add(key, &spool.name, offset..spool.length);
            desk.data_file = Some((*number, spool));
        } else {
            desk.buffer = Some(spool.finish()?);
        }
        Ok(())
    }

    fn close_data_file(&self, desk: &mut Desk) -> Result<()> {
        if let Some((_, spool)) = desk.data_file.take() {
            desk.buffer = Some(spool.finish()?);
        }
        Ok(())
    }
}

impl Shelf {
    /// Makes the folder that the file `name` goes in, and notes that it needs a sync.
    pub(super) fn make_folder_of(&self, name: &str) -> Result<()> {
        let folder = name.rsplit_once('/').map_or("", |(folder, _)| folder);
        if !self.folders.lock().contains(folder) {
            self.in_folder(folder, |store| store.create_folder()).during(
                "create",
                &*self.store,
                folder,
            )?;
            self.folders.lock().insert(folder.into());
        }
        Ok(())
    }
}

fn explain(error: io::Error, array: &Array) -> Error {
    match error.downcast::<Error>().map_err(io::Error::downcast::<LossyCast>) {
        Ok(error) => error,
        Err(Ok(lossy)) => Error::Mismatch(format!("{}: {lossy}", array.name())),
        Err(Err(source)) => {
            Error::Storage { context: format!("cannot encode {}", array.name()), source }
        }
    }
}
