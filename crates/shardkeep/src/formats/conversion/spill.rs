//! Keeps a conversion from decoding the same blocks again for every batch.
//!
//! A target is written in its own order, which under a mapping may cut across the stored blocks:
//! each tile of a stacked leaf has a little of every layer. If the leaf is larger than a batch,
//! every batch would decode all of it. So it is read once, in its own order, and spilled to a
//! temporary file in pieces that are cut as the batches will want them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use shardkeep_array::{Buffer, Casting, DType, Grid, Region, View};
use shardkeep_format::Hash;
use shardkeep_store::Reader;
use shardkeep_store::sync::Mutex;
use tracing::debug;

use super::memory::MemorySplit;
use crate::read::{Reading, Source, SuppliedBlock, Supplier, Target, cut};
use crate::{Error, Result};

/// Bytes in a piece, at most.
const PIECE: usize = 1 << 20;
/// Reading this much again costs less than a temporary file does.
const TOLERATED: usize = 4 << 20;
/// About what it takes to keep track of a piece.
const BYTES_PER_PIECE: usize = 256;
/// This many pieces are allowed under any memory limit.
const FEW_PIECES: usize = 1 << 16;

/// How one stored array is spilled.
struct Plan {
    array: usize,
    dtype: DType,
    /// The first and the last batch that need it.
    first: usize,
    last: usize,
    /// What is read at a time.
    boxes: Vec<Region>,
    /// For each axis, where some batch's need starts or ends.
    cuts: Vec<BTreeSet<usize>>,
}

/// Reads the batches of one source, in order.
pub(super) struct Spill<'a> {
    source: &'a Source,
    /// Where to spill, if not in the system's temporary folder.
    folder: Option<&'a Path>,
    plans: Vec<Plan>,
    /// Computed arrays are spilled in these dtypes, so that they are rounded only once.
    dtypes: HashMap<usize, DType>,
    copies: Arc<Copies>,
}

impl<'a> Spill<'a> {
    /// `batches` has the regions of arrays that each batch will read.
    pub fn new(
        source: &'a Source,
        batches: impl Iterator<Item = Vec<(usize, DType, Region)>>,
        memory: MemorySplit,
        folder: Option<&'a Path>,
    ) -> Self {
        let mut needs = BTreeMap::<_, Vec<_>>::new();
        let mut wanted = HashSet::new();
        for (batch, parts) in batches.enumerate().filter(|_| source.has_fixed_blocks()) {
            for (array, dtype, region) in parts {
                wanted.insert((array, dtype));
                for window in source.composite(array).iter().flat_map(|c| c.windows(&region)) {
                    needs.entry(window.input.array).or_default().push((batch, window.bounds));
                }
            }
        }
        let dtypes = source.computed_dtypes(wanted);
        let plans = needs.iter().filter_map(|(&array, needs)| {
            let dtype = *dtypes.get(&array).unwrap_or(&source.contents().arrays[array].dtype);
            plan(source, (array, dtype), needs, memory)
        });
        Self { source, folder, plans: plans.collect(), dtypes, copies: Arc::default() }
    }

    /// Spills what `batch` is the first to need, and lets go of what none will need again.
    pub fn prepare(&self, batch: usize, casting: Casting, reading: &Reading<'_>) -> Result<()> {
        for plan in self.plans.iter().filter(|plan| plan.last + 1 == batch) {
            self.copies.0.lock().remove(&plan.array);
        }
        let due: Vec<_> = self.plans.iter().filter(|plan| plan.first == batch).collect();
        if due.is_empty() {
            return Ok(());
        }
        debug!(arrays = due.len(), "spilling to a temporary file");
        let existing = self.folder.and_then(|folder| folder.ancestors().find(|path| path.is_dir()));
        let beside = existing.and_then(|folder| tempfile::tempfile_in(folder).ok());
        let file = beside.map_or_else(tempfile::tempfile, Ok).map_err(cannot_spill)?;
        let mut file = SpillFile { file: Arc::new(file), size: 0 };
        let mut buffer = Buffer::default();
        for plan in due {
            let blocks = self.copy(plan, &mut file, &mut buffer, casting, reading)?;
            self.copies.0.lock().insert(plan.array, (file.clone(), blocks));
        }
        Ok(())
    }

