//! Reads blocks on all cores, checks them, and paints them into the arrays that want them.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use shardkeep_array::{Buffer, Canvas, Cast, Casting, DType, Region};
use shardkeep_format::Hash;
use shardkeep_format::codec::{Codec, Decoder};
use shardkeep_store::{Reader, Store};

use super::catalog::{Block, Blocks, Contents, DataFile};
use super::checkpoint::Reading;
use super::native::open_exactly;
use super::reads::{Read, plan_reads};
use crate::control::Crew;
use crate::error::{During, place};
use crate::{Error, Result};

/// A thread's decoded tile and the codec's planes.
const SCRATCH: usize = 2 << 20;
const SMALLEST_READ: usize = 1 << 20;
/// A smaller block, or one in shorter runs, is cheaper to read with its neighbours and copy.
const SMALLEST_IN_PLACE: u32 = 128 << 10;
const SHORTEST_RUN_IN_PLACE: usize = 1 << 10;

/// Memory to fill with a region of an array, row-major. The part of `region` past the array's end
/// is left as it is.
pub struct Target<'a> {
    pub array: usize,
    pub region: Region,
    pub dtype: DType,
    pub bytes: &'a mut [u8],
}

/// Something wrong with the data in a file.
pub(super) struct Damage {
    pub array: usize,
    pub message: String,
}

pub(super) struct Loader<'a> {
    store: &'a dyn Store,
    contents: &'a Contents,
    /// By array.
    canvases: HashMap<usize, Vec<(Canvas<'a>, DType)>>,
    casts: HashMap<(DType, DType), Cast>,
    /// Set to go on past damage.
    survey: Option<Mutex<Vec<Damage>>>,
}

/// What one thread keeps between reads.
#[derive(Default)]
struct Desk {
    open: Option<(usize, Box<dyn Reader>)>,
    fetched: Buffer,
    decoded: Buffer,
    decoder: Decoder,
}

impl<'a> Loader<'a> {
    /// A loader that fills `targets`, and stops at the first damage.
    pub fn new(
        store: &'a dyn Store,
        contents: &'a Contents,
        targets: Vec<Target<'a>>,
        casting: Casting,
    ) -> Result<Self> {
        let (mut canvases, mut casts) = (HashMap::<_, Vec<_>>::new(), HashMap::new());
        for Target { array, region, dtype, bytes } in targets {
            let info =
                contents.arrays.get(array).filter(|info| info.shape.len() == region.shape().len());
            let Some((info, canvas)) = info.zip(Canvas::new(bytes, region, dtype.size())) else {
                return Err(Error::Mismatch(format!(
                    "a region does not fit {}",
                    contents.name_of(array)
                )));
            };
            if info.dtype != dtype {
                casts
                    .entry((info.dtype, dtype))
                    .or_insert_with(|| Cast::new(info.dtype, dtype, casting));
            }
            canvases.entry(array).or_default().push((canvas, dtype));
        }
        Ok(Self { store, contents, canvases, casts, survey: None })
    }

    /// A loader that only checks, and lists all damage.
    pub fn surveyor(store: &'a dyn Store, contents: &'a Contents) -> Self {
        let (canvases, casts) = Default::default();
        Self { store, contents, canvases, casts, survey: Some(Mutex::default()) }
    }

    pub fn wanted(&self) -> Vec<(usize, &Region)> {
        let of_array = self
            .canvases
            .iter()
            .map(|(&array, all)| all.iter().map(move |c| (array, c.0.region())));
        of_array.flatten().collect()
    }

    pub fn run(self, mut found: Blocks, reading: &Reading<'_>) -> Result<Vec<Damage>> {
        let tuning = self.store.tuning();
        let budget = reading.budget.suited_to(tuning);
        let most = (budget.memory / (SCRATCH + SMALLEST_READ.max(tuning.part_size / 2))).max(1);
        // Each thread also decodes, so it takes twice as many to keep the requests in flight.
        let threads = (budget.threads + 2 * tuning.in_flight).min(most);
        let read_size = (budget.memory / threads)
            .saturating_sub(SCRATCH)
            .clamp(SMALLEST_READ, tuning.read_size);
        reading
            .monitor
            .expect(found.blocks.iter().map(|block| self.decoded_size(block) as u64).sum());
        let reads = plan_reads(&mut found.blocks, read_size as u64, tuning.read_gap);
        let next = AtomicUsize::new(0);
        Crew::new(reading.monitor).run(threads.min(reads.len()), "sk-read", |crew| {
            let mut desk = Desk::default();
            while let Some(read) = reads.get(next.fetch_add(1, Relaxed)) {
                crew.check()?;
                self.read(read, &found.files[read.file], &mut desk)?;
                reading
                    .monitor
                    .advance(read.blocks.iter().map(|b| self.decoded_size(b) as u64).sum());
            }
            Ok(())
        })?;
        Ok(self.survey.map(Mutex::into_inner).unwrap_or_default())
    }

