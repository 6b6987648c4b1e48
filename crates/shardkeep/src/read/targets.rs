//! Copies or casts decoded elements into every target that wants them.
//!
//! Threads fill the targets side by side. [`Targets::divide`] checks that no two blocks overlap,
//! and gives out one [`BlockOutput`] for each, which can reach only its own block's elements.
//! Several stored arrays may fill one composite, but then never the same element of it.
#![allow(unsafe_code)]

use std::collections::HashMap;

use shardkeep_array::{Cast, Casting, DType, LossyCast, OutputArray, Region, Scaling};

use super::catalog::Block;
use super::composite::{Composite, Window};
use super::contents::Contents;
use super::regions::{HasRegion, RegionIndex};
use super::window::{Elements, Paste};
use crate::error::Hint;
use crate::{Error, Result};

/// Shorter runs are cheaper to decode together and copy.
const SHORTEST_RUN: usize = 1 << 10;

/// Memory to fill with a region of an array, row-major. The part of `region` past the array's end
/// is left as it is.
pub struct Target<'a> {
    pub array: usize,
    pub region: Region,
    pub dtype: DType,
    pub bytes: &'a mut [u8],
}

impl Target<'_> {
    pub(crate) fn reborrow(&mut self) -> Target<'_> {
        Target {
            array: self.array,
            region: self.region.clone(),
            dtype: self.dtype,
            bytes: self.bytes,
        }
    }
}

pub(super) struct Targets<'a> {
    place: &'a str,
    contents: &'a Contents,
    by_array: HashMap<usize, RegionIndex<Output<'a>>>,
    composites: Vec<(&'a Composite, Output<'a>)>,
    /// For each stored array, what composites want of it, and their positions in `composites`.
    windows: HashMap<usize, RegionIndex<(Window<'a>, usize)>>,
    casts: HashMap<(DType, DType, Option<Scaling>), Cast>,
}

struct Output<'a> {
    memory: OutputArray<'a>,
    dtype: DType,
}

impl HasRegion for Output<'_> {
    fn region(&self) -> &Region {
        self.memory.region()
    }
}

impl HasRegion for (Window<'_>, usize) {
    fn region(&self) -> &Region {
        &self.0.bounds
    }
}

/// The exclusive right to one block's elements in all targets.
pub(super) struct BlockOutput<'t> {
    block: &'t Block,
    targets: &'t Targets<'t>,
}

/// The memory for a block, if just one target wants it, whole and in its stored dtype.
pub(super) struct InPlace<'o> {
    region: &'o Region,
    memory: &'o OutputArray<'o>,
}

impl<'a> Targets<'a> {
    /// The numbers of `composites` follow those of the arrays of `contents`.
    pub fn new(
        place: &'a str,
        contents: &'a Contents,
        composites: &'a [Composite],
        targets: Vec<Target<'a>>,
        casting: Casting,
    ) -> Result<Self> {
        let (by_array, windows, casts) = Default::default();
        let mut all = Self { place, contents, by_array, composites: Vec::new(), windows, casts };
        let mut outputs = HashMap::<_, Vec<_>>::new();
        let mut windows = HashMap::<_, Vec<_>>::new();
        for Target { array, region, dtype, bytes } in targets {
            let composite =
                array.checked_sub(contents.arrays.len()).and_then(|i| composites.get(i));
            let rank = match composite {
                Some(composite) => Some(composite.folding().shape().len()),
                None => contents.arrays.get(array).map(|info| info.shape.len()),
            };
            let memory = OutputArray::new(bytes, region, dtype.size());
            let Some(memory) = memory.filter(|memory| rank == Some(memory.region().shape().len()))
            else {
                let name = contents.name_of(array);
                return Err(Error::mismatch(format!("a region does not fit {name}")));
            };
            let Some(composite) = composite else {
                all.prepare_cast(array, dtype, None, casting);
                outputs.entry(array).or_default().push(Output { memory, dtype });
                continue;
            };
            for window in composite.windows(memory.region()) {
                let stored = window.input.array;
                all.prepare_cast(stored, dtype, composite.scaling(), casting);
                windows.entry(stored).or_default().push((window, all.composites.len()));
            }
            all.composites.push((composite, Output { memory, dtype }));
        }
        all.by_array.extend(outputs.into_iter().map(|(array, all)| (array, RegionIndex::new(all))));
        all.windows.extend(windows.into_iter().map(|(array, all)| (array, RegionIndex::new(all))));
        Ok(all)
    }

    fn prepare_cast(
        &mut self,
        array: usize,
        to: DType,
        scaling: Option<Scaling>,
        casting: Casting,
    ) {
        let from = self.contents.arrays[array].dtype;
        if from != to || scaling.is_some() {
            let cast = || Cast::scaled(from, to, casting, scaling);
            self.casts.entry((from, to, scaling)).or_insert_with(cast);
        }
    }

