//! Copies out of arrays in any memory order.

use smallvec::SmallVec;

use crate::{COUNTED_BLOCK, DType, Region, count_nonfinite};

const SHORTEST_SLICE: usize = 1 << 10;

pub(crate) type Strides = SmallVec<[isize; 4]>;

/// Byte strides of a row-major array.
pub(crate) fn row_major(shape: &[usize], item_size: usize) -> Strides {
    let mut strides: Strides = shape.iter().map(|_| 0).collect();
    let mut stride = item_size;
    for (slot, &n) in strides.iter_mut().zip(shape).rev() {
        *slot = stride as isize;
        stride *= n;
    }
    strides
}

/// Where `part` starts, in bytes from the first element of an array that holds `whole`.
pub(crate) fn offset_of(part: &Region, whole: &Region, strides: &[isize]) -> isize {
    let steps = part.start().iter().zip(whole.start()).map(|(part, whole)| (part - whole) as isize);
    steps.zip(strides).map(|(steps, stride)| steps * stride).sum()
}

/// A box of elements as runs of bytes that are contiguous in each of two arrays.
pub(crate) struct Runs<'a> {
    outer: &'a [usize],
    strides: [&'a [isize]; 2],
    /// Bytes per run.
    pub length: usize,
}

impl<'a> Runs<'a> {
    pub fn new(shape: &'a [usize], item_size: usize, strides: [&'a [isize]; 2]) -> Self {
        let mut outer = shape;
        let mut length = item_size;
        while let [rest @ .., n] = outer
            && (*n == 1 || strides.iter().all(|s| s[rest.len()] == length as isize))
        {
            outer = rest;
            length *= n;
        }
        Self { outer, strides, length }
    }

    /// Calls `visit` with each run's offset in both arrays, given those of the first element.
    #[inline(always)]
    pub fn for_each(&self, mut at: [isize; 2], mut visit: impl FnMut(usize, usize)) {
        let Some((&rows, higher)) = self.outer.split_last() else {
            return visit(at[0] as usize, at[1] as usize);
        };
        let step = self.strides.map(|strides| strides[higher.len()]);
        let mut position: SmallVec<[usize; 4]> = higher.iter().map(|_| 0).collect();
        for _ in 0..higher.iter().product() {
            for row in 0..rows as isize {
                visit((at[0] + row * step[0]) as usize, (at[1] + row * step[1]) as usize);
            }
            for (axis, index) in position.iter_mut().enumerate().rev() {
                let next = (*index + 1) % higher[axis];
                for (at, strides) in at.iter_mut().zip(self.strides) {
                    *at += (next as isize - *index as isize) * strides[axis];
                }
                *index = next;
                if next != 0 {
                    break;
                }
            }
        }
    }
}

/// How a region of an array lies in a slice of bytes: row-major, column-major, strided, reversed,
/// broadcast or big-endian.
#[derive(Clone, Debug)]
pub struct View {
    region: Region,
    dtype: DType,
    strides: Strides,
    big_endian: bool,
    /// Offset of the first element. Reversed axes put other elements before it.
    origin: usize,
    span: usize,
}

impl View {
    /// A little-endian, row-major view.
    pub fn contiguous(region: Region, dtype: DType) -> Self {
        let strides = row_major(region.shape(), dtype.size());
        Self::strided(region, dtype, &strides, false)
    }

    /// A view with one stride in bytes per axis of `region`.
    pub fn strided(region: Region, dtype: DType, strides: &[isize], big_endian: bool) -> Self {
        let mut origin = 0;
        let mut span = 0;
        if !region.is_empty() {
            span = dtype.size();
            for (&n, &stride) in region.shape().iter().zip(strides) {
                let reach = (n - 1) * stride.unsigned_abs();
                origin += if stride < 0 { reach } else { 0 };
                span += reach;
            }
        }
        Self { region, dtype, strides: strides.into(), big_endian, origin, span }
    }

    pub fn region(&self) -> &Region {
        &self.region
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// In bytes, for each axis.
    pub fn strides(&self) -> &[isize] {
        &self.strides
    }

    /// Bytes from the lowest address of the view to its first element.
    pub fn origin(&self) -> usize {
        self.origin
    }

    /// Bytes from the lowest address of the view to just past the highest.
    pub fn span(&self) -> usize {
        self.span
    }

    /// The little-endian, row-major bytes of `part` as slices of `bytes`, if they are few and long.
    pub fn slices<'a>(&self, bytes: &'a [u8], part: &Region) -> Option<Vec<&'a [u8]>> {
        let dense = row_major(part.shape(), self.dtype.size());
        let runs = Runs::new(part.shape(), self.dtype.size(), [&self.strides, &dense]);
        (runs.length >= SHORTEST_SLICE && !self.big_endian).then(|| {
            let mut slices = Vec::new();
            runs.for_each([self.start_of(part), 0], |at, _| {
                slices.push(&bytes[at..at + runs.length])
            });
            slices
        })
    }

    fn start_of(&self, part: &Region) -> isize {
        self.origin as isize + offset_of(part, &self.region, &self.strides)
    }

    /// Copies `part`, which is not empty, out of `bytes`: little-endian and row-major.
    pub fn gather(&self, bytes: &[u8], part: &Region, out: &mut [u8]) {
        let dense = row_major(part.shape(), self.dtype.size());
        let runs = Runs::new(part.shape(), self.dtype.size(), [&self.strides, &dense]);
        let at = [self.start_of(part), 0];
        // A constant length turns each copy into one load and one store.
        macro_rules! copy {
            ($n:expr) => {
                runs.for_each(at, |from, to| {
                    out[to..to + $n].copy_from_slice(&bytes[from..from + $n])
                })
            };
        }
        match runs.length {
            1 => copy!(1),
            2 => copy!(2),
            4 => copy!(4),
            8 => copy!(8),
            length => copy!(length),
        }
        if self.big_endian {
            out.chunks_exact_mut(self.dtype.component().size()).for_each(<[u8]>::reverse);
        }
    }

    /// As [`gather`](Self::gather), and returns how many of the elements are NaN or infinite.
    pub fn gather_and_count(&self, bytes: &[u8], part: &Region, out: &mut [u8]) -> u64 {
        let is_float = self.dtype.component().is_float();
        let Some(slices) = is_float.then(|| self.slices(bytes, part)).flatten() else {
            self.gather(bytes, part, out);
            return count_nonfinite(self.dtype, out);
        };
        let mut count = 0;
        let mut start = 0;
        for block in slices.into_iter().flat_map(|slice| slice.chunks(COUNTED_BLOCK)) {
            count += count_nonfinite(self.dtype, block);
            out[start..start + block.len()].copy_from_slice(block);
            start += block.len();
        }
        count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transposed_reversed_big_endian_view_gathers_in_row_major_order() {
        let bytes: Vec<u8> = (0..6u16).flat_map(u16::to_be_bytes).collect();
        let view = View::strided(Region::new([10..12, 0..3]), DType::UInt16, &[2, -4], true);
        assert_eq!((view.origin(), view.span()), (8, 12));
        let part = Region::new([10..12, 1..3]);
        let mut out = [0; 8];
        view.gather(&bytes, &part, &mut out);
        assert_eq!(out, [2, 0, 0, 0, 3, 0, 1, 0]);
    }
}
