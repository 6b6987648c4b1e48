//! Arrays that lie in a file with any strides: transposed, sliced, overlapping or repeated.

use std::ops::Range;

use shardkeep_array::{DType, Dims, Grid, Region, byte_size, copy_to_row_major};

/// A slab takes at most this many bytes, both in its file and decoded.
const SLAB: usize = 1 << 20;

/// How an array's elements lie in a range of bytes, which starts with the first of them.
#[derive(Clone, Debug)]
pub struct Layout {
    pub shape: Dims,
    pub dtype: DType,
    /// In bytes. An axis of one element has 0.
    strides: Dims,
    pub big_endian: bool,
    /// Whether the real and the imaginary parts are stored with the opposite sign. Both are the
    /// same for a real float, and false for any other dtype.
    pub negated: [bool; 2],
}

impl Layout {
    /// `strides` count elements. `None` if the array, or the range of its bytes, is too large to exist.
    pub fn new(shape: Dims, dtype: DType, strides: &[usize]) -> Option<Self> {
        let is_empty = byte_size(&shape, dtype.size())? == 0;
        let mut span = dtype.size();
        let mut in_bytes = Dims::new();
        for (&length, &stride) in shape.iter().zip(strides) {
            let stride =
                if is_empty || length == 1 { 0 } else { stride.checked_mul(dtype.size())? };
            span = span.checked_add(stride.checked_mul(length.saturating_sub(1))?)?;
            in_bytes.push(stride);
        }
        let is_sound = strides.len() == shape.len() && isize::try_from(span).is_ok();
        let negated = [false; 2];
        is_sound.then_some(Self { shape, dtype, strides: in_bytes, big_endian: false, negated })
    }

    /// Bytes from the first element to the end of the last.
    pub fn span(&self) -> u64 {
        self.range(&Region::whole(&self.shape)).end
    }

    /// The bytes among which the elements of `part` lie.
    pub fn range(&self, part: &Region) -> Range<u64> {
        if part.is_empty() {
            return 0..0;
        }
        let axes = || part.ranges().zip(&self.strides);
        let first: usize = axes().map(|(range, stride)| range.start * stride).sum();
        let last: usize = axes().map(|(range, stride)| (range.end - 1) * stride).sum();
        first as u64..(last + self.dtype.size()) as u64
    }

    /// Whether each byte of the span belongs to just one element.
    pub fn is_dense(&self) -> bool {
        self.is_dense_in(self.fastest_first().into_iter())
    }

    /// Whether the stored bytes are the elements, little-endian and row-major.
    pub fn is_plain(&self) -> bool {
        !self.big_endian
            && self.negated == [false; 2]
            && self.is_dense_in((0..self.shape.len()).rev())
    }

    fn is_dense_in(&self, fastest_first: impl Iterator<Item = usize>) -> bool {
        let mut expected = self.dtype.size();
        fastest_first.filter(|&axis| self.shape[axis] > 1).all(|axis| {
            let follows = self.strides[axis] == expected;
            expected *= self.shape[axis];
            follows
        })
    }

    /// The axes by their strides. One that repeats its elements has no place in the file, so it
    /// stays just outside the axis that follows it in the array.
    fn fastest_first(&self) -> Dims {
        let mut strides = self.strides.clone();
        for axis in (1..strides.len()).rev() {
            if strides[axis - 1] == 0 {
                strides[axis - 1] = strides[axis];
            }
        }
        let mut axes: Dims = (0..strides.len()).rev().collect();
        axes.sort_by_key(|&axis| strides[axis]);
        axes
    }

    /// Boxes whose elements lie close together. Those of a dense array share no bytes.
    pub fn slabs(&self) -> Grid {
        let mut step = self.shape.clone();
        let mut elements_left = SLAB / self.dtype.size();
        let mut bytes_left = SLAB - self.dtype.size();
        for axis in self.fastest_first() {
            let stride = self.strides[axis];
            let within_reach = bytes_left.checked_div(stride).map_or(usize::MAX, |steps| steps + 1);
            step[axis] = self.shape[axis].clamp(1, elements_left.min(within_reach));
            elements_left /= step[axis];
            bytes_left -= (step[axis] - 1) * stride;
        }
        Grid::over(Region::whole(&self.shape), &step)
    }

    /// Writes the elements of `slab`, whose [`range`](Self::range) is `stored`, in row-major order.
    pub fn decode(&self, slab: &Region, stored: &[u8], out: &mut [u8]) {
        const SIGN: u8 = 0x80;
        copy_to_row_major(stored, slab.shape(), &self.strides, self.dtype.size(), out);
        let size = self.dtype.component().size();
        if self.big_endian {
            out.chunks_exact_mut(size).for_each(<[u8]>::reverse);
        }
        if self.negated != [false; 2] {
            let signs = out.iter_mut().skip(size - 1).step_by(size);
            for (byte, &is_negated) in signs.zip(self.negated.iter().cycle()) {
                *byte ^= if is_negated { SIGN } else { 0 };
            }
        }
    }
}