    /// Regions of stored arrays. A window with gaps in it counts as its bounds.
    pub fn wanted(&self) -> Vec<(usize, &Region)> {
        let of_array = self.by_array.iter().map(|(&array, outputs)| {
            outputs.all().iter().map(move |output| (array, output.memory.region()))
        });
        let windows = self.windows.values().flat_map(RegionIndex::all);
        of_array.flatten().chain(windows.map(|(w, _)| (w.input.array, &w.bounds))).collect()
    }

    /// Whether any target needs the block. One that overlaps a [`wanted`](Self::wanted) region may
    /// still lie in a gap of its window.
    pub fn need(&self, block: &Block) -> bool {
        self.by_array.contains_key(&block.array)
            || self.windows_of(block).any(|(w, _)| w.parts_within(&block.region).next().is_some())
    }

    fn windows_of(&self, block: &Block) -> impl Iterator<Item = &(Window<'a>, usize)> {
        let windows = self.windows.get(&block.array);
        windows.into_iter().flat_map(|windows| windows.overlapping(&block.region))
    }

    /// An output for each of `blocks`, in their order. Fails if two would write the same element.
    pub fn divide<'t>(&'t mut self, blocks: &'t [Block]) -> Result<Vec<BlockOutput<'t>>> {
        let mut regions = HashMap::<_, Vec<_>>::with_capacity(self.by_array.len());
        for block in blocks {
            let is_wanted =
                self.by_array.contains_key(&block.array) || self.windows.contains_key(&block.array);
            if is_wanted && !block.region.is_empty() {
                regions.entry(block.array).or_default().push(&block.region);
            }
        }
        for (array, mut regions) in regions {
            if !Region::are_apart(&mut regions) {
                let name = self.contents.name_of(array);
                return Err(Error::corrupt(format!(
                    "{}: stored parts of {name} overlap",
                    self.place
                )));
            }
        }
        let targets = &*self;
        Ok(blocks.iter().map(|block| BlockOutput { block, targets }).collect())
    }

    fn cannot_cast(&self, array: usize, lossy: &LossyCast) -> Error {
        Error::mismatch(format!(
            "{}: cannot cast {}: {lossy}.",
            self.place,
            self.contents.name_of(array)
        ))
        .with_hint(if lossy.only_rounds() { Hint::AskToRound } else { Hint::UnsafeCast })
    }
}

