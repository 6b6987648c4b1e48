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
        let (start, shape) = ranges.into_iter().map(|range| (range.start, range.len())).unzip();
        Self { start, shape }
    }

    /// All of an array of this shape.
    pub fn whole(shape: &[usize]) -> Self {
        Self::new(shape.iter().map(|&n| 0..n))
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

    /// Whether `other` lies within this box.
    pub fn contains(&self, other: &Self) -> bool {
        self.shape.len() == other.shape.len()
            && self.ranges().zip(other.ranges()).all(|(a, b)| a.start <= b.start && b.end <= a.end)
    }
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranges: Vec<_> = self.ranges().map(|r| format!("{}:{}", r.start, r.end)).collect();
        write!(f, "[{}]", ranges.join(", "))
    }
}
