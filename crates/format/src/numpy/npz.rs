//! A zip archive of `.npy` files.

use std::collections::HashSet;
use std::io::BufReader;

use rawzip::{CompressionMethod, ZipArchive, ZipArchiveEntryWayfinder, ZipLocator};

use super::{EncodedArray, Header, ReaderAt, Span, elements_bytes, truncated};
use crate::error::{Result, damaged, ensure};
use crate::zarr::{Compression, Encoding, Inflater, ZipMember};
use crate::{ArrayInfo, FormatError, limits, printable};

const SUFFIX: &str = ".npy";
/// Holds the longest record of a zip archive's directory.
const BUFFER_BYTES: usize = 256 << 10;

/// A file in the archive's directory.
#[derive(Debug)]
pub struct Member {
    path: String,
    place: ZipArchiveEntryWayfinder,
    /// `None` if it is encrypted, or compressed as NumPy never does.
    compression: Option<Compression>,
    crc32: u32,
}

impl Member {
    /// As `numpy.load` names it.
    pub fn name(&self) -> &str {
        self.path.strip_suffix(SUFFIX).unwrap_or(&self.path)
    }

    pub fn is_array(&self) -> bool {
        self.path.ends_with(SUFFIX)
    }
}

/// What a member turns out to be.
#[derive(Debug)]
pub enum Content {
    Array(Box<EncodedArray>),
    Unreadable(ArrayInfo),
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

    pub fn members(&self) -> Result<Vec<Member>> {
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
        match members.iter().find(|member| !names.insert(member.name())) {
            Some(twice) => Err(damaged!("has two members called {}", printable(twice.name()))),
            None => Ok(members),
        }
    }

    /// Reads the header of a member.
    pub fn content(&self, member: &Member) -> Result<Content> {
        let unreadable = |shape, why| Ok(Content::Unreadable(ArrayInfo::unreadable(shape, why)));
        let Some(compression) = member.compression else {
            let why = "is encrypted, or compressed with another method than deflate";
            return unreadable(Default::default(), why.into());
        };
        if !member.is_array() {
            return unreadable(Default::default(), "is not a NumPy array".into());
        }
        let entry = self.zip.get_entry(member.place).map_err(malformed)?;
        let (start, end) = entry.compressed_data_range();
        ensure!(end <= self.size, "has a member that reaches past its end");
        let span = Span { file: *self.zip.get_ref(), range: start..end };
        let stored = BufReader::with_capacity(1024, span);
        let mut inflater = Inflater::default();
        let header = Header::decode(inflater.open(compression, stored, 0).map_err(truncated)?)?;
        let zip_member = Some(ZipMember { header_bytes: header.length, crc32: member.crc32 });
        let metadata =
            match header.metadata(Encoding { compression, zip_member, ..Default::default() }) {
                Err(FormatError::Unsupported(why)) => return unreadable(header.shape, why),
                result => result?,
            };
        let size = header.length as u64 + elements_bytes(&metadata);
        let fits = size == member.place.uncompressed_size_hint();
        ensure!(fits, "has a member {} of another size than its array", printable(member.name()));
        Ok(Content::Array(Box::new(EncodedArray { metadata, range: start..end })))
    }
}

fn malformed(error: rawzip::Error) -> FormatError {
    damaged!("is a damaged zip archive: {}", printable(&error.to_string()))
}
