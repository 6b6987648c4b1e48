//! Arrays that are computed from stored ones, and what a region of one needs of those.
//!
//! A mean, a merge and a dequantised weight are all sums of terms. So one of them within another
//! is only a longer sum, and nothing is rounded in between.

use std::ops::Range;

use shardkeep_array::{DType, Dims, Region};
use shardkeep_format::ArrayInfo;

/// Elements of MXFP4 that share a scale. Two are packed into each byte.
pub(super) const PACKED_GROUP: usize = 32;

/// The sum of `terms`, each times its coefficient, divided by `divisor`.
#[derive(Clone)]
pub(crate) struct Formula {
    pub terms: Vec<(f64, Term)>,
    /// It is kept apart so that the terms of a mean cancel exactly where they should.
    pub divisor: f64,
}

#[derive(Clone)]
pub(crate) enum Term {
    Stored(Operand),
    Scaled(Scaled),
    /// The matrix product of two factors: that of the rows, and that of the columns.
    Product([Factor; 2]),
}

/// A stored array of one of the checkpoints that a source is computed from.
#[derive(Clone)]
pub(crate) struct Operand {
    pub input: usize,
    pub array: usize,
    pub shape: Dims,
    pub dtype: DType,
}

/// A quantised weight, times the scale of each of its blocks.
#[derive(Clone)]
pub(crate) struct Scaled {
    pub weight: Operand,
    pub packing: Option<Packing>,
    pub scale: Operand,
    /// For each axis of the scale, the result's axis and the length of a block on it. `None` for
    /// an axis that has one index.
    pub blocks: Vec<Option<(usize, usize)>>,
}

/// How the elements of MXFP4 lie in a weight's bytes. They are packed along its last axis.
#[derive(Clone, Copy)]
pub(crate) struct Packing {
    /// Whether the bytes of each group have an axis of their own.
    pub has_group_axis: bool,
    /// Whether the result has the last two axes the other way round.
    pub is_transposed: bool,
}

#[derive(Clone)]
pub(crate) struct Factor {
    pub matrix: Operand,
    pub is_rank_first: bool,
}

impl Operand {
    pub fn new(input: usize, array: usize, info: &ArrayInfo) -> Self {
        Self { input, array, shape: info.shape.clone(), dtype: info.dtype }
    }
}

impl Formula {
    pub fn of(coefficient: f64, term: Term) -> Self {
        Self { terms: vec![(coefficient, term)], divisor: 1.0 }
    }

    /// Adds `factor` times `other` to the sum, before its division.
    pub fn add(&mut self, factor: f64, other: Self) {
        let terms = other.terms.into_iter();
        self.terms.extend(terms.map(|(own, term)| (factor * own / other.divisor, term)));
    }

    /// The stored array whose elements these are, if there is nothing to compute.
    pub fn as_copy(&self) -> Option<&Operand> {
        match &self.terms[..] {
            [(coefficient, Term::Stored(operand))] if *coefficient == self.divisor => Some(operand),
            _ => None,
        }
    }

