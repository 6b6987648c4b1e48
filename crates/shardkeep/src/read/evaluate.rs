//! Computes one part of a [`Formula`] from the elements that were read for it.
//!
//! The terms are summed in float64, in strips that stay in a near cache, and each sum is rounded once.

use std::ops::Range;

use shardkeep_array::{
    Casting, DType, Factors, Grid, Lines, LowRank, Products, Region, View, add_elements,
    round_sums, widen,
};

use super::formula::{Factor, Formula, Packing, Scaled, Term};
use super::targets::BlockOutput;
use crate::Result;

/// Elements that are summed at a time.
const STRIP: usize = 2 << 10;
/// Sums in a cache line. Vectors that straddle two lines are slow.
const LINE: usize = 8;
/// Elements that are handed to the targets at a time. One that transposes needs many rows.
const SLAB: usize = 128 << 10;
/// With this many elements for each scale, it pays to compute each possible product only once.
const TABULATED: usize = 16 * Products::PER_FACTOR;
/// The float8_e4m3fn that equals each magnitude of MXFP4: 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
const MAGNITUDES: [u8; 8] = [0x00, 0x30, 0x38, 0x3c, 0x40, 0x44, 0x48, 0x4c];

/// What one thread keeps between parts.
#[derive(Default)]
pub(super) struct Evaluator {
    sums: Vec<f64>,
    rounded: Vec<u8>,
}

/// A term, with what it needs for one part.
enum Summand<'a> {
    Stored(f64, DType, &'a [u8]),
    Scaled(Blockwise<'a>),
    Product(f64, LowRank),
}

struct Blockwise<'a> {
    dtype: DType,
    elements: std::borrow::Cow<'a, [u8]>,
    /// Times the term's coefficient.
    scales: Vec<f64>,
    /// For each axis of the part: the length of a block, and the stride between blocks in `scales`.
    axes: Vec<(usize, usize)>,
    /// The scale of each element of the last row that was added, and where those start in `scales`.
    row: Vec<f64>,
    row_origin: Option<usize>,
}

impl Evaluator {
    /// Fills `output` with elements of `dtype`. `operands` are what the formula needs for its block.
    pub fn run(
        &mut self,
        formula: &Formula,
        operands: &[&[u8]],
        (dtype, casting): (DType, Casting),
        output: &mut BlockOutput<'_>,
    ) -> Result<()> {
        let part = &output.block().region;
        if formula.as_copy().is_some() {
            return output.write(part, operands[0]);
        }
        let mut summands = summands(formula, operands, part);
        if let [Summand::Scaled(only)] = &summands[..]
            && only.scales.len() * TABULATED <= part.len()
            && let Some(products) =
                Products::new(only.dtype, &only.scales, formula.divisor, (dtype, casting))
        {
            let slabs = Grid::slabs(part.clone(), SLAB);
            let mut first = 0;
            for slab in (0..slabs.count()).map(|number| slabs.cell(number)) {
                self.rounded.resize(slab.len() * dtype.size(), 0);
                only.look_up(part, first..first + slab.len(), &products, &mut self.rounded);
                output.write(&slab, &self.rounded)?;
                first += slab.len();
            }
            return Ok(());
        }
        let width = part.shape().last().copied().unwrap_or(1);
        let has_product = summands.iter().any(|summand| matches!(summand, Summand::Product(..)));
        let unit = if has_product { LowRank::ROW_MULTIPLE * width } else { 1 };
        let strip = STRIP.next_multiple_of(unit).min(part.len());
        let slabs = Grid::slabs(part.clone(), SLAB.next_multiple_of(unit));
        self.sums.resize(strip + LINE, 0.0);
        let aligned = self.sums.as_ptr().align_offset(LINE * size_of::<f64>()).min(LINE);
        let mut first = 0;
        for slab in (0..slabs.count()).map(|number| slabs.cell(number)) {
            self.rounded.resize(slab.len() * dtype.size(), 0);
            for out in self.rounded.chunks_mut(strip * dtype.size()) {
                let sums = &mut self.sums[aligned..][..out.len() / dtype.size()];
                sum(&mut summands, part, first, sums);
                round_sums(sums, formula.divisor, (dtype, casting), out)
                    .map_err(|lossy| output.cannot_cast(&lossy))?;
                first += sums.len();
            }
            output.write(&slab, &self.rounded)?;
        }
        Ok(())
    }
}

fn summands<'a>(formula: &Formula, operands: &[&'a [u8]], part: &Region) -> Vec<Summand<'a>> {
    let mut operands = operands.iter().copied();
    let mut next = || operands.next().unwrap_or_default();
    let summand = |&(coefficient, ref term): &(f64, Term)| match term {
        Term::Stored(operand) => Summand::Stored(coefficient, operand.dtype, next()),
        Term::Scaled(scaled) => {
            Summand::Scaled(Blockwise::new(coefficient, scaled, [next(), next()], part))
        }
        Term::Product(factors) => {
            let [rows, columns] = factors.each_ref().map(|Factor { matrix, is_rank_first }| {
                Lines { elements: widen(matrix.dtype, next(), 1.0), is_rank_first: *is_rank_first }
            });
            Summand::Product(coefficient, LowRank::new(&rows, &columns, factors[0].rank()))
        }
    };
    formula.terms.iter().map(summand).collect()
}

