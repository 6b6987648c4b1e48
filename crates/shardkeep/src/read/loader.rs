//! Reads blocks on all cores, checks them, and writes them to the targets that want them.
//!
//! The blocks are merged into reads, which the threads of one group take from a queue in file order.
//! A thread does all of a read by itself: it fetches, decodes, checks and copies. With the read it
//! takes the outputs of its blocks, so no lock guards the targets. The first error stops all
//! threads, unless this is a survey, which collects the damage and goes on.
//!
//! Runs that share a buffer pool also share one limit on their threads. Those of a later run start as
//! those of an earlier one end, so the storage sees a single continuous read.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use shardkeep_array::Region;
use shardkeep_format::codec::Codec;
use shardkeep_format::{Hash, printable};
use shardkeep_store::Reader;
use shardkeep_store::sync::Mutex;

use super::catalog::{Block, Blocks, Coding, DataFile};
use super::chunks::ChunkRead;
use super::contents::Contents;
use super::patches::PatchReader;
use super::reading::{ReadBuffers, Reading};
use super::reads::{Read, plan_reads};
use super::targets::{BlockOutput, Targets};
use super::tiles::{FetchedTile, TileDecoder};
use crate::error::{During, Hint};
use crate::folder::{ReadFolder, unless_pointer};
use crate::runtime::ThreadGroup;
use crate::runtime::stream::{InMemory, Stream};
use crate::{Error, Result};

/// A thread's decoded tile and the codec's planes, or its window on a zstd stream.
const SCRATCH: usize = 2 << 20;
const SMALLEST_READ: usize = 1 << 20;
/// A smaller block is cheaper to read with its neighbours and copy.
const SMALLEST_IN_PLACE: u64 = 128 << 10;

/// Something wrong with the data in a file.
pub(super) struct Damage {
    pub array: usize,
    /// The block that it is in, and that block's position in [`Blocks::files`].
    pub region: Region,
    pub file: usize,
    pub message: String,
}

pub(super) struct Loader<'a> {
    pub store: &'a ReadFolder,
    pub place: &'a str,
    pub contents: &'a Contents,
    /// Set to go on past damage.
    pub survey: Option<Mutex<Vec<Damage>>>,
}

