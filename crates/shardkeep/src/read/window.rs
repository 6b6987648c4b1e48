//! Copies a stored array's elements into a composite: the part of a block that one window wants.
#![allow(unsafe_code)]

use shardkeep_array::{Cast, DType, Folding, Grid, LossyCast, OutputArray, Region, View};

use super::composite::Window;

/// Bytes that are cast at a time, and then moved while they are still in the cache.
const SLAB: usize = 256 << 10;

/// Elements of a stored array.
#[derive(Clone, Copy)]
pub(super) enum Elements<'a> {
    /// Those of a region, row-major.
    Of(&'a Region, &'a [u8]),
    /// One that stands for all.
    Repeated(&'a [u8]),
}

/// One window on its way into the memory of a composite.
pub(super) struct Paste<'a> {
    pub window: &'a Window<'a>,
    /// How the composite's axes are made of factors.
    pub folding: &'a Folding,
    pub memory: &'a OutputArray<'a>,
    pub from: DType,
    pub to: DType,
    pub cast: Option<&'a Cast>,
}

impl Paste<'_> {
    /// Writes what the window has of `bounds`, a region of the stored array within `elements`.
    ///
    /// # Safety
    ///
    /// No other thread may be writing the same elements of the stored array to this memory.
    pub unsafe fn run(&self, elements: Elements<'_>, bounds: &Region) -> Result<(), LossyCast> {
        let stored = &self.window.input.folding;
        let locate = |part: &Region| match elements {
            Elements::Of(held, bytes) => {
                let (offset, strides) = stored.locate(part, held, self.from.size());
                (&bytes[offset..], strides)
            }
            Elements::Repeated(bytes) => (bytes, part.shape().iter().map(|_| 0).collect()),
        };
        let (mut gathered, mut converted) = (Vec::new(), Vec::new());
        for part in self.window.parts_within(bounds) {
            let Some(cast) = self.cast else {
                let (bytes, strides) = locate(&part);
                // SAFETY: each element of a composite comes from just one element of one input,
                // and the caller has these to itself.
                unsafe { self.memory.paste(self.folding, &part, bytes, &strides) };
                continue;
            };
            let slabs = Grid::slabs(part, SLAB / self.from.size().max(self.to.size()));
            for slab in (0..slabs.count()).map(|number| slabs.cell(number)) {
                let (bytes, strides) = locate(&slab);
                gathered.resize(slab.len() * self.from.size(), 0);
                converted.resize(slab.len() * self.to.size(), 0);
                View::strided(slab.clone(), self.from, &strides, false).gather(
                    bytes,
                    &slab,
                    &mut gathered,
                );
                cast.run(&gathered, &mut converted)?;
                let dense = View::contiguous(slab.clone(), self.to);
                // SAFETY: as above.
                unsafe { self.memory.paste(self.folding, &slab, &converted, dense.strides()) };
            }
        }
        Ok(())
    }
}