impl<'t> BlockOutput<'t> {
    pub fn block(&self) -> &'t Block {
        self.block
    }

    pub fn cannot_cast(&self, lossy: &LossyCast) -> Error {
        self.targets.cannot_cast(self.block.array, lossy)
    }

    /// The targets that want some of `region`.
    fn outputs(&self, region: &Region) -> impl Iterator<Item = &'t Output<'t>> {
        let outputs = self.targets.by_array.get(&self.block.array);
        outputs.into_iter().flat_map(|outputs| outputs.overlapping(region))
    }

    /// Whether any target wants some of `region`. What none wants may be left unread.
    pub fn is_wanted(&self, region: &Region) -> bool {
        // Every field is named, so that a new kind of target cannot be overlooked here.
        let Targets { place: _, contents: _, by_array: _, composites: _, windows: _, casts: _ } =
            self.targets;
        self.outputs(region).next().is_some()
            || self.targets.windows_of(self.block).any(|(window, _)| window.bounds.overlaps(region))
    }

    /// Whether a composite wants some of the block. It may transpose, and then needs many rows at once.
    pub fn feeds_composites(&self) -> bool {
        self.targets.windows_of(self.block).next().is_some()
    }

    /// The block's elements, less those past the array's end.
    fn bounds(&self) -> Option<Region> {
        self.block.region.intersect(&self.targets.contents.arrays[self.block.array].region())
    }

    /// Where the block can be read or decoded to without a copy, if anywhere.
    pub fn in_place(&mut self) -> Option<InPlace<'_>> {
        let region = &self.block.region;
        let info = &self.targets.contents.arrays[self.block.array];
        let mut wanting = self.outputs(region);
        let (Some(Output { memory, dtype }), None) = (wanting.next(), wanting.next()) else {
            return None;
        };
        if self.feeds_composites() {
            return None;
        }
        let fits = memory.region().contains(region) && info.region().contains(region);
        let is_worth = || memory.region() == region || memory.run_length(region) >= SHORTEST_RUN;
        (*dtype == info.dtype && fits && is_worth()).then_some(InPlace { region, memory })
    }

    /// `elements` are those of `part` of the block.
    pub fn write(&mut self, part: &Region, elements: &[u8]) -> Result<()> {
        let Some(bounds) = self.bounds() else { return Ok(()) };
        let targets = self.targets;
        let array = self.block.array;
        let from = targets.contents.arrays[array].dtype;
        let mut result = Ok(());
        for Output { memory, dtype: to } in self.outputs(part) {
            let cast = if from == *to { None } else { targets.casts.get(&(from, *to, None)) };
            let write = |at: usize, run: &mut [u8]| {
                let source = &elements[at * from.size()..];
                match cast {
                    None => run.copy_from_slice(&source[..run.len()]),
                    Some(cast) if result.is_ok() => {
                        result = cast.run(&source[..run.len() / to.size() * from.size()], run);
                    }
                    Some(_) => {}
                }
            };
            // SAFETY: `bounds` lie in the block, which this borrow of `self` has to itself.
            unsafe { memory.for_each_run(part, &bounds, write) };
        }
        result.map_err(|lossy| targets.cannot_cast(array, &lossy))?;
        if targets.windows.is_empty() {
            return Ok(());
        }
        bounds
            .intersect(part)
            .map_or(Ok(()), |both| self.paste(Elements::Of(part, elements), &both))
    }

    /// Gives composites what they want of `bounds`, which lie in the block.
    fn paste(&mut self, elements: Elements<'_>, bounds: &Region) -> Result<()> {
        let targets = self.targets;
        let array = self.block.array;
        let from = targets.contents.arrays[array].dtype;
        for (window, position) in targets.windows_of(self.block) {
            let (composite, Output { memory, dtype: to }) = &targets.composites[*position];
            let cast = targets.casts.get(&(from, *to, composite.scaling()));
            let paste = Paste { window, folding: composite.folding(), memory, from, to: *to, cast };
            // SAFETY: `bounds` lie in the block, which this borrow of `self` has to itself.
            unsafe { paste.run(elements, bounds) }
                .map_err(|lossy| targets.cannot_cast(array, &lossy))?;
        }
        Ok(())
    }

    /// Gives the whole block the value of one element.
    pub fn fill(&mut self, element: &[u8]) -> Result<()> {
        let Some(bounds) = self.bounds() else { return Ok(()) };
        let targets = self.targets;
        let array = self.block.array;
        for Output { memory, dtype: to } in self.outputs(&bounds) {
            let mut value = element.to_vec();
            if let Some(cast) =
                targets.casts.get(&(targets.contents.arrays[array].dtype, *to, None))
            {
                value.resize(to.size(), 0);
                cast.run(element, &mut value)
                    .map_err(|lossy| targets.cannot_cast(array, &lossy))?;
            }
            let write = |_, run: &mut [u8]| match value[..] {
                [first, ..] if value.iter().all(|&byte| byte == first) => run.fill(first),
                _ => run.chunks_exact_mut(value.len()).for_each(|to| to.copy_from_slice(&value)),
            };
            // SAFETY: `bounds` lie in the block, which this borrow of `self` has to itself.
            unsafe { memory.for_each_run(&bounds, &bounds, write) };
        }
        self.paste(Elements::Repeated(element), &bounds)
    }
}

impl InPlace<'_> {
    /// Visits the memory for `part` of the block, in row-major order.
    pub fn runs<'s>(&'s mut self, part: &Region, mut visit: impl FnMut(&'s mut [u8])) {
        // SAFETY: `region` is the block, whose output is borrowed exclusively for as long as `self`
        // lasts. The runs borrow `self` in the same way.
        unsafe { self.memory.for_each_run(part, self.region, |_, run| visit(run)) };
    }
}

#[cfg(test)]
mod tests {
    use shardkeep_format::{ArrayInfo, Role, Tree};

    use super::*;
    use crate::read::Coding;

    /// Writes ones over the whole of an array of four bytes, through the first of these blocks.
    fn write_all(ranges: [std::ops::Range<usize>; 2]) -> Result<[u8; 4]> {
        let info = ArrayInfo { shape: [4][..].into(), dtype: DType::UInt8, role: Role::Array };
        let region = info.region();
        let dtype = info.dtype;
        let mut bytes = [0; 4];
        let contents = Contents::bare(Tree::Array(0), vec![info]);
        let target = Target { array: 0, region: region.clone(), dtype, bytes: &mut bytes };
        let mut targets = Targets::new("here", &contents, &[], vec![target], Casting::Checked)?;
        let blocks = ranges.map(|range| Block {
            array: 0,
            region: Region::new([range]),
            file: 0,
            offset: 0,
            length: 1,
            padding: 0,
            coding: Coding::Fill,
            hash: None,
        });
        targets.divide(&blocks)?[0].write(&region, &[1; 4])?;
        Ok(bytes)
    }

    #[test]
    fn an_output_reaches_only_its_own_block() {
        assert_eq!(write_all([1..3, 3..4]).unwrap(), [0, 1, 1, 0]);
    }

    #[test]
    fn blocks_that_overlap_get_no_outputs() {
        assert!(matches!(write_all([1..3, 2..4]), Err(Error::Corrupt(_))));
    }
}
