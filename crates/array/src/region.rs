//! Boxes of array elements.

use std::fmt;
use std::ops::Range;

use smallvec::SmallVec;

/// One number per axis.
pub type Dims = SmallVec<[usize; 4]>;

/// Bytes in an array of this shape, or `None` if no address space could hold its non-empty axes.
pub fn byte_size(shape: &[usize], item_size: usize) -> Option<usize> {
    let bytes = shape.iter().try_fold(item_size, |bytes, &n| bytes.checked_mul(n.max(1)))?;
    isize::try_from(bytes).ok().map(|_| if shape.contains(&0) { 0 } else { bytes })
}

/// A box of elements: one range of indices per axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Region {
    start: Dims,
    shape: Dims,
}

impl Region {
    /// The box with these ranges. A range that runs backwards is empty.
    pub fn new(ranges: impl IntoIterator<Item = Range<usize>>) -> Self {
        // `unzip` would reserve room for each axis anew, and small tiles make many regions.
        let (mut start, mut shape) = (Dims::new(), Dims::new());
        for range in ranges {
            start.push(range.start);
            shape.push(range.len());
        }
        Self { start, shape }
    }

    /// All of an array of this shape.
    pub fn whole(shape: &[usize]) -> Self {
        Self::new(shape.iter().map(|&n| 0..n))
    }

    /// The elements `flat` of a row-major array of this shape, as boxes that follow each other.
    pub fn covering(shape: &[usize], flat: Range<usize>) -> Vec<Self> {
        let mut found = Vec::new();
        let mut at = flat.start;
        while at < flat.end {
            let mut ranges = vec![0..0; shape.len()];
            // From the last axis on, take whole axes, then a part of one, then single indices.
            let mut stride = 1;
            let mut is_whole = true;
            for (range, &n) in ranges.iter_mut().zip(shape).rev() {
                let index = at / stride % n;
                let count = if is_whole { ((flat.end - at) / stride).min(n - index) } else { 1 };
                *range = index..index + count;
                stride *= n;
                is_whole &= count == n;
            }
            let region = Self::new(ranges);
            at += region.len();
            found.push(region);
        }
        found
    }

    /// The least box that has all of `regions`, which are of one rank. `None` if there are none.
    pub fn around<'a>(regions: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        regions.into_iter().cloned().reduce(|a, b| {
            Self::new(
                a.ranges().zip(b.ranges()).map(|(a, b)| a.start.min(b.start)..a.end.max(b.end)),
            )
        })
    }

    /// The same box, with another range on one axis.
    pub fn with_range(&self, axis: usize, range: Range<usize>) -> Self {
        let mut changed = self.clone();
        (changed.start[axis], changed.shape[axis]) = (range.start, range.len());
        changed
    }

    /// The first index on each axis.
    pub fn start(&self) -> &[usize] {
        &self.start
    }

    /// The length on each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The range on each axis.
    pub fn ranges(&self) -> impl DoubleEndedIterator<Item = Range<usize>> + ExactSizeIterator {
        self.start.iter().zip(&self.shape).map(|(&start, &n)| start..start + n)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The elements in both boxes, if there are any.
    pub fn intersect(&self, other: &Self) -> Option<Self> {
        let pairs = self.ranges().zip(other.ranges());
        let both = Self::new(pairs.map(|(a, b)| a.start.max(b.start)..a.end.min(b.end)));
        (!both.is_empty()).then_some(both)
    }

    /// Whether the boxes share an element.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.ranges().zip(other.ranges()).all(|(a, b)| a.start.max(b.start) < a.end.min(b.end))
    }

    /// Whether `other` lies within this box.
    pub fn contains(&self, other: &Self) -> bool {
        self.shape.len() == other.shape.len()
            && self.ranges().zip(other.ranges()).all(|(a, b)| a.start <= b.start && b.end <= a.end)
    }

    /// Whether no two of `regions`, which are of one rank and not empty, share an element. It
    /// reorders them.
    ///
    /// It cuts the set along an axis wherever no region is in the way, and then each part in turn.
    /// That separates grids, and grids within grids. Boxes that interlock count as overlapping.
    pub fn are_apart(regions: &mut [&Self]) -> bool {
        let rank = regions.first().map_or(0, |region| region.shape.len());
        // Each set, the axis to try next, and how many axes in a row have failed to cut it.
        let mut sets = vec![(regions, 0, 0)];
        while let Some((mut set, axis, failures)) = sets.pop() {
            if set.len() <= 1 {
                continue;
            } else if failures == rank {
                return false;
            }
            set.sort_unstable_by_key(|region| region.start[axis]);
            let count = set.len();
            let end_of = |r: &Self| r.start[axis] + r.shape[axis];
            while let [first, ..] = set {
                let mut end = end_of(first);
                let mut length = 1;
                while length < set.len() && set[length].start[axis] < end {
                    end = end.max(end_of(set[length]));
                    length += 1;
                }
                let (part, rest) = set.split_at_mut(length);
                let failures = if length == count { failures + 1 } else { 1 };
                sets.push((part, (axis + 1) % rank, failures));
                set = rest;
            }
        }
        true
    }
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranges: Vec<_> = self.ranges().map(|r| format!("{}:{}", r.start, r.end)).collect();
        write!(f, "[{}]", ranges.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn are_apart(regions: &[Region]) -> bool {
        Region::are_apart(&mut regions.iter().collect::<Vec<_>>())
    }

    #[test]
    fn grids_within_grids_are_apart() {
        let cells = [[0..4, 0..2], [0..1, 2..4], [1..4, 2..3], [1..4, 3..4], [4..8, 0..4]];
        assert!(are_apart(&cells.map(Region::new)));
        assert!(!are_apart(&[Region::whole(&[]), Region::whole(&[])]));
    }

    proptest! {
        #[test]
        fn boxes_cover_a_flat_range_in_order(
            shape in prop::collection::vec(1..5usize, 0..5), a: usize, b: usize
        ) {
            let size = shape.iter().product::<usize>() + 1;
            let flat = (a % size).min(b % size)..(a % size).max(b % size);
            let elements = crate::Grid::over(Region::whole(&shape), &vec![1; shape.len()]);
            let found = Region::covering(&shape, flat.clone());
            let covered: Vec<_> = found.iter().flat_map(|b| elements.overlapping(b)).collect();
            prop_assert_eq!(covered, flat.collect::<Vec<_>>());
            prop_assert!(found.len() <= 2 * shape.len() + 1);
        }

        /// It takes four boxes to interlock in a plane.
        #[test]
        fn three_boxes_are_apart_just_if_no_two_overlap(
            boxes in prop::array::uniform3(prop::array::uniform2((0..6usize, 1..4usize)))
        ) {
            let [a, b, c] = boxes.map(|axes| Region::new(axes.map(|(start, n)| start..start + n)));
            let overlap = a.intersect(&b).or(a.intersect(&c)).or(b.intersect(&c));
            prop_assert_eq!(are_apart(&[a, b, c]), overlap.is_none());
        }
    }
}
