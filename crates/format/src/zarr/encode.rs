//! Turns the elements of a chunk into its stored bytes, a slab at a time.
#![allow(unsafe_code)]

use std::io::{self, Write};

use crc_fast::{CrcAlgorithm, Digest};
use shardkeep_array::{Cast, Grid, OutputArray, Region, View};

use super::encode_stream::Deflater;
use super::{Compression, Effort, Metadata, Sharding};

const SLAB_BYTES: usize = 1 << 20;

/// What a chunk is made from.
#[derive(Clone, Copy)]
pub struct Elements<'a> {
    pub metadata: &'a Metadata,
    pub effort: &'a Effort,
    /// They do not overlap. The rest of the chunk gets the fill value.
    pub pieces: &'a [(&'a View, &'a [u8])],
    /// From the pieces' dtype to the array's, if they differ.
    pub cast: Option<&'a Cast>,
}

/// It holds scratch memory, so each thread keeps one.
#[derive(Default)]
pub struct ChunkEncoder {
    deflater: Deflater,
    slabs: Slabs,
}

impl ChunkEncoder {
    /// Writes the value of one key. `chunk` is a cell of [`Metadata::grid`].
    ///
    /// A value that a checked cast refuses gives an error that holds the `LossyCast`.
    pub fn encode(
        &mut self,
        elements: Elements<'_>,
        chunk: &Region,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        match &elements.metadata.sharding {
            None => self.encode_one(elements, chunk, out).map(drop),
            Some(sharding) if sharding.index_at_start => {
                let mut body = Vec::new();
                out.write_all(&self.encode_shard(elements, sharding, chunk, &mut body)?)?;
                out.write_all(&body)
            }
            Some(sharding) => {
                let index = self.encode_shard(elements, sharding, chunk, out)?;
                out.write_all(&index)
            }
        }
    }

    /// Writes the inner chunks that reach into the array, and returns their index.
    fn encode_shard(
        &mut self,
        elements: Elements<'_>,
        sharding: &Sharding,
        shard: &Region,
        out: &mut dyn Write,
    ) -> io::Result<Vec<u8>> {
        let grid = Grid::over(shard.clone(), &sharding.chunks);
        let array = Region::whole(&elements.metadata.shape);
        let mut index = vec![[0xff; 16]; grid.count()];
        let index_size = size_of_val(&index[..]) + 4 * usize::from(sharding.index_crc32c);
        let mut offset = if sharding.index_at_start { index_size as u64 } else { 0 };
        for number in grid.overlapping(&array) {
            let length = self.encode_one(elements, &grid.cell(number), out)?;
            index[number] = (u128::from(length) << 64 | u128::from(offset)).to_le_bytes();
            offset += length;
        }
        let mut index = index.into_flattened();
        if sharding.index_crc32c {
            index.extend(crc_fast::crc32_iscsi(&index).to_le_bytes());
        }
        Ok(index)
    }

    /// Returns the number of bytes written.
    fn encode_one(
        &mut self,
        elements: Elements<'_>,
        chunk: &Region,
        out: &mut dyn Write,
    ) -> io::Result<u64> {
        let encoding = &elements.metadata.encoding;
        let size = elements.metadata.dtype.size();
        let digest = encoding.crc32c.then(|| Digest::new(CrcAlgorithm::Crc32Iscsi));
        let mut counted = CountingWriter { out, digest, length: 0 };
        let compression = match encoding.compression {
            // Every zstd decoder checks a frame's checksum, whatever the array's metadata says.
            Compression::Zstd { .. } if !encoding.crc32c => Compression::Zstd { checksum: true },
            other => other,
        };
        let compression = (compression, elements.effort);
        self.deflater.run(compression, chunk.len() * size, &mut counted, |stream| {
            self.slabs.write(elements, chunk, stream)
        })?;
        if let Some(digest) = counted.digest.take() {
            counted.write_all(&(digest.finalize() as u32).to_le_bytes())?;
        }
        Ok(counted.length)
    }
}

