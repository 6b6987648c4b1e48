//! Reads ranges of an object, and picks up a broken transfer where it ended.

use std::io::{self, ErrorKind};
use std::ops::Range;

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::{GetOptions, ObjectMeta};
use shardkeep_array::Buffer;

use super::object::Object;
use super::process::wait;
use crate::Reader;

/// Opening fetches this much, which is all of most files that describe a checkpoint.
const FIRST_BYTES: u64 = 64 << 10;

#[derive(Clone)]
pub(super) struct RemoteReader {
    object: Object,
    meta: ObjectMeta,
    first: Bytes,
}

fn ranged(range: Range<u64>) -> GetOptions {
    GetOptions { range: Some(range.into()), ..GetOptions::default() }
}

impl RemoteReader {
    pub fn open(object: Object) -> io::Result<Self> {
        let (first, meta) = match object.get(&ranged(0..FIRST_BYTES)) {
            // An empty object has no range.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                (Bytes::new(), object.head()?)
            }
            result => result?,
        };
        Ok(Self { object, meta, first })
    }

    /// What it takes to read a large object again without opening it. A small one is best opened anew.
    pub fn for_later(&self) -> Option<Self> {
        (self.meta.size > FIRST_BYTES).then(|| Self { first: Bytes::new(), ..self.clone() })
    }

    async fn download(&self, start: u64, out: &mut [u8]) -> io::Result<()> {
        let mut retries = self.object.bucket.retries();
        let mut filled = 0;
        let replaced = || {
            io::Error::new(ErrorKind::StaleNetworkFileHandle, "it was replaced while it was read")
        };
        while filled < out.len() {
            let before = filled;
            let range = start + filled as u64..start + out.len() as u64;
            let (room, count) = (&mut *out, &mut filled);
            let attempt = retries.attempt(|objects| async move {
                let found = objects.get_opts(&self.object.path, ranged(range)).await?;
                if (&found.meta.e_tag, found.meta.size) != (&self.meta.e_tag, self.meta.size) {
                    return Ok(false);
                }
                let mut body = found.into_stream();
                while let Some(bytes) = body.try_next().await? {
                    let length = bytes.len().min(room.len() - *count);
                    room[*count..][..length].copy_from_slice(&bytes[..length]);
                    *count += length;
                }
                Ok(true)
            });
            match attempt.await {
                Ok(Some(false)) => return Err(replaced()),
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Err(replaced()),
                Err(error) => return Err(error),
                Ok(_) if filled >= before + FIRST_BYTES as usize => retries.note_progress(),
                Ok(Some(true)) if filled < out.len() => {
                    retries.pause(io::Error::other("the reply was cut short")).await?;
                }
                Ok(_) => {}
            }
        }
        Ok(())
    }
}

impl Reader for RemoteReader {
    fn size(&self) -> u64 {
        self.meta.size
    }

    fn fetch(&mut self, range: Range<u64>, scratch: &mut Buffer) -> io::Result<Range<usize>> {
        if range.end > self.meta.size {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let out = scratch.reserve((range.end - range.start) as usize)?;
        let known = self.first.get(range.start as usize..).unwrap_or_default();
        let (head, rest) = out.split_at_mut(known.len().min(out.len()));
        head.copy_from_slice(&known[..head.len()]);
        if !rest.is_empty() {
            wait(self.download(range.start + head.len() as u64, rest))?;
        }
        Ok(0..out.len())
    }
}
