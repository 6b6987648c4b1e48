//! A row-major array that many threads fill at once, each in a part of its own.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::slice;

use crate::strided::{Runs, Strides, offset_of, row_major};
use crate::transpose::copy_box;
use crate::{Folding, Region};

/// Exclusively borrowed memory for one region of an array.
pub struct OutputArray<'a> {
    start: *mut u8,
    region: Region,
    item_size: usize,
    strides: Strides,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: it stands for a `&mut [u8]`, which may move between threads.
unsafe impl Send for OutputArray<'_> {}
// SAFETY: shared access writes only through unsafe methods, whose callers keep their parts apart.
unsafe impl Sync for OutputArray<'_> {}

impl<'a> OutputArray<'a> {
    /// `None` unless `bytes` is just the size of `region`.
    pub fn new(bytes: &'a mut [u8], region: Region, item_size: usize) -> Option<Self> {
        (crate::byte_size(region.shape(), item_size) == Some(bytes.len())).then(|| Self {
            start: bytes.as_mut_ptr(),
            strides: row_major(region.shape(), item_size),
            region,
            item_size,
            borrow: PhantomData,
        })
    }

    pub fn region(&self) -> &Region {
        &self.region
    }

    /// Bytes in each run of `part`, which lies within this array.
    pub fn run_length(&self, part: &Region) -> usize {
        let strides = row_major(part.shape(), self.item_size);
        Runs::new(part.shape(), self.item_size, [&strides, &self.strides]).length
    }

    /// Visits the elements within `bounds` that this array shares with the row-major array `source`,
    /// run by run. `visit` gets each run's position in `source`, in elements, and this array's bytes
    /// for it.
    ///
    /// # Safety
    ///
    /// While this call or a run that it gave out lasts, no other call on this array may have
    /// `bounds` that overlap these.
    pub unsafe fn for_each_run<'s>(
        &'s self,
        source: &Region,
        bounds: &Region,
        mut visit: impl FnMut(usize, &'s mut [u8]),
    ) {
        let ranks = [source, bounds].map(|region| region.shape().len());
        assert_eq!(ranks, [self.strides.len(); 2], "ranks differ");
        let Some(part) = self.region.intersect(source).and_then(|part| part.intersect(bounds))
        else {
            return;
        };
        let strides = row_major(source.shape(), self.item_size);
        let runs = Runs::new(part.shape(), self.item_size, [&strides, &self.strides]);
        let at =
            [offset_of(&part, source, &strides), offset_of(&part, &self.region, &self.strides)];
        runs.for_each(at, |from, to| {
            // SAFETY: `part` lies within `region`, whose size `new` checked against the borrowed
            // bytes. Its runs are disjoint, and the caller keeps other threads out of them.
            let run = unsafe { slice::from_raw_parts_mut(self.start.add(to), runs.length) };
            visit(from / self.item_size, run);
        });
    }

    /// Writes `part`, a box of the factors of the array that `folding` describes. Its elements start
    /// at the start of `source`, where each factor has one of `strides`, in bytes.
    ///
    /// # Safety
    ///
    /// While this call lasts, no other call on this array may reach the same elements.
    pub unsafe fn paste(&self, folding: &Folding, part: &Region, source: &[u8], strides: &[isize]) {
        let (offset, own) = folding.locate(part, &self.region, self.item_size);
        // SAFETY: `locate` has checked that `part` lies within `region`, whose size `new` checked
        // against the borrowed bytes. The caller keeps other threads out of it.
        unsafe {
            copy_box(source, self.start.add(offset), part.shape(), [strides, &own], self.item_size)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_shared_elements_are_visited() {
        let mut bytes = [0; 6];
        let source = [1, 2, 3, 4];
        let output = OutputArray::new(&mut bytes, Region::new([0..2, 2..5]), 1).unwrap();
        // SAFETY: this is the only call.
        unsafe {
            output.for_each_run(&Region::new([1..3, 3..5]), &Region::whole(&[3, 5]), |at, run| {
                run.copy_from_slice(&source[at..at + run.len()]);
            });
        }
        assert_eq!(bytes, [0, 0, 0, 0, 1, 2]);
    }
}