/// The file that a thread is at.
struct OpenFile<'a> {
    file: &'a DataFile,
    reader: Box<dyn Reader>,
    patches: PatchReader<'a>,
}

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
        let read_size = (budget.memory / threads)
            .saturating_sub(SCRATCH)
            .clamp(SMALLEST_READ, tuning.read_size);
        reading.monitor.expect(self.decoded_sizes(&found.blocks));
        found.blocks.sort_unstable_by_key(|block| (block.file, block.offset));
        let reads = plan_reads(&found.blocks, read_size as u64, tuning.read_gap);
        let mut outputs = targets.divide(&found.blocks)?;
        let mut untaken = &mut outputs[..];
        let queue = Mutex::new(
            reads
                .iter()
                .map_while(|read| Some((read, untaken.split_off_mut(..read.blocks.len())?)))
                .peekable(),
        );
        let work = |group: &ThreadGroup<'_>, buffers: &mut ReadBuffers| {
            let mut open = None::<OpenFile<'_>>;
            for (read, outputs) in std::iter::from_fn(|| queue.lock().next()) {
                group.check()?;
                let file = &found.files[read.file];
                if open.as_ref().is_none_or(|open| !std::ptr::eq(open.file, file)) {
                    open = self.open(&found.files, read, read_size)?;
                }
                if let Some(open) = &mut open {
                    self.read(read, outputs, open, buffers, read_size, group)?;
                }
                reading.monitor.advance(self.decoded_sizes(read.blocks));
            }
            Ok(())
        };
        let group = ThreadGroup::new(reading.monitor);
        std::thread::scope(|scope| {
            let (group, work) = (&group, &work);
            let leases = reading.leases(threads).take(threads.min(reads.len()));
            for mut lease in leases.take_while(|_| queue.lock().peek().is_some()) {
                group.spawn(scope, "sk-read", move || work(group, lease.buffers()));
            }
        });
        group.finish()?;
        Ok(self.survey.map(Mutex::into_inner).unwrap_or_default())
    }

    fn decoded_size(&self, block: &Block) -> usize {
        block.region.len() * self.contents.arrays[block.array].dtype.size()
    }

    fn decoded_sizes(&self, blocks: &[Block]) -> u64 {
        blocks.iter().fold(0, |sum, block| sum.saturating_add(self.decoded_size(block) as u64))
    }

    fn open(
        &self,
        files: &'a [DataFile],
        read: &Read<'_>,
        read_size: usize,
    ) -> Result<Option<OpenFile<'a>>> {
        let file = &files[read.file];
        let reader: Box<dyn Reader> = match &file.content {
            Some(bytes) => Box::new(InMemory(Arc::clone(bytes))),
            None => match self.store.open_exactly(&file.name, file.size)? {
                Ok(reader) => reader,
                Err(why) => return self.unreadable(read.blocks, file, &why).map(|()| None),
            },
        };
        let patches = PatchReader::new(self.store, files, read_size / 4);
        Ok(Some(OpenFile { file, reader, patches }))
    }

    fn read(
        &self,
        read: &Read<'_>,
        outputs: &mut [BlockOutput<'_>],
        open: &mut OpenFile<'_>,
        buffers: &mut ReadBuffers,
        read_size: usize,
        group: &ThreadGroup<'_>,
    ) -> Result<()> {
        let file = open.file;
        let size = open.reader.size();
        let there = read.blocks.iter().take_while(|block| block.range().end <= size).count();
        let lost = &read.blocks[there..];
        if !lost.is_empty() {
            let why = unless_pointer(&mut *open.reader, format!("is truncated to {size} bytes"));
            self.unreadable(lost, file, &why)?;
        }
        let mut first = 0;
        while first < there
            && (self.read_in_place(&mut outputs[first], open)?
                || self.read_alone(&mut outputs[first], &read.blocks[first..], open, buffers)?
                || self.stream(&mut outputs[first], open, buffers, read_size, group)?)
        {
            first += 1;
        }
        let blocks = &read.blocks[first..there];
        let Some(end) = blocks.iter().map(|block| block.range().end).max() else { return Ok(()) };
        let start = blocks[0].offset;
        let fetched = open
            .reader
            .read(start..end, &mut buffers.fetched)
            .during("read", self.store, &file.name)?;
        for (at, output) in outputs[first..there].iter_mut().enumerate() {
            let block = output.block();
            let range = block.range();
            let bytes = &fetched[(range.start - start) as usize..(range.end - start) as usize];
            let stored = &bytes[..block.length as usize];
            match &block.coding {
                Coding::Fill => output.fill(stored)?,
                Coding::Chunk(metadata) => {
                    let chunk = ChunkRead { metadata, output, group };
                    let decoded = buffers.unpacker.unpack(chunk, stored)?;
                    decoded.or_else(|error| self.undecodable(block, open, &error))?;
                }
                &Coding::Tile(codec) | &Coding::Patched(codec, _) => {
                    self.decode((codec, bytes), output, &blocks[at..], open, &mut buffers.tiles)?;
                }
            }
        }
        Ok(())
    }

    /// Decodes a fetched tile, with its patch. `later` are the blocks of the read from this one on.
    fn decode(
        &self,
        (codec, bytes): (Codec, &[u8]),
        output: &mut BlockOutput<'_>,
        later: &[Block],
        open: &mut OpenFile<'_>,
        decoder: &mut TileDecoder,
    ) -> Result<()> {
        let block = output.block();
        let patch = block.patch().map(|patch| open.patches.read(patch, later)).transpose()?;
        let tile = match patch.transpose() {
            Ok(patch) => FetchedTile { codec, bytes, patch, size: self.decoded_size(block) },
            Err(damage) => return self.damaged(block, damage),
        };
        if decoder.deliver(&tile, output)? {
            Ok(())
        } else {
            self.failed_checksum(block, open.file)
        }
    }

    /// Reads and decodes one large tile, if a request costs no more than a copy. Without its
    /// neighbours, it is still in the processor's cache when it is decoded.
    fn read_alone(
        &self,
        output: &mut BlockOutput<'_>,
        later: &[Block],
        open: &mut OpenFile<'_>,
        buffers: &mut ReadBuffers,
    ) -> Result<bool> {
        let block = output.block();
        let (&Coding::Tile(codec) | &Coding::Patched(codec, _), SMALLEST_IN_PLACE..) =
            (&block.coding, block.length)
        else {
            return Ok(false);
        };
        let length = (block.range().end - block.offset) as usize;
        let scratch =
            buffers.fetched.reserve(length.max(SMALLEST_READ)).map_err(Error::resources)?;
        let is_read = open.reader.read_in_place(block.offset, &mut [&mut scratch[..length]]);
        if !is_read.during("read", self.store, &open.file.name)? {
            return Ok(false);
        }
        self.decode((codec, &scratch[..length]), output, later, open, &mut buffers.tiles)
            .map(|()| true)
    }

    /// Reads a raw block straight into the one target that wants all of it, if that is the faster way.
    fn read_in_place(&self, output: &mut BlockOutput<'_>, open: &mut OpenFile<'_>) -> Result<bool> {
        let block = output.block();
        let is_plain = matches!(block.coding, Coding::Tile(Codec::Raw))
            && block.padding == 0
            && block.length >= SMALLEST_IN_PLACE
            && block.length == self.decoded_size(block) as u64;
        let Some(mut memory) = is_plain.then(|| output.in_place()).flatten() else {
            return Ok(false);
        };
        let mut runs = Vec::new();
        memory.runs(&block.region, |run| runs.push(run));
        let is_read = open.reader.read_in_place(block.offset, &mut runs);
        if !is_read.during("read", self.store, &open.file.name)? {
            return Ok(false);
        }
        if block.hash.is_some_and(|hash| hash != Hash::of_parts(runs.iter().map(|run| &**run))) {
            self.failed_checksum(block, open.file)?;
        }
        Ok(true)
    }

    /// Decodes a chunk while reading it, if it is too large to read at once or only its start is
    /// wanted.
    fn stream(
        &self,
        output: &mut BlockOutput<'_>,
        open: &mut OpenFile<'_>,
        buffers: &mut ReadBuffers,
        read_size: usize,
        group: &ThreadGroup<'_>,
    ) -> Result<bool> {
        let block = output.block();
        let Coding::Chunk(metadata) = &block.coding else { return Ok(false) };
        let chunk = ChunkRead { metadata, output, group };
        let read_size = chunk.fetch_size(read_size);
        if block.length <= read_size as u64 {
            return Ok(false);
        }
        let mut stored =
            Stream::new(&mut *open.reader, &mut buffers.fetched, block.range(), read_size);
        let decoded = buffers.unpacker.unpack(chunk, &mut stored)?;
        stored.finish().during("read", self.store, &open.file.name)?;
        decoded.or_else(|error| self.undecodable(block, open, &error)).map(|()| true)
    }

    fn unreadable(&self, blocks: &[Block], file: &DataFile, why: &str) -> Result<()> {
        let message = format!("cannot be read: {} {why}", printable(&file.name));
        blocks.iter().try_for_each(|block| self.damaged(block, message.clone()))
    }

    fn undecodable(&self, block: &Block, open: &mut OpenFile<'_>, error: &io::Error) -> Result<()> {
        let why = match error.kind() {
            ErrorKind::OutOfMemory => return Err(Error::resources(error.kind().into())),
            ErrorKind::UnexpectedEof => format!("has a truncated chunk for {}", block.region),
            _ => format!("has a damaged chunk for {}: {error}", block.region),
        };
        let why = unless_pointer(&mut *open.reader, why);
        self.unreadable(std::slice::from_ref(block), open.file, &why)
    }

    fn failed_checksum(&self, block: &Block, file: &DataFile) -> Result<()> {
        let Block { region, offset, .. } = block;
        self.damaged(
            block,
            format!("{region} fails its checksum in {} at byte {offset}", file.name),
        )
    }

    fn damaged(&self, block: &Block, message: String) -> Result<()> {
        let Some(survey) = &self.survey else {
            return Err(Error::corrupt(format!(
                "{}: {} {message}.",
                self.place,
                self.contents.name_of(block.array)
            ))
            .with_hint(Hint::Verify));
        };
        survey.lock().push(Damage {
            array: block.array,
            region: block.region.clone(),
            file: block.file,
            message,
        });
        Ok(())
    }
}
