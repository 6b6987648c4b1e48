//! A region cut into equal boxes, numbered in row-major order.

use crate::{Dims, Region};

/// Boxes of one shape laid over a region from its start. Those at the far edges are clipped.
#[derive(Clone, Debug)]
pub struct Grid {
    bounds: Region,
    step: Dims,
    counts: Dims,
}

impl Grid {
    /// `counts` boxes of shape `step` along each axis, which may reach past `bounds`.
    pub fn new(bounds: Region, step: Dims, counts: Dims) -> Self {
        Self { bounds, step, counts }
    }

    /// As many boxes of shape `step`, which has no empty axis, as cover `bounds`.
    pub fn over(bounds: Region, step: &[usize]) -> Self {
        let counts = bounds.shape().iter().zip(step).map(|(n, &step)| n.div_ceil(step)).collect();
        Self::new(bounds, step.into(), counts)
    }

    /// Boxes of up to `elements` that follow each other in the row-major order of `bounds`.
    pub fn slabs(bounds: Region, mut elements: usize) -> Self {
        let mut step: Dims = bounds.shape().into();
        for n in step.iter_mut().rev() {
            let whole = (*n).max(1);
            *n = elements.clamp(1, whole);
            elements /= whole;
        }
        Self::over(bounds, &step)
    }

    /// The shape of a box that is not clipped.
    pub fn step(&self) -> &[usize] {
        &self.step
    }

    /// The number of boxes.
    pub fn count(&self) -> usize {
        self.counts.iter().product()
    }

    /// The box with this number, which is empty if it lies past the bounds.
    pub fn cell(&self, mut number: usize) -> Region {
        let mut position: Dims = self.counts.clone();
        for (slot, &count) in position.iter_mut().zip(&self.counts).rev() {
            *slot = number % count;
            number /= count;
        }
        Region::new(self.bounds.ranges().zip(&self.step).zip(position).map(
            |((range, &step), i)| {
                let start = (range.start + i * step).min(range.end);
                start..(start + step).min(range.end)
            },
        ))
    }

    /// The numbers of the boxes that share an element with `region`, ascending.
    pub fn overlapping(&self, region: &Region) -> impl Iterator<Item = usize> + use<> {
        let inside = self.bounds.intersect(region);
        let axes = inside.iter().flat_map(Region::ranges).zip(self.bounds.start()).zip(&self.step);
        let span = Region::new(axes.map(|((range, &origin), &step)| {
            (range.start - origin) / step..(range.end - origin).div_ceil(step)
        }));
        let counts = self.counts.clone();
        (0..if inside.is_some() { span.len() } else { 0 }).map(move |mut rest| {
            let mut number = 0;
            let mut stride = 1;
            for (range, &count) in span.ranges().zip(&counts).rev() {
                number += (range.start + rest % range.len()) * stride;
                rest /= range.len();
                stride *= count;
            }
            number
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn slabs_are_small_and_follow_each_other(
            shape in prop::collection::vec(1..6usize, 0..4), elements in 1..70usize
        ) {
            let slabs = Grid::slabs(Region::whole(&shape), elements);
            let mut next = 0;
            for slab in (0..slabs.count()).map(|i| slabs.cell(i)) {
                let first = slab.start().iter().zip(&shape).fold(0, |at, (i, n)| at * n + i);
                prop_assert!(first == next && slab.len() <= elements);
                next += slab.len();
            }
            prop_assert_eq!(next, shape.iter().product::<usize>());
        }

        #[test]
        fn overlapping_finds_what_a_full_search_finds(
            axes in prop::collection::vec((0..4usize, 0..9usize, 1..5usize, 0..12usize, 0..12usize), 0..4)
        ) {
            let bounds = Region::new(axes.iter().map(|a| a.0..a.0 + a.1));
            let counts: Dims = axes.iter().map(|a| a.1.div_ceil(a.2) + 1).collect();
            let cells = counts.iter().product();
            let grid = Grid::new(bounds.clone(), axes.iter().map(|a| a.2).collect(), counts);
            let wanted = Region::new(axes.iter().map(|a| a.3..a.4));
            let expected: Vec<_> =
                (0..cells).filter(|&i| grid.cell(i).intersect(&wanted).is_some()).collect();
            prop_assert_eq!(grid.overlapping(&wanted).collect::<Vec<_>>(), expected);
            prop_assert_eq!((0..cells).map(|i| grid.cell(i).len()).sum::<usize>(), bounds.len());
        }
    }
}