    /// As [`Source::read`], for the batch that was prepared last.
    pub fn read(
        &self,
        mut targets: Vec<Target<'_>>,
        casting: Casting,
        reading: &Reading<'_>,
    ) -> Result<()> {
        let spilled: HashSet<_> = self.copies.0.lock().keys().copied().collect();
        if !spilled.is_empty() {
            let copy =
                self.source.supplied_by("a temporary file", self.copies.clone(), &self.dtypes);
            let targets = targets.iter_mut().map(Target::reborrow).collect();
            copy.read_from(&|array| spilled.contains(&array), targets, casting, reading)?;
        }
        let borrowed = targets.iter_mut().map(Target::reborrow).collect();
        self.source.read_from(&|array| !spilled.contains(&array), borrowed, casting, reading)?;
        self.source.check_twins(&targets, casting, reading)
    }

    fn copy(
        &self,
        plan: &Plan,
        file: &mut SpillFile,
        buffer: &mut Buffer,
        casting: Casting,
        reading: &Reading<'_>,
    ) -> Result<Vec<SuppliedBlock>> {
        let Plan { array, dtype, .. } = *plan;
        let mut blocks = Vec::new();
        let mut piece = vec![0; PIECE];
        for region in &plan.boxes {
            let size = region.len() * dtype.size();
            if buffer.len() < size {
                *buffer = Buffer::paged(size).map_err(Error::resources)?;
            }
            let target =
                Target { array, region: region.clone(), dtype, bytes: &mut buffer[..size] };
            self.source.read(vec![target], casting, reading)?;
            let view = View::contiguous(region.clone(), dtype);
            for cell in cells(region, &plan.cuts) {
                let slabs = Grid::slabs(cell, PIECE / dtype.size());
                for region in (0..slabs.count()).map(|number| slabs.cell(number)) {
                    reading.monitor.check()?;
                    let piece = &mut piece[..region.len() * dtype.size()];
                    view.gather(buffer, &region, piece);
                    (&*file.file).write_all(piece).map_err(cannot_spill)?;
                    let offset = file.size;
                    let hash = Some(Hash::of(piece));
                    blocks.push(SuppliedBlock { array, region, file: array, offset, hash });
                    file.size += piece.len() as u64;
                }
            }
        }
        Ok(blocks)
    }
}

fn cannot_spill(source: io::Error) -> Error {
    let context = "cannot write a temporary file for a leaf that is larger than the memory limit \
                   allows. Make room beside the target or in TMPDIR, or raise the limit";
    Error::Storage { context: context.into(), source }
}

