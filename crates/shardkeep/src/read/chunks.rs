//! Decodes a zarr chunk of any size, a slab at a time.
//!
//! Decoding stops after the last row that is wanted, unless a checksum follows.

use std::io::{self, BufRead, Read};

use shardkeep_array::{Buffer, Dims, Grid, Region, View};
use shardkeep_format::zarr::{Inflater, Metadata};

use super::targets::BlockOutput;
use crate::runtime::ThreadGroup;
use crate::{Error, Result};

/// Bytes that are decoded and then copied while they are still in the cache.
const SLAB: usize = 256 << 10;
/// Bytes that are decoded straight into a target between two chances to stop.
const SLAB_IN_PLACE: usize = 32 << 20;

/// What one thread keeps between chunks.
#[derive(Default)]
pub(super) struct Unpacker {
    inflater: Inflater,
    slabs: Slabs,
}

#[derive(Default)]
struct Slabs {
    decoded: Buffer,
    reordered: Buffer,
}

/// One chunk, and where it goes.
pub(super) struct ChunkRead<'j, 'a> {
    pub metadata: &'j Metadata,
    pub output: &'j mut BlockOutput<'a>,
    pub group: &'j ThreadGroup<'j>,
}

impl ChunkRead<'_, '_> {
    /// The chunk in slabs of about `bytes`, whose axes are in their stored order.
    fn slabs(&self, bytes: usize) -> Grid {
        let Metadata { dtype, encoding, .. } = self.metadata;
        let ranges: Vec<_> = self.output.block().region.ranges().collect();
        let as_stored = Region::new(encoding.order.iter().map(|&axis| ranges[axis].clone()));
        Grid::slabs(as_stored, bytes / dtype.size())
    }

    /// How many of its first slabs are needed, if no target wants the rest. A chunk is read to its
    /// end all the same if a checksum is there, or if it is only being verified.
    fn needed_slabs(&self) -> Option<usize> {
        let region = &self.output.block().region;
        let Metadata { dtype, encoding, .. } = self.metadata;
        if region.len() * dtype.size() <= SLAB || encoding.is_checked() {
            return None;
        }
        // Rows follow each other along this axis. A chunk may declare too many to look at each.
        let &axis = encoding.order.iter().find(|&&axis| region.shape()[axis] > 1)?;
        let mut ranges: Vec<_> = region.ranges().collect();
        let (mut last, mut unwanted) = (ranges[axis].start, ranges[axis].end);
        while last + 1 < unwanted {
            ranges[axis].start = last.midpoint(unwanted);
            if self.output.is_wanted(&Region::new(ranges.iter().cloned())) {
                last = ranges[axis].start;
            } else {
                unwanted = ranges[axis].start;
            }
        }
        ranges[axis].end = last + 1;
        let corner = Region::new(encoding.order.iter().map(|&i| ranges[i].end - 1..ranges[i].end));
        let slabs = self.slabs(SLAB);
        let needed = slabs.overlapping(&corner).next()? + 1;
        (needed < slabs.count() && self.output.is_wanted(region)).then_some(needed)
    }

    pub fn is_needed_whole(&self) -> bool {
        self.needed_slabs().is_none()
    }

    /// How much to fetch at a time, so that little is read past the last slab that is needed.
    pub fn fetch_size(&self, most: usize) -> usize {
        self.needed_slabs().map_or(most, |count| (count.div_ceil(8) * SLAB).min(most))
    }
}

impl Unpacker {
    /// The inner error says that the `stored` bytes are damaged.
    pub fn unpack(
        &mut self,
        mut chunk: ChunkRead<'_, '_>,
        mut stored: impl BufRead,
    ) -> Result<io::Result<()>> {
        let block = chunk.output.block();
        let metadata = chunk.metadata;
        let size = block.region.len() * metadata.dtype.size();
        let mut failure = None;
        let mut needed = chunk.needed_slabs();
        if needed.is_some() {
            match stored.fill_buf() {
                Ok(start) if metadata.encoding.has_frame_checksum(start) => needed = None,
                Ok(_) => {}
                Err(error) => return Ok(Err(error)),
            }
        }
        let mut has_enough = false;
        let consume = |stream: &mut dyn Read| {
            match self.slabs.decode(&mut chunk, stream, needed) {
                Ok(Ok(())) if needed.is_some() => has_enough = true,
                Ok(decoded) => return decoded,
                Err(error) => failure = Some(error),
            }
            // An error keeps the inflater from looking for the end of the chunk.
            Err(io::ErrorKind::Other.into())
        };
        let decoded = self.inflater.chunk(&metadata.encoding, stored, block.length, size, consume);
        failure.map_or(Ok(if has_enough { Ok(()) } else { decoded }), Err)
    }
}

impl Slabs {
    fn decode(
        &mut self,
        chunk: &mut ChunkRead<'_, '_>,
        stream: &mut dyn Read,
        needed: Option<usize>,
    ) -> Result<io::Result<()>> {
        let Metadata { dtype, encoding, .. } = chunk.metadata;
        let cells = |grid: Grid| (0..grid.count()).map(move |number| grid.cell(number));
        let (large, small) = (cells(chunk.slabs(SLAB_IN_PLACE)), cells(chunk.slabs(SLAB)));
        if let Some(mut memory) = chunk.output.in_place().filter(|_| encoding.is_row_major()) {
            for slab in large {
                chunk.group.check()?;
                let mut result = Ok(());
                memory.runs(&slab, |run| {
                    if result.is_ok() {
                        result = stream.read_exact(run);
                    }
                });
                if result.is_err() {
                    return Ok(result);
                }
            }
            return Ok(Ok(()));
        }
        for slab in small.take(needed.unwrap_or(usize::MAX)) {
            chunk.group.check()?;
            let size = slab.len() * dtype.size();
            let decoded = self.decoded.reserve(size).map_err(Error::resources)?;
            if let Err(damage) = stream.read_exact(decoded) {
                return Ok(Err(damage));
            }
            if encoding.is_row_major() {
                chunk.output.write(&slab, decoded)?;
            } else {
                let reordered = self.reordered.reserve(size).map_err(Error::resources)?;
                let view = view(&slab, chunk.metadata);
                view.gather(decoded, view.region(), reordered);
                chunk.output.write(view.region(), reordered)?;
            }
        }
        Ok(Ok(()))
    }
}

/// How a slab, whose axes are in their stored order, lies in the array.
fn view(slab: &Region, Metadata { dtype, encoding, .. }: &Metadata) -> View {
    let mut ranges = vec![0..0; slab.shape().len()];
    let mut strides = Dims::from(slab.shape());
    let mut stride = dtype.size();
    for (&axis, range) in encoding.order.iter().zip(slab.ranges()).rev() {
        strides[axis] = stride;
        stride *= range.len();
        ranges[axis] = range;
    }
    let strides: Vec<_> = strides.iter().map(|&stride| stride as isize).collect();
    View::strided(Region::new(ranges), *dtype, &strides, encoding.big_endian)
}