    fn decoded_size(&self, block: &Block) -> usize {
        block.region.len() * self.contents.arrays[block.array].dtype.size()
    }

    fn read(&self, read: &Read<'_>, file: &DataFile, desk: &mut Desk) -> Result<()> {
        let reader = match &mut desk.open {
            Some((open, reader)) if *open == read.file => reader,
            slot => match open_exactly(self.store, &file.name, file.size)? {
                Ok(reader) => &mut slot.insert((read.file, reader)).1,
                Err(why) => {
                    let message = format!("cannot be read: {} {why}", file.name);
                    return read
                        .blocks
                        .iter()
                        .try_for_each(|block| self.damaged(block, message.clone()));
                }
            },
        };
        let mut blocks = read.blocks;
        while let [block, rest @ ..] = blocks
            && self.read_in_place(block, file, &mut **reader)?
        {
            blocks = rest;
        }
        let Some(start) = blocks.first().map(|block| block.offset) else { return Ok(()) };
        let fetched = reader
            .read(start..read.range.end, &mut desk.fetched)
            .during("read", self.store, &file.name)?;
        for block in blocks {
            let range = block.range();
            let (stored, padding) = fetched
                [(range.start - start) as usize..(range.end - start) as usize]
                .split_at(block.length as usize);
            let size = self.decoded_size(block);
            let tile = if block.codec == Codec::Raw && stored.len() == size {
                Some(stored)
            } else {
                let tile = desk.decoded.reserve(size).map_err(Error::resources)?;
                desk.decoder.decode(block.codec, stored, tile).ok().map(|()| &*tile)
            };
            let is_intact = |tile: &&[u8]| {
                block.hash.is_none_or(|hash| hash == Hash::of(tile))
                    && padding.iter().all(|&byte| byte == 0)
            };
            match tile.filter(is_intact) {
                Some(tile) => self.paint(block, tile)?,
                None => self.failed_checksum(block, file)?,
            }
        }
        Ok(())
    }

    /// Reads a raw block straight into the one target that wants all of it, if that is the faster way.
    fn read_in_place(
        &self,
        block: &Block,
        file: &DataFile,
        reader: &mut dyn Reader,
    ) -> Result<bool> {
        let is_plain =
            block.codec == Codec::Raw && block.padding == 0 && block.length >= SMALLEST_IN_PLACE;
        if !is_plain || block.length as usize != self.decoded_size(block) {
            return Ok(false);
        }
        let mut wanting = self
            .canvases_of(block)
            .iter()
            .filter(|c| c.0.region().intersect(&block.region).is_some());
        let (Some((canvas, dtype)), None) = (wanting.next(), wanting.next()) else {
            return Ok(false);
        };
        if *dtype != self.contents.arrays[block.array].dtype
            || !canvas.region().contains(&block.region)
        {
            return Ok(false);
        }
        let mut runs = Vec::new();
        // SAFETY: blocks do not overlap, and each belongs to one read, which one thread has taken.
        unsafe { canvas.paint(&block.region, |_, run| runs.push(run)) };
        if runs[0].len() < SHORTEST_RUN_IN_PLACE
            || !reader
                .read_in_place(block.offset, &mut runs)
                .during("read", self.store, &file.name)?
        {
            return Ok(false);
        }
        if block.hash.is_some_and(|hash| hash != Hash::of_parts(runs.iter().map(|run| &**run))) {
            self.failed_checksum(block, file)?;
        }
        Ok(true)
    }

    fn canvases_of(&self, block: &Block) -> &[(Canvas<'a>, DType)] {
        self.canvases.get(&block.array).map_or(&[], Vec::as_slice)
    }

    fn paint(&self, block: &Block, tile: &[u8]) -> Result<()> {
        let from = self.contents.arrays[block.array].dtype;
        let mut result = Ok(());
        for (canvas, to) in self.canvases_of(block) {
            let cast = if from == *to { None } else { self.casts.get(&(from, *to)) };
            let paint = |at: usize, run: &mut [u8]| {
                let source = &tile[at * from.size()..];
                match cast {
                    None => run.copy_from_slice(&source[..run.len()]),
                    Some(cast) if result.is_ok() => {
                        result = cast.run(&source[..run.len() / to.size() * from.size()], run);
                    }
                    Some(_) => {}
                }
            };
            // SAFETY: as in `read_in_place`.
            unsafe { canvas.paint(&block.region, paint) };
        }
        result.map_err(|lossy| {
            Error::Mismatch(format!(
                "{}: cannot cast {}: {lossy}.\n  Pass casting=\"unsafe\" if that is intended.",
                place(self.store),
                self.contents.name_of(block.array)
            ))
        })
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
            return Err(Error::Corrupt(format!(
                "{}: {} {message}.\n  shardkeep.verify lists all damage.",
                place(self.store),
                self.contents.name_of(block.array)
            )));
        };
        survey.lock().push(Damage { array: block.array, message });
        Ok(())
    }
}