/// Sets `sums` to the elements of `part` from the row-major position `first` on.
fn sum(summands: &mut [Summand<'_>], part: &Region, first: usize, sums: &mut [f64]) {
    let rest = if let [Summand::Stored(coefficient, dtype, elements), rest @ ..] = summands {
        let elements = &elements[first * dtype.size()..][..sums.len() * dtype.size()];
        add_elements(*dtype, elements, Factors::First(*coefficient), sums);
        rest
    } else {
        // Only a negative zero can be added to any number without effect.
        sums.fill(-0.0);
        summands
    };
    rest.iter_mut().for_each(|summand| summand.add(part, first, sums));
}

impl Summand<'_> {
    fn add(&mut self, part: &Region, first: usize, sums: &mut [f64]) {
        match self {
            Self::Stored(coefficient, dtype, elements) => {
                let elements = &elements[first * dtype.size()..][..sums.len() * dtype.size()];
                add_elements(*dtype, elements, Factors::Same(*coefficient), sums);
            }
            Self::Scaled(blockwise) => blockwise.add(part, first, sums),
            Self::Product(coefficient, product) => {
                product.add_rows(first / part.shape()[1], *coefficient, sums);
            }
        }
    }
}

impl<'a> Blockwise<'a> {
    fn new(
        coefficient: f64,
        term: &Scaled,
        [weights, scales]: [&'a [u8]; 2],
        part: &Region,
    ) -> Self {
        let mut axes = vec![(usize::MAX, 0); part.shape().len()];
        let mut stride = 1;
        for (block, count) in term.blocks.iter().zip(term.scales_of(part).shape()).rev() {
            if let Some((axis, length)) = *block {
                axes[axis] = (length, stride);
            }
            stride *= count;
        }
        let (dtype, elements) = match term.packing {
            Some(packing) => (DType::Float8E4M3Fn, unpack(packing, weights, part).into()),
            None => (term.weight.dtype, weights.into()),
        };
        // Files without a dtype for exponents keep them as bytes.
        let is_exponent = term.scale.dtype == DType::UInt8;
        let scale_dtype = if is_exponent { DType::Float8E8M0Fnu } else { term.scale.dtype };
        let scales = widen(scale_dtype, scales, coefficient);
        Self { dtype, elements, scales, axes, row: Vec::new(), row_origin: None }
    }

    fn add(&mut self, part: &Region, mut first: usize, mut sums: &mut [f64]) {
        let last = self.axes.len() - 1;
        let width = part.shape()[last];
        while !sums.is_empty() {
            let column = first % width;
            let (run, rest) = sums.split_at_mut(sums.len().min(width - column));
            let origin = self.origin_of_row(part, first / width);
            let factors = if self.axes[last].1 == 0 {
                Factors::Same(self.scales[origin])
            } else {
                self.spread_scales(origin, part.start()[last], width);
                Factors::Each(&self.row[column..])
            };
            add_elements(self.dtype, &self.elements[first..][..run.len()], factors, run);
            first += run.len();
            sums = rest;
        }
    }

    /// Fills `out` with the elements of `part` at these row-major positions.
    fn look_up(&self, part: &Region, at: Range<usize>, products: &Products, mut out: &mut [u8]) {
        let last = self.axes.len() - 1;
        let (length, stride) = self.axes[last];
        let start = part.start()[last];
        let width = part.shape()[last];
        let Range { start: mut first, end } = at;
        while first < end {
            let column = start + first % width;
            let end_of_row = end.min(first + start + width - column);
            let origin = self.origin_of_row(part, first / width);
            let row = &self.elements[first..end_of_row];
            let (head, rest) = row.split_at(row.len().min(length - column % length));
            let runs = std::iter::once(head).chain(rest.chunks(length));
            for (block, run) in (column / length - start / length..).zip(runs) {
                out = products.write(origin + block * stride, run, out);
            }
            first = end_of_row;
        }
    }

    /// The position in `scales` of the first scale of a row of `part`.
    fn origin_of_row(&self, part: &Region, mut row: usize) -> usize {
        let mut origin = 0;
        for (range, &(length, stride)) in part.ranges().zip(&self.axes).rev().skip(1) {
            let index = range.start + row % range.len();
            origin += (index / length - range.start / length) * stride;
            row /= range.len();
        }
        origin
    }

    /// Makes `row` the scales of `width` columns from `start` on.
    fn spread_scales(&mut self, origin: usize, start: usize, width: usize) {
        if self.row_origin.replace(origin) == Some(origin) {
            return;
        }
        let (length, stride) = self.axes[self.axes.len() - 1];
        self.row.resize(width, 0.0);
        let (head, rest) = self.row.split_at_mut(width.min(length - start % length));
        let runs = std::iter::once(head).chain(rest.chunks_mut(length));
        for (run, &scale) in runs.zip(self.scales[origin..].iter().step_by(stride)) {
            run.fill(scale);
        }
    }
}

/// The elements of `part` as float8_e4m3fn, from the bytes of its groups. The low half of a byte
/// comes first.
fn unpack(packing: Packing, bytes: &[u8], part: &Region) -> Vec<u8> {
    let element = |half: u8| MAGNITUDES[usize::from(half & 7)] | ((half & 8) << 4);
    let mut groups = vec![0; 2 * bytes.len()];
    for (pair, &byte) in groups.as_chunks_mut().0.iter_mut().zip(bytes) {
        *pair = [element(byte), element(byte >> 4)];
    }
    let ranges = packing.groups_of(part);
    let stored = View::contiguous(Region::new(ranges.clone()), DType::UInt8);
    let strides = packing.reorder(stored.strides().to_vec());
    let view = View::strided(Region::new(packing.reorder(ranges)), DType::UInt8, &strides, false);
    let mut elements = vec![0; part.len()];
    view.gather(&groups, part, &mut elements);
    elements
}
