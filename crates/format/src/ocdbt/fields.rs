//! What manifests and nodes are both made of: an envelope, varints, and prefix-coded strings.

use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use super::Reference;
use crate::error::{Result, damaged, ensure, unsupported};
use crate::zarr::{Compression, Inflater};
use crate::{limits, path, printable};

/// The body of a manifest or a node: checked, and decompressed.
pub(super) fn unwrap(bytes: &[u8], magic: u32) -> Result<Vec<u8>> {
    let (covered, checksum) = bytes.split_last_chunk().ok_or_else(|| damaged!("is truncated"))?;
    let mut fields = Fields::new(covered);
    ensure!(fields.array()? == magic.to_be_bytes(), "is not in the OCDBT format");
    let length = u64::from_le_bytes(fields.array()?);
    ensure!(length <= bytes.len() as u64, "is truncated");
    let is_intact = crc_fast::crc32_iscsi(covered) == u32::from_le_bytes(*checksum);
    ensure!(is_intact && length == bytes.len() as u64, "fails its checksum");
    let compression = match (fields.varint()?, fields.varint()?) {
        (0, 0) => Compression::None,
        (0, 1) => Compression::Zstd { checksum: false },
        _ => return Err(unsupported!("is of a newer version of OCDBT")),
    };
    let mut inflater = Inflater::default();
    let mut body = Vec::new();
    inflater
        .open(compression, &covered[fields.at..], 0)
        .and_then(|stream| stream.take(limits::METADATA_BYTES as u64 + 1).read_to_end(&mut body))
        .map_err(|error| damaged!("cannot be decompressed: {error}"))?;
    ensure!(body.len() <= limits::METADATA_BYTES, "is over {} bytes", limits::METADATA_BYTES);
    Ok(body)
}

/// Strings laid end to end.
#[derive(Debug, Default)]
pub(super) struct Strings {
    bytes: Vec<u8>,
    ends: Vec<u32>,
}

impl Strings {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn footprint(&self) -> usize {
        self.bytes.len() + size_of_val(&self.ends[..])
    }

    fn range(&self, i: usize) -> Range<usize> {
        i.checked_sub(1).map_or(0, |before| self.ends[before] as usize)..self.ends[i] as usize
    }

    pub fn get(&self, i: usize) -> &[u8] {
        &self.bytes[self.range(i)]
    }
}

/// The paths that a manifest or a node refers to by number, each with the length of its base.
#[derive(Debug)]
pub(super) struct FileTable(Vec<(Arc<str>, usize)>);

impl FileTable {
    pub fn footprint(&self) -> usize {
        self.0.iter().map(|entry| size_of_val(entry) + entry.0.len()).sum()
    }

    pub fn refer(&self, file: u64, offset: u64, length: u64) -> Result<Reference> {
        let is_possible = offset.saturating_add(length) <= limits::FILE_BYTES;
        let found = self.0.get(file as usize).filter(|_| is_possible);
        let (file, base) = found.ok_or_else(|| damaged!("refers to an impossible place"))?;
        Ok(Reference { file: Arc::clone(file), base: *base, offset, length })
    }
}

pub(super) struct Fields<'a> {
    bytes: &'a [u8],
    pub at: usize,
}

impl<'a> Fields<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0 }
    }

    pub fn take(&mut self, count: u64) -> Result<&'a [u8]> {
        let taken = self.bytes[self.at..].get(..count as usize);
        taken.inspect(|taken| self.at += taken.len()).ok_or_else(|| damaged!("is truncated"))
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N as u64).map(|bytes| std::array::from_fn(|i| bytes[i]))
    }

    pub fn varint(&mut self) -> Result<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let [byte] = self.array()?;
            if shift == 63 && byte > 1 {
                break;
            }
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(damaged!("has a number that is too long"))
    }

    /// The number of rows of the columns that follow.
    pub fn count(&mut self) -> Result<usize> {
        let count = self.varint()?;
        ensure!(count <= limits::NODES as u64, "has more than {} entries", limits::NODES);
        Ok(count as usize)
    }

    pub fn column(&mut self, count: usize) -> Result<Vec<u64>> {
        (0..count).map(|_| self.varint()).collect()
    }

    /// Strings that each start with a part of the one before, and the `extra` numbers that stand
    /// between their lengths and their bytes.
    pub fn strings(&mut self, count: usize, extra: usize) -> Result<(Strings, Vec<u64>)> {
        let shared = self.column(count.saturating_sub(1))?;
        let own = self.column(count)?;
        let extra = self.column(extra)?;
        let mut strings = Strings::default();
        let mut last = 0..0;
        for (&shared, &own) in [0].iter().chain(&shared).zip(&own) {
            ensure!(shared <= last.len() as u64, "has a malformed key");
            let start = strings.bytes.len();
            strings.bytes.extend_from_within(last.start..last.start + shared as usize);
            strings.bytes.extend(self.take(own)?);
            last = start..strings.bytes.len();
            let most = limits::METADATA_BYTES;
            ensure!(last.end <= most, "has more than {most} bytes of keys");
            strings.ends.push(last.end as u32);
        }
        Ok((strings, extra))
    }

    /// `inherited` comes before each path.
    pub fn file_table(&mut self, inherited: &str) -> Result<FileTable> {
        let count = self.count()?;
        let (paths, bases) = self.strings(count, count)?;
        let fits = count * inherited.len() <= limits::METADATA_BYTES;
        ensure!(fits, "has more than {} bytes of paths", limits::METADATA_BYTES);
        let file = |(i, base): (usize, u64)| {
            let own = str::from_utf8(paths.get(i)).ok();
            let own = own.filter(|own| own.is_char_boundary(base as usize));
            let file = [inherited, own.ok_or_else(|| damaged!("has a malformed path"))?].concat();
            ensure!(path::is_inside(&file), "leads outside its folder, to {}", printable(&file));
            Ok((file.into(), inherited.len() + base as usize))
        };
        bases.into_iter().enumerate().map(file).collect::<Result<_, _>>().map(FileTable)
    }
}
