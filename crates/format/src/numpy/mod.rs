//! NumPy's `.npy` files: alone, back to back as Equinox writes them, or zipped as `.npz`.

mod header;
pub mod npz;

use std::io::{self, BufRead, Read};
use std::ops::Range;

use header::truncated;
pub use header::{Header, MAGIC};
pub use rawzip::ReaderAt;

use crate::error::{Result, ensure};
use crate::zarr::Metadata;
use crate::{Tree, json, limits};

/// An array that is one range of a file.
#[derive(Clone, Debug)]
pub struct EncodedArray {
    /// It has one chunk.
    pub metadata: Metadata,
    pub range: Range<u64>,
}

/// Reads the header of the array that starts at `offset` in a file of `size` bytes.
pub fn array_at(file: &dyn ReaderAt, offset: u64, size: u64) -> Result<EncodedArray> {
    let header = Header::decode(Span { file, range: offset..size })?;
    let start = offset + header.length as u64;
    let metadata = header.metadata(Default::default())?;
    let end = start + elements_bytes(&metadata);
    ensure!(end <= size, "is truncated to {size} of at least {end} bytes");
    Ok(EncodedArray { metadata, range: start..end })
}

/// What `equinox.tree_serialise_leaves` writes.
#[derive(Debug)]
pub struct Sequence {
    pub arrays: Vec<EncodedArray>,
    /// Equinox's manual has programs put a line of JSON with their hyperparameters first.
    pub metadata: Option<Tree<usize>>,
}

impl Sequence {
    pub fn decode(file: &dyn ReaderAt, size: u64) -> Result<Self> {
        let longest = size.min(limits::NUMPY_HEADER_BYTES as u64);
        let mut start = io::BufReader::new(Span { file, range: 0..longest });
        let mut line = Vec::new();
        if start.fill_buf().map_err(truncated)?.starts_with(b"{") {
            start.read_until(b'\n', &mut line).map_err(truncated)?;
            let is_whole = line.ends_with(b"\n") || longest == size;
            ensure!(is_whole, "starts with a line of more than {longest} bytes");
        }
        let metadata = (!line.is_empty()).then(|| json::to_tree(&json::parse(&line)?));
        let mut arrays = Vec::new();
        let mut offset = line.len() as u64;
        while offset < size || arrays.is_empty() {
            ensure!(arrays.len() < limits::NODES, "has more than {} arrays", limits::NODES);
            let array = array_at(file, offset, size)?;
            offset = array.range.end;
            arrays.push(array);
        }
        Ok(Self { arrays, metadata: metadata.transpose()? })
    }
}

fn elements_bytes(metadata: &Metadata) -> u64 {
    (metadata.shape.iter().product::<usize>() * metadata.dtype.size()) as u64
}

/// A range of a file as a stream.
pub(crate) struct Span<'a> {
    pub file: &'a dyn ReaderAt,
    pub range: Range<u64>,
}

impl Read for Span<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let most = self.range.end.saturating_sub(self.range.start).min(out.len() as u64);
        let count = self.file.read_at(&mut out[..most as usize], self.range.start)?;
        self.range.start += count as u64;
        Ok(count)
    }
}
