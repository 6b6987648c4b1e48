//! The directory of a zip archive, which NumPy's `.npz` files and PyTorch's files are.

use std::collections::HashSet;
use std::ops::Range;

use rawzip::{CompressionMethod, ReaderAt, ZipArchive, ZipArchiveEntryWayfinder, ZipLocator};

use crate::error::{Result, damaged, ensure};
use crate::zarr::Compression;
use crate::{FormatError, limits, printable};

/// Holds the longest record of a zip archive's directory.
const BUFFER_BYTES: usize = 256 << 10;

/// A file in the archive's directory.
#[derive(Clone, Debug)]
pub struct Member {
    pub(crate) path: String,
    place: ZipArchiveEntryWayfinder,
    /// `None` if it is encrypted, or compressed with another method than deflate.
    pub(crate) compression: Option<Compression>,
    pub(crate) crc32: u32,
}

impl Member {
    /// Its bytes, once they are decompressed.
    pub(crate) fn size(&self) -> u64 {
        self.place.uncompressed_size_hint()
    }
}

pub struct Archive<'a> {
    zip: ZipArchive<&'a dyn ReaderAt>,
    size: u64,
}

impl<'a> Archive<'a> {
    pub fn open(file: &'a dyn ReaderAt, size: u64) -> Result<Self> {
        // The record that ends an archive is followed by a comment of up to 64 KiB.
        let locator = ZipLocator::new().max_search_space(65 << 10);
        let zip = locator.locate_in_reader(file, &mut vec![0; 4096], size);
        let zip =
            zip.map_err(|_| damaged!("is truncated: it does not end as a zip archive does"))?;
        Ok(Self { zip, size })
    }

    pub(crate) fn file(&self) -> &'a dyn ReaderAt {
        *self.zip.get_ref()
    }

    /// All members. No two may have the same `name`.
    pub fn members(&self, name: fn(&Member) -> &str) -> Result<Vec<Member>> {
        let mut buffer = vec![0; BUFFER_BYTES];
        let mut members = Vec::new();
        let mut count = 0;
        let mut entries = self.zip.entries(&mut buffer);
        let mut name_bytes = 0;
        while let Some(entry) = entries.next_entry().map_err(malformed)? {
            count += 1;
            let path = String::from_utf8(entry.file_path().as_bytes().into())
                .map_err(|_| damaged!("has a member whose name is not UTF-8"))?;
            name_bytes += path.len();
            ensure!(count <= limits::NODES, "has more than {} members", limits::NODES);
            let most = limits::NAME_BYTES;
            ensure!(name_bytes <= most, "has more than {most} bytes of names");
            let compression = match entry.compression_method() {
                _ if entry.flags().is_encrypted() => None,
                CompressionMethod::STORE => Some(Compression::None),
                CompressionMethod::DEFLATE => Some(Compression::Deflate),
                _ => None,
            };
            if !entry.is_dir() {
                let place = entry.wayfinder();
                members.push(Member { path, place, compression, crc32: entry.crc32() });
            }
        }
        // Without zip64, the count wraps.
        let is_whole = count as u16 == self.zip.entries_hint() as u16;
        ensure!(is_whole, "has a directory that lacks some of its members");
        let mut names = HashSet::new();
        match members.iter().find(|member| !names.insert(name(member))) {
            Some(twice) => Err(damaged!("has two members called {}", printable(name(twice)))),
            None => Ok(members),
        }
    }

    /// Where a member's stored bytes are. Only the header before them says that, so this reads it.
    pub(crate) fn range(&self, member: &Member) -> Result<Range<u64>> {
        let entry = self.zip.get_entry(member.place).map_err(malformed)?;
        let (start, end) = entry.compressed_data_range();
        ensure!(end <= self.size, "has a member that reaches past its end");
        Ok(start..end)
    }
}

fn malformed(error: rawzip::Error) -> FormatError {
    damaged!("is a damaged zip archive: {}", printable(&error.to_string()))
}