struct CountingWriter<'a> {
    out: &'a mut dyn Write,
    digest: Option<Digest>,
    length: u64,
}

impl Write for CountingWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.out.write_all(bytes)?;
        self.digest.iter_mut().for_each(|digest| digest.update(bytes));
        self.length += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Default)]
struct Slabs {
    slab: Vec<u8>,
    gathered: Vec<u8>,
    converted: Vec<u8>,
}

impl Slabs {
    /// Writes the elements of `chunk` in their stored order.
    fn write(
        &mut self,
        elements: Elements<'_>,
        chunk: &Region,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let encoding = &elements.metadata.encoding;
        let dtype = elements.metadata.dtype;
        let order = &encoding.order;
        let ranges = chunk.ranges().collect::<Vec<_>>();
        let as_stored = Region::new(order.iter().map(|&axis| ranges[axis].clone()));
        let grid = Grid::slabs(as_stored, SLAB_BYTES / dtype.size());
        for stored in (0..grid.count()).map(|number| grid.cell(number)) {
            let mut ranges = ranges.clone();
            order.iter().zip(stored.ranges()).for_each(|(&axis, range)| ranges[axis] = range);
            let slab = Region::new(ranges);
            if encoding.is_row_major()
                && elements.cast.is_none()
                && let Some(whole) = elements.pieces.iter().find(|p| p.0.region().contains(&slab))
            {
                // A checksum is taken of our own copy, which nobody else can change.
                let slices = if encoding.crc32c { None } else { whole.0.slices(whole.1, &slab) };
                if let Some([bytes]) = slices.as_deref() {
                    out.write_all(bytes)?;
                } else {
                    let size = slab.len() * dtype.size();
                    self.slab.resize(size.max(self.slab.len()), 0);
                    whole.0.gather(whole.1, &slab, &mut self.slab[..size]);
                    out.write_all(&self.slab[..size])?;
                }
                continue;
            }
            self.assemble(elements, &slab)?;
            if encoding.is_row_major() {
                out.write_all(&self.slab)?;
                continue;
            }
            let stride =
                |&axis: &usize| slab.shape()[axis + 1..].iter().product::<usize>() * dtype.size();
            let strides: Vec<_> = order.iter().map(|axis| stride(axis) as isize).collect();
            // Swapping bytes is its own inverse, so reading as big-endian writes as big-endian.
            let view = View::strided(stored.clone(), dtype, &strides, encoding.big_endian);
            self.gathered.resize(self.slab.len(), 0);
            view.gather(&self.slab, &stored, &mut self.gathered);
            out.write_all(&self.gathered)?;
        }
        Ok(())
    }

    /// Puts the elements of `slab` into `self.slab`: of the array's dtype, and row-major.
    fn assemble(&mut self, elements: Elements<'_>, slab: &Region) -> io::Result<()> {
        let Metadata { dtype, shape, fill_value, .. } = elements.metadata;
        let size = dtype.size();
        self.slab.resize(slab.len() * size, 0);
        match fill_value {
            _ if Region::whole(shape).contains(slab) => {}
            Some(fill) => self.slab.chunks_exact_mut(size).for_each(|x| x.copy_from_slice(fill)),
            None => self.slab.fill(0),
        }
        let output = OutputArray::new(&mut self.slab, slab.clone(), size);
        let output = output.ok_or(io::ErrorKind::OutOfMemory)?;
        for (view, bytes) in elements.pieces {
            let Some(part) = view.region().intersect(slab) else { continue };
            self.gathered.resize(part.len() * view.dtype().size(), 0);
            view.gather(bytes, &part, &mut self.gathered);
            let mut source = &self.gathered;
            if let Some(cast) = elements.cast {
                self.converted.resize(part.len() * size, 0);
                cast.run(&self.gathered, &mut self.converted).map_err(io::Error::other)?;
                source = &self.converted;
            }
            // SAFETY: no other thread has this array.
            unsafe {
                output.for_each_run(&part, slab, |at, run| {
                    run.copy_from_slice(&source[at * size..][..run.len()])
                });
            }
        }
        Ok(())
    }
}
