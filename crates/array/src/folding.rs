//! Arrays whose axes are products of finer ones, which is how a reshape keeps boxes as boxes.

use std::sync::Arc;

use crate::strided::{Strides, offset_of, row_major};
use crate::{Dims, Region, byte_size};

/// How an array lies in a space of *factors*: the elementary axes of a pattern such as
/// `layer (head row) column`. The array covers a box of that space, and each of its own axes counts
/// through some of the factors, the last fastest.
///
/// Arrays that are foldings of one space share the elements in which their boxes overlap. So two
/// foldings describe any reshape that splits or merges axes, with any transpose.
#[derive(Clone, Debug)]
pub struct Folding {
    factors: Region,
    axes: Arc<[Dims]>,
}

impl Folding {
    /// `axes` lists the factors of each axis. `None` unless every factor is in one axis, or else is
    /// in none and one index thick.
    pub fn new(factors: Region, axes: Arc<[Dims]>) -> Option<Self> {
        let mut uses = vec![0; factors.shape().len()];
        for &factor in axes.iter().flatten() {
            *uses.get_mut(factor)? += 1;
        }
        let is_sound = |(&uses, &length): (&usize, &usize)| uses == 1 || (uses == 0 && length == 1);
        byte_size(factors.shape(), 1)?;
        uses.iter().zip(factors.shape()).all(is_sound).then_some(Self { factors, axes })
    }

    /// An array that is the same at every index of the factors that are in none of its `axes`. It
    /// can only be read from, since several boxes of factors have the same elements.
    pub fn repeating(factors: Region, axes: Arc<[Dims]>) -> Option<Self> {
        let is_used = |factor| axes.iter().any(|axis| axis.contains(&factor));
        let thin = |(factor, range)| if is_used(factor) { range } else { 0..1 };
        let once = Region::new(factors.ranges().enumerate().map(thin));
        byte_size(factors.shape(), 1)?;
        Some(Self { factors, ..Self::new(once, axes)? })
    }

    /// The box that the array covers.
    pub fn factors(&self) -> &Region {
        &self.factors
    }

    /// The array's shape.
    pub fn shape(&self) -> Dims {
        self.axes.iter().map(|axis| self.lengths(axis).iter().product()).collect()
    }

    /// For each axis, its slowest factor that has several indices, and the step along the axis from
    /// one of them to the next. Only there does a cut through the array leave two boxes of factors.
    pub fn leading_factors(&self) -> impl Iterator<Item = Option<(usize, usize)>> {
        self.axes.iter().map(|axis| {
            let lengths = self.lengths(axis);
            let first = lengths.iter().position(|&length| length > 1)?;
            Some((axis[first], lengths[first + 1..].iter().product()))
        })
    }

    /// The boxes of factors that make up `part` of the array. What is past its end is left out.
    pub fn unfold(&self, part: &Region) -> Vec<Region> {
        let Some(part) = part.intersect(&Region::whole(&self.shape())) else { return Vec::new() };
        let mut boxes = vec![self.factors.clone()];
        for (axis, range) in self.axes.iter().zip(part.ranges()) {
            let cuts = Region::covering(&self.lengths(axis), range);
            let narrow = |whole: &Region, cut: &Region| {
                axis.iter().zip(cut.ranges()).fold(whole.clone(), |narrowed, (&factor, range)| {
                    let start = self.factors.start()[factor];
                    narrowed.with_range(factor, start + range.start..start + range.end)
                })
            };
            boxes = boxes
                .iter()
                .flat_map(|whole| cuts.iter().map(move |cut| narrow(whole, cut)))
                .collect();
        }
        boxes
    }

    /// The least region of the array that has all of `part`, a box within its factors that is not
    /// empty.
    pub fn bounds(&self, part: &Region) -> Region {
        Region::new(self.axes.iter().map(|axis| {
            let (mut first, mut last) = (0, 0);
            for &factor in axis {
                let start = part.start()[factor] - self.factors.start()[factor];
                let length = self.factors.shape()[factor];
                first = first * length + start;
                last = last * length + start + part.shape()[factor] - 1;
            }
            first..last + 1
        }))
    }

    /// Where `part`, a box of factors, lies in row-major memory that holds the region `held` of the
    /// array: the offset of its first element and the stride of each factor, in bytes. It must lie
    /// within that memory.
    pub fn locate(&self, part: &Region, held: &Region, item_size: usize) -> (usize, Strides) {
        assert!(self.factors.contains(part) && !part.is_empty(), "a box is outside its array");
        let bounds = self.bounds(part);
        let of_axes = row_major(held.shape(), item_size);
        assert!(held.contains(&bounds), "a box is outside its memory");
        let mut strides: Strides = part.shape().iter().map(|_| 0).collect();
        for (axis, mut stride) in self.axes.iter().zip(of_axes.iter().copied()) {
            for &factor in axis.iter().rev() {
                strides[factor] = stride;
                stride = stride.saturating_mul(self.factors.shape()[factor] as isize);
            }
        }
        (offset_of(&bounds, held, &of_axes) as usize, strides)
    }

    fn lengths(&self, axis: &[usize]) -> Dims {
        axis.iter().map(|&factor| self.factors.shape()[factor]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `(c a) b`, of the factors `a b c`, of which `b` starts at 10.
    fn folding() -> Folding {
        let axes = [Dims::from(&[2, 0][..]), Dims::from(&[1][..])];
        Folding::new(Region::new([0..4, 10..12, 0..3]), axes.into()).unwrap()
    }

    #[test]
    fn a_cut_through_a_merged_axis_unfolds_into_several_boxes() {
        let boxes = folding().unfold(&Region::new([3..9, 1..5]));
        let expected = [[3..4, 11..12, 0..1], [0..4, 11..12, 1..2], [0..1, 11..12, 2..3]];
        assert_eq!(boxes, expected.map(Region::new));
    }

    #[test]
    fn a_box_is_located_by_the_strides_of_its_factors() {
        let part = Region::new([1..3, 10..12, 1..3]);
        let held = Region::new([4..12, 0..2]);
        assert_eq!(folding().bounds(&part), Region::new([5..11, 0..2]));
        assert_eq!(folding().locate(&part, &held, 2), (4, Strides::from(&[4, 2, 16][..])));
    }

    #[test]
    fn a_factor_cannot_be_lost_or_used_twice() {
        let new = |axis: &[usize]| Folding::new(Region::whole(&[2, 1]), [axis.into()].into());
        assert!(new(&[0]).is_some() && new(&[1]).is_none() && new(&[0, 0]).is_none());
    }
}
