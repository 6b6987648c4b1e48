//! Does one read of a load: fetches its blocks, decodes and checks them, and writes them to the
//! targets that want them. `schedule.rs` gives the reads to the threads.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use shardkeep_array::Region;
use shardkeep_format::codec::Codec;
use shardkeep_format::{Hash, printable};
use shardkeep_store::Reader;
use shardkeep_store::sync::Mutex;

use super::catalog::{Block, Coding, DataFile};
use super::chunks::{ChunkRead, Unpacker};
use super::contents::Contents;
use super::patches::PatchReader;
use super::reading::ReadBuffers;
use super::reads::Read;
use super::targets::BlockOutput;
use super::tiles::{FetchedTile, TileDecoder};
use crate::error::{During, Hint};
use crate::folder::{LONGEST_POINTER, ReadFolder, unless_pointer};
use crate::runtime::ThreadGroup;
use crate::runtime::stream::{InMemory, Stream};
use crate::{Error, Result};

/// A thread's decoded tile and the codec's planes, or its window on a zstd stream.
pub(super) const SCRATCH: usize = 2 << 20;
pub(super) const SMALLEST_READ: usize = 1 << 20;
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

/// Blocks of one file, and their outputs.
pub(super) struct Assignment<'w, 't> {
    pub read: Read<'w>,
    pub outputs: &'w mut [BlockOutput<'t>],
}

impl<'w, 't> Assignment<'w, 't> {
    /// `outputs` are those of the blocks of all `reads`, in order.
    pub fn divide(
        reads: Vec<Read<'w>>,
        mut outputs: &'w mut [BlockOutput<'t>],
    ) -> impl Iterator<Item = Self> {
        reads.into_iter().map_while(move |read| {
            Some(Self { outputs: outputs.split_off_mut(..read.blocks.len())?, read })
        })
    }
}

/// The file that a thread is at.
pub(super) struct OpenFile<'a> {
    pub file: &'a DataFile,
    reader: Box<dyn Reader>,
    patches: PatchReader<'a>,
}

impl Loader<'_> {
    fn decoded_size(&self, block: &Block) -> usize {
        block.region.len() * self.contents.arrays[block.array].dtype.size()
    }

    pub fn decoded_sizes(&self, blocks: &[Block]) -> u64 {
        blocks.iter().fold(0, |sum, block| sum.saturating_add(self.decoded_size(block) as u64))
    }

    pub fn open<'f>(
        &'f self,
        files: &'f [DataFile],
        read: &Read<'_>,
        read_size: usize,
    ) -> Result<Option<OpenFile<'f>>> {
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

    pub fn read(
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
        let source = (file, &mut open.patches);
        let decoders = (&mut buffers.tiles, &mut buffers.unpacker);
        self.decode_all(blocks, &mut outputs[first..there], fetched, source, decoders, group)
    }

    /// Decodes `blocks` from the bytes of `file` that start with the first of them.
    pub fn decode_all(
        &self,
        blocks: &[Block],
        outputs: &mut [BlockOutput<'_>],
        fetched: &[u8],
        (file, patches): (&DataFile, &mut PatchReader<'_>),
        (tiles, unpacker): (&mut TileDecoder, &mut Unpacker),
        group: &ThreadGroup<'_>,
    ) -> Result<()> {
        let start = blocks[0].offset;
        for (at, output) in outputs.iter_mut().enumerate() {
            let block = output.block();
            let range = block.range();
            let bytes = &fetched[(range.start - start) as usize..(range.end - start) as usize];
            let stored = &bytes[..block.length as usize];
            match &block.coding {
                Coding::Fill => output.fill(stored)?,
                Coding::Chunk(metadata) => {
                    let chunk = ChunkRead { metadata, output, group };
                    let decoded = unpacker.unpack(chunk, stored)?;
                    decoded.or_else(|error| self.undecodable(block, file, &error))?;
                }
                Coding::Tile(_) | Coding::Patched(..) | Coding::Strided(_) => {
                    self.decode(bytes, output, &blocks[at..], (file, patches), tiles)?;
                }
            }
        }
        Ok(())
    }

    /// Decodes a fetched slab, or a tile with its patch. `later` are the blocks of the read from this one on.
    fn decode(
        &self,
        bytes: &[u8],
        output: &mut BlockOutput<'_>,
        later: &[Block],
        (file, patches): (&DataFile, &mut PatchReader<'_>),
        decoder: &mut TileDecoder,
    ) -> Result<()> {
        let block = output.block();
        let is_intact = match block.coding {
            Coding::Strided(ref array) => decoder.deliver_slab(array, bytes, output)?,
            Coding::Tile(codec) | Coding::Patched(codec, _) => {
                let patch = block.patch().map(|patch| patches.read(patch, later)).transpose()?;
                let tile = match patch.transpose() {
                    Ok(patch) => {
                        FetchedTile { codec, bytes, patch, size: self.decoded_size(block) }
                    }
                    Err(damage) => return self.damaged(block, damage),
                };
                decoder.deliver(&tile, output)?
            }
            Coding::Chunk(_) | Coding::Fill => unreachable!("neither is a tile or a slab"),
        };
        if is_intact { Ok(()) } else { self.failed_checksum(block, file) }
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
        let (Coding::Tile(_) | Coding::Patched(..) | Coding::Strided(_), SMALLEST_IN_PLACE..) =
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
        let source = (open.file, &mut open.patches);
        self.decode(&scratch[..length], output, later, source, &mut buffers.tiles).map(|()| true)
    }

    /// Reads a raw block straight into the one target that wants all of it, if that is the faster way.
    fn read_in_place(&self, output: &mut BlockOutput<'_>, open: &mut OpenFile<'_>) -> Result<bool> {
        let block = output.block();
        let is_raw = match &block.coding {
            Coding::Strided(array) => array.layout.is_plain(),
            coding => matches!(coding, Coding::Tile(Codec::Raw)),
        };
        let is_plain = is_raw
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
        let stored = runs.iter().map(|run| &**run);
        let is_intact = match &block.coding {
            Coding::Strided(array) => array.check(&block.region, stored),
            _ => block.hash.is_none_or(|hash| hash == Hash::of_parts(stored)),
        };
        if !is_intact {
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
        decoded.or_else(|error| self.undecodable(block, open.file, &error)).map(|()| true)
    }

    pub fn unreadable(&self, blocks: &[Block], file: &DataFile, why: &str) -> Result<()> {
        let message = format!("cannot be read: {} {why}", printable(&file.name));
        blocks.iter().try_for_each(|block| self.damaged(block, message.clone()))
    }

    pub fn undecodable(&self, block: &Block, file: &DataFile, error: &io::Error) -> Result<()> {
        let mut why = match error.kind() {
            ErrorKind::OutOfMemory => return Err(Error::resources(error.kind().into())),
            ErrorKind::UnexpectedEof => format!("has a truncated chunk for {}", block.region),
            _ => format!("has a damaged chunk for {}: {error}", block.region),
        };
        if block.range().end < LONGEST_POINTER
            && let Ok(mut reader) = self.store.open(&file.name)
        {
            why = unless_pointer(&mut *reader, why);
        }
        self.unreadable(std::slice::from_ref(block), file, &why)
    }

    fn failed_checksum(&self, block: &Block, file: &DataFile) -> Result<()> {
        if let Coding::Strided(_) = block.coding {
            // The checksum covers the whole array, so the damage may be in any of its blocks.
            return self.damaged(block, format!("fails its checksum in {}", printable(&file.name)));
        }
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
