//! Decodes a zarr chunk of any size, a slab at a time.

use std::io::{self, BufRead, Read};

use shardkeep_array::{Buffer, Dims, Grid, Region, View};
use shardkeep_format::zarr::{Inflater, Metadata};

use super::catalog::Block;
use super::painter::Painter;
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
    pub block: &'j Block,
    pub metadata: &'j Metadata,
    pub painter: &'j Painter<'a>,
    pub group: &'j ThreadGroup<'j>,
}

impl Unpacker {
    /// The inner error says that the `stored` bytes are damaged.
    pub fn unpack(
        &mut self,
        chunk: &ChunkRead<'_, '_>,
        stored: impl BufRead,
    ) -> Result<io::Result<()>> {
        let ChunkRead { block, metadata, .. } = chunk;
        let (size, mut failure) = (block.region.len() * metadata.dtype.size(), None);
        let decoded =
            self.inflater.chunk(&metadata.encoding, stored, block.length, size, |stream| {
                self.slabs.paint(chunk, stream).unwrap_or_else(|error| {
                    failure = Some(error);
                    Err(io::ErrorKind::Other.into())
                })
            });
        failure.map_or(Ok(decoded), Err)
    }
}

impl Slabs {
    fn paint(
        &mut self,
        chunk: &ChunkRead<'_, '_>,
        stream: &mut dyn Read,
    ) -> Result<io::Result<()>> {
        let &ChunkRead { block, metadata: Metadata { dtype, encoding, .. }, painter, group } =
            chunk;
        let sole = painter.sole(block.array, &block.region).filter(|_| encoding.is_row_major());
        let ranges: Vec<_> = block.region.ranges().collect();
        let as_stored = Region::new(encoding.order.iter().map(|&axis| ranges[axis].clone()));
        let size = if sole.is_some() { SLAB_IN_PLACE } else { SLAB };
        let slabs = Grid::slabs(as_stored, size / dtype.size());
        for slab in (0..slabs.count()).map(|number| slabs.cell(number)) {
            group.check()?;
            let mut result = Ok(());
            if let Some(sole) = &sole {
                sole.runs(&slab, |run| {
                    if result.is_ok() {
                        result = stream.read_exact(run);
                    }
                });
            } else {
                let size = slab.len() * dtype.size();
                let decoded = self.decoded.reserve(size).map_err(Error::resources)?;
                result = stream.read_exact(decoded);
                if result.is_ok() && encoding.is_row_major() {
                    painter.paint(block.array, &slab, decoded)?;
                } else if result.is_ok() {
                    let reordered = self.reordered.reserve(size).map_err(Error::resources)?;
                    let view = view(&slab, chunk.metadata);
                    view.gather(decoded, view.region(), reordered);
                    painter.paint(block.array, view.region(), reordered)?;
                }
            }
            if result.is_err() {
                return Ok(result);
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
