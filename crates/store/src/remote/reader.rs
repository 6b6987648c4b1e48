//! An object that is open for reading.

use std::io::{self, ErrorKind};
use std::ops::Range;

use bytes::Bytes;
use shardkeep_array::Buffer;

use super::download::{ObjectVersion, ranged};
use super::object::Object;
use super::process::wait;
use crate::Reader;

/// Opening fetches this much, which is all of most files that describe a checkpoint.
const FIRST_BYTES: u64 = 64 << 10;

#[derive(Clone)]
pub(super) struct RemoteReader {
    version: ObjectVersion,
    size: u64,
    first: Bytes,
}

impl RemoteReader {
    pub fn open(object: Object) -> io::Result<Self> {
        Self::open_for_start(object, FIRST_BYTES)
    }

    pub fn open_for_start(object: Object, length: u64) -> io::Result<Self> {
        let (first, meta) = match object.get(&ranged(0..length.max(FIRST_BYTES))) {
            // An empty object has no range.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                (Bytes::new(), object.head()?)
            }
            result => result?,
        };
        Ok(Self { size: meta.size, version: ObjectVersion::known(object, meta), first })
    }

    /// What it takes to read a large object again without opening it. A small one is best opened anew.
    pub fn for_later(&self) -> Option<Self> {
        (self.size > FIRST_BYTES).then(|| Self { first: Bytes::new(), ..self.clone() })
    }
}

impl Reader for RemoteReader {
    fn size(&self) -> u64 {
        self.size
    }

    fn fetch(&mut self, range: Range<u64>, scratch: &mut Buffer) -> io::Result<Range<usize>> {
        if range.end > self.size {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let out = scratch.reserve((range.end - range.start) as usize)?;
        let known = self.first.get(range.start as usize..).unwrap_or_default();
        let (head, rest) = out.split_at_mut(known.len().min(out.len()));
        head.copy_from_slice(&known[..head.len()]);
        if !rest.is_empty() {
            let mut filled = 0;
            let accept = |bytes: &[u8]| {
                rest[filled..][..bytes.len()].copy_from_slice(bytes);
                filled += bytes.len();
            };
            wait(self.version.transfer(range.start + head.len() as u64..range.end, accept))?;
        }
        Ok(0..out.len())
    }
}
