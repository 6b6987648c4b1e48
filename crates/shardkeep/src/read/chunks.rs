//! Decodes a zarr chunk of any size, a slab at a time.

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

impl Unpacker {
    /// The inner error says that the `stored` bytes are damaged.
    pub fn unpack(
        &mut self,
        mut chunk: ChunkRead<'_, '_>,
        stored: impl BufRead,
    ) -> Result<io::Result<()>> {
        let (block, metadata) = (chunk.output.block(), chunk.metadata);
        let (size, mut failure) = (block.region.len() * metadata.dtype.size(), None);
        let decoded =
            self.inflater.chunk(&metadata.encoding, stored, block.length, size, |stream| {
                self.slabs.decode(&mut chunk, stream).unwrap_or_else(|error| {
                    failure = Some(error);
                    Err(io::ErrorKind::Other.into())
                })
            });
        failure.map_or(Ok(decoded), Err)
    }
}

impl Slabs {
    fn decode(
        &mut self,
        chunk: &mut ChunkRead<'_, '_>,
        stream: &mut dyn Read,
    ) -> Result<io::Result<()>> {
        let Metadata { dtype, encoding, .. } = chunk.metadata;
        let ranges: Vec<_> = chunk.output.block().region.ranges().collect();
        let slabs = |bytes: usize| {
            let as_stored = Region::new(encoding.order.iter().map(|&axis| ranges[axis].clone()));
            let grid = Grid::slabs(as_stored, bytes / dtype.size());
            (0..grid.count()).map(move |number| grid.cell(number))
        };
        if let Some(mut memory) = chunk.output.in_place().filter(|_| encoding.is_row_major()) {
            for slab in slabs(SLAB_IN_PLACE) {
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
        for slab in slabs(SLAB) {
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
    let (mut ranges, mut strides) = (vec![0..0; slab.shape().len()], Dims::from(slab.shape()));
    let mut stride = dtype.size();
    for (&axis, range) in encoding.order.iter().zip(slab.ranges()).rev() {
        (strides[axis], stride) = (stride, stride * range.len());
        ranges[axis] = range;
    }
    let strides: Vec<_> = strides.iter().map(|&stride| stride as isize).collect();
    View::strided(Region::new(ranges), *dtype, &strides, encoding.big_endian)
}