/// `None` unless spilling pays. `needs` are the regions that batches need, by ascending batch.
fn plan(
    source: &Source,
    (array, dtype): (usize, DType),
    needs: &[(usize, Region)],
    memory: MemorySplit,
) -> Option<Plan> {
    let (first, last) = (needs.first()?.0, needs.last()?.0);
    if first == last {
        return None;
    }
    let info = &source.contents().arrays[array];
    let edges = source.edges(array);
    let counts: Vec<_> = edges.iter().map(Vec::len).collect();
    let numbers = Grid::over(Region::whole(&counts), &vec![1; counts.len()]);
    let mut last_reader = HashMap::new();
    let mut repeats = 0usize;
    for (batch, region) in needs {
        let touched = region.ranges().zip(&edges).map(|(range, edges)| {
            let before = |index| edges.partition_point(|&edge| edge < index);
            before(range.start + 1).saturating_sub(1)..before(range.end)
        });
        let blocks = numbers.overlapping(&Region::new(touched));
        repeats +=
            blocks.filter(|&n| last_reader.insert(n, batch).is_some_and(|b| b != batch)).count();
    }
    // A block that is larger than a batch would be decoded as often on its way to the file.
    let block_bytes = info.nbytes() / numbers.count().max(1);
    let wasted = repeats.saturating_mul(block_bytes);
    if wasted <= TOLERATED.max(info.nbytes() / 4) || block_bytes > memory.quarter.memory {
        return None;
    }
    let whole = Region::around(needs.iter().map(|(_, region)| region))?;
    let boxes = cut::in_boxes(&whole, &edges, None, memory.sizes(dtype.size()));
    let mut cuts = vec![BTreeSet::new(); counts.len()];
    for (_, region) in needs {
        cuts.iter_mut().zip(region.ranges()).for_each(|(cuts, r)| cuts.extend([r.start, r.end]));
    }
    let count = |region: &Region| {
        let along = region.ranges().zip(&cuts).map(|(range, cuts)| ranges(range, cuts).len());
        along.fold(1, usize::saturating_mul)
    };
    let pieces = boxes.iter().map(count).fold(0, usize::saturating_add);
    (pieces <= FEW_PIECES.max(memory.quarter.memory / BYTES_PER_PIECE)).then_some(Plan {
        array,
        dtype,
        first,
        last,
        boxes,
        cuts,
    })
}

/// `range`, divided at `cuts`.
fn ranges(range: Range<usize>, cuts: &BTreeSet<usize>) -> Vec<Range<usize>> {
    let ends = cuts.range(range.start + 1..range.end).copied().chain([range.end]);
    ends.scan(range.start, |start, end| Some(std::mem::replace(start, end)..end)).collect()
}

/// `region`, divided at the `cuts` of each axis.
fn cells(region: &Region, cuts: &[BTreeSet<usize>]) -> Vec<Region> {
    let mut cells = vec![region.clone()];
    for (axis, (range, cuts)) in region.ranges().zip(cuts).enumerate() {
        let parts = ranges(range, cuts);
        cells = cells
            .iter()
            .flat_map(|cell| parts.iter().map(move |part| cell.with_range(axis, part.clone())))
            .collect();
    }
    cells
}

/// It has no name, so it is gone with its last handle, even if the process is killed.
#[derive(Clone)]
struct SpillFile {
    file: Arc<File>,
    size: u64,
}

impl Reader for SpillFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn fetch(&mut self, range: Range<u64>, scratch: &mut Buffer) -> io::Result<Range<usize>> {
        let bytes = scratch.reserve((range.end - range.start) as usize)?;
        self.file.read_exact_at(bytes, range.start)?;
        Ok(0..bytes.len())
    }
}

/// The arrays that are spilled now. Each one's number is also that of its file.
#[derive(Default)]
struct Copies(Mutex<HashMap<usize, (SpillFile, Vec<SuppliedBlock>)>>);

impl Supplier for Copies {
    fn blocks(&self, wanted: &[(usize, &Region)]) -> Result<Vec<SuppliedBlock>> {
        let copies = self.0.lock();
        let mut by_array = BTreeMap::<_, Vec<_>>::new();
        wanted.iter().for_each(|&(array, region)| by_array.entry(array).or_default().push(region));
        let mut found = Vec::new();
        for (array, regions) in by_array {
            let blocks = copies.get(&array).into_iter().flat_map(|(_, blocks)| blocks);
            let is_wanted =
                |block: &&SuppliedBlock| regions.iter().any(|r| r.overlaps(&block.region));
            found.extend(blocks.filter(is_wanted).cloned());
        }
        Ok(found)
    }

    fn open(&self, file: usize) -> io::Result<Box<dyn Reader>> {
        Ok(Box::new(self.0.lock().get(&file).ok_or(io::ErrorKind::NotFound)?.0.clone()))
    }
}
