//! A zip archive of `.npy` files.

use std::io::BufReader;

use super::{EncodedArray, Header, Span, elements_bytes, truncated};
use crate::error::{Result, ensure};
use crate::zarr::{Encoding, Inflater, ZipMember};
use crate::zip::{Archive, Member};
use crate::{ArrayInfo, FormatError, printable};

const SUFFIX: &str = ".npy";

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

impl Archive<'_> {
    /// Reads the header of the `.npy` file that a member should be.
    pub fn content(&self, member: &Member) -> Result<Content> {
        let unreadable = |shape, why| Ok(Content::Unreadable(ArrayInfo::unreadable(shape, why)));
        let Some(compression) = member.compression else {
            let why = "is encrypted, or compressed with another method than deflate";
            return unreadable(Default::default(), why.into());
        };
        if !member.is_array() {
            return unreadable(Default::default(), "is not a NumPy array".into());
        }
        let range = self.range(member)?;
        let span = Span { file: self.file(), range: range.clone() };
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
        let fits = size == member.size();
        ensure!(fits, "has a member {} of another size than its array", printable(member.name()));
        Ok(Content::Array(Box::new(EncodedArray { metadata, range })))
    }
}