    pub(super) fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.terms.iter().flat_map(|(_, term)| match term {
            Term::Stored(operand) => vec![operand],
            Term::Scaled(Scaled { weight, scale, .. }) => vec![weight, scale],
            Term::Product([rows, columns]) => vec![&rows.matrix, &columns.matrix],
        })
    }

    /// The same, among inputs that have `count` others before them.
    pub(super) fn after_inputs(mut self, count: usize) -> Self {
        for (_, term) in &mut self.terms {
            match term {
                Term::Stored(operand) => operand.input += count,
                Term::Scaled(Scaled { weight, scale, .. }) => {
                    weight.input += count;
                    scale.input += count;
                }
                Term::Product(factors) => factors.iter_mut().for_each(|f| f.matrix.input += count),
            }
        }
        self
    }

    /// What to read for `part` of the result, in the order of the terms.
    pub(super) fn needs(&self, part: &Region) -> Vec<(&Operand, Region)> {
        self.terms.iter().flat_map(|(_, term)| term.needs(part)).collect()
    }

    /// The memory for what `part` needs, with the forms into which some of it is turned.
    pub(super) fn bytes_for(&self, part: &Region) -> usize {
        let mut bytes = 0usize;
        for (_, term) in &self.terms {
            let added_per_element = match term {
                Term::Stored(_) => [0, 0],
                Term::Scaled(scaled) => [if scaled.packing.is_some() { 4 } else { 0 }, 8],
                Term::Product(_) => [16, 16],
            };
            for ((operand, region), added) in term.needs(part).iter().zip(added_per_element) {
                bytes =
                    bytes.saturating_add(region.len().saturating_mul(operand.dtype.size() + added));
            }
        }
        bytes
    }

    /// Where to cut the result. A block that is cut is decoded twice, so this follows the operand
    /// with the largest blocks.
    pub(super) fn edges(&self, stored: impl Fn(&Operand) -> Vec<Vec<usize>>) -> Vec<Vec<usize>> {
        let of_term = |(_, term): &(f64, Term)| match term {
            Term::Stored(weight) | Term::Scaled(Scaled { weight, packing: None, .. }) => {
                Some(stored(weight))
            }
            Term::Scaled(Scaled { weight, packing: Some(packing), .. }) => {
                Some(packing.edges(stored(weight)))
            }
            Term::Product(_) => None,
        };
        let all = self.terms.iter().filter_map(of_term);
        all.min_by_key(|edges| edges.iter().map(Vec::len).product::<usize>()).unwrap_or_default()
    }
}

impl Term {
    fn needs(&self, part: &Region) -> Vec<(&Operand, Region)> {
        match self {
            Self::Stored(operand) => vec![(operand, part.clone())],
            Self::Scaled(scaled) => {
                let weights = scaled.packing.map_or(part.clone(), |packing| packing.bytes_of(part));
                vec![(&scaled.weight, weights), (&scaled.scale, scaled.scales_of(part))]
            }
            Self::Product(factors) => {
                let both = factors.iter().zip(part.ranges());
                both.map(|(factor, lines)| (&factor.matrix, factor.region_of(lines))).collect()
            }
        }
    }
}

impl Scaled {
    pub(super) fn scales_of(&self, part: &Region) -> Region {
        Region::new(self.blocks.iter().map(|block| {
            block.map_or(0..1, |(axis, length)| {
                let start = part.start()[axis];
                start / length..(start + part.shape()[axis]).div_ceil(length)
            })
        }))
    }
}

impl Packing {
    /// Turns something for each axis of the result into the stored order, or back.
    pub(super) fn reorder<T>(self, mut axes: Vec<T>) -> Vec<T> {
        if let (true, [.., rows, columns]) = (self.is_transposed, &mut axes[..]) {
            std::mem::swap(rows, columns);
        }
        axes
    }

    /// The elements of the whole groups that have `part`, in the stored order of the axes.
    pub(super) fn groups_of(self, part: &Region) -> Vec<Range<usize>> {
        let mut ranges = self.reorder(part.ranges().collect());
        if let Some(last) = ranges.last_mut() {
            *last = last.start - last.start % PACKED_GROUP..last.end.next_multiple_of(PACKED_GROUP);
        }
        ranges
    }

    /// The elements that one index of the packed axis stands for.
    fn elements_per_index(self) -> usize {
        if self.has_group_axis { PACKED_GROUP } else { 2 }
    }

    fn bytes_of(self, part: &Region) -> Region {
        let mut ranges = self.groups_of(part);
        if let Some(last) = ranges.last_mut() {
            *last = last.start / self.elements_per_index()..last.end / self.elements_per_index();
        }
        Region::new(ranges.into_iter().chain(self.has_group_axis.then_some(0..PACKED_GROUP / 2)))
    }

    fn edges(self, mut stored: Vec<Vec<usize>>) -> Vec<Vec<usize>> {
        if self.has_group_axis {
            stored.pop();
        }
        stored.last_mut().into_iter().flatten().for_each(|edge| *edge *= self.elements_per_index());
        self.reorder(stored)
    }
}

impl Factor {
    pub(super) fn rank(&self) -> usize {
        self.matrix.shape[usize::from(!self.is_rank_first)]
    }

    fn region_of(&self, lines: Range<usize>) -> Region {
        let units = 0..self.rank();
        Region::new(if self.is_rank_first { [units, lines] } else { [lines, units] })
    }
}
