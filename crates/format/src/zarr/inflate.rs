//! Decompresses a chunk as a stream, so that one of any size needs little memory.
#![allow(unsafe_code)]

use std::io::{self, BufRead, Cursor, ErrorKind, Read};

use crc_fast::{CrcAlgorithm, Digest};
use flate2::CrcReader;
use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use shardkeep_array::Buffer;
use zstd_safe::{DCtx, InBuffer, OutBuffer, ResetDirective};

use super::{Compression, Encoding, ZipMember};

/// It holds scratch memory, so each thread keeps one.
#[derive(Default)]
pub struct Inflater {
    zstd: Option<DCtx<'static>>,
}

impl Inflater {
    /// Lets `consume` read the `size` bytes of a chunk that is stored in `length`, then checks that
    /// the chunk ends there, and any checksum that it has.
    pub fn chunk(
        &mut self,
        encoding: &Encoding,
        stored: impl BufRead,
        length: u64,
        size: usize,
        consume: impl FnOnce(&mut dyn Read) -> io::Result<()>,
    ) -> io::Result<()> {
        let invalid = |why| Err(io::Error::new(ErrorKind::InvalidData, why));
        let trailer = if encoding.crc32c { 4 } else { 0 };
        let length = length.checked_sub(trailer).ok_or(ErrorKind::UnexpectedEof)?;
        let digest = encoding.crc32c.then(|| Digest::new(CrcAlgorithm::Crc32Iscsi));
        let mut stored = Summed { inner: stored.take(length), digest };
        let mut stream = self.open(encoding.compression, &mut stored, size)?;
        match encoding.zip_member {
            None => consume(&mut *stream)?,
            Some(ZipMember { header_bytes, crc32 }) => {
                let mut summed = CrcReader::new(&mut *stream);
                summed.read_exact(&mut vec![0; header_bytes])?;
                consume(&mut summed)?;
                if summed.crc().sum() != crc32 {
                    return invalid("it fails its checksum");
                }
            }
        }
        if stream.read(&mut [0])? > 0 {
            return invalid("it holds more than its elements");
        }
        drop(stream);
        let mut rest = stored.inner.into_inner();
        let mut sum = [0; 4];
        rest.read_exact(&mut sum[..trailer as usize])?;
        match stored.digest {
            Some(digest) if digest.finalize() != u64::from(u32::from_le_bytes(sum)) => {
                invalid("it fails its checksum")
            }
            _ => Ok(()),
        }
    }

    /// The `size` bytes that `stored` should decompress to. The stream's own checksum, if it has
    /// one, is checked by reading on to its end.
    pub(crate) fn open<'a>(
        &'a mut self,
        compression: Compression,
        stored: impl BufRead + 'a,
        size: usize,
    ) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match compression {
            Compression::None => Box::new(stored),
            Compression::Zstd { .. } => {
                let context = match &mut self.zstd {
                    Some(context) => context,
                    slot => slot.insert(DCtx::try_create().ok_or(ErrorKind::OutOfMemory)?),
                };
                context.reset(ResetDirective::SessionOnly).map_err(zstd_error)?;
                Box::new(Zstd { context, stored, unread: Some(size), is_between_frames: false })
            }
            Compression::Gzip => Box::new(MultiGzDecoder::new(stored)),
            Compression::Zlib => Box::new(ZlibDecoder::new(stored)),
            Compression::Deflate => Box::new(DeflateDecoder::new(stored)),
            Compression::Blosc => Box::new(Cursor::new(blosc(stored, size)?)),
        })
    }
}

/// Keeps a checksum of the bytes that are consumed.
struct Summed<R> {
    inner: R,
    digest: Option<Digest>,
}

impl<R: BufRead> BufRead for Summed<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.inner.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        if let Some(digest) = self.digest.as_mut().filter(|_| count > 0)
            && let Ok(bytes) = self.inner.fill_buf()
        {
            digest.update(&bytes[..count]);
        }
        self.inner.consume(count);
    }
}

impl<R: BufRead> Read for Summed<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(out).inspect(|&count| self.consume(count))
    }
}

struct Zstd<'a, R> {
    context: &'a mut DCtx<'static>,
    stored: R,
    /// The size of the chunk, until the first read.
    unread: Option<usize>,
    is_between_frames: bool,
}

impl<R: BufRead> Zstd<'_, R> {
    /// Decodes the first frame straight into `out` if all of it is at hand, which saves the copy from
    /// zstd's window. Otherwise it consumes nothing, and leaves any damage for the stream to name.
    fn read_frame(&mut self, out: &mut [u8]) -> io::Result<Option<usize>> {
        let stored = self.stored.fill_buf()?;
        let Ok(length) = zstd_safe::find_frame_compressed_size(stored) else { return Ok(None) };
        let Ok(produced @ 1..) = self.context.decompress(out, &stored[..length]) else {
            self.context.reset(ResetDirective::SessionOnly).map_err(zstd_error)?;
            return Ok(None);
        };
        self.stored.consume(length);
        self.is_between_frames = true;
        Ok(Some(produced))
    }
}

impl<R: BufRead> Read for Zstd<'_, R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.unread.take() == Some(out.len())
            && let Some(produced) = self.read_frame(out)?
        {
            return Ok(produced);
        }
        loop {
            let stored = self.stored.fill_buf()?;
            if out.is_empty() || (stored.is_empty() && self.is_between_frames) {
                return Ok(0);
            }
            let (mut input, mut output) = (InBuffer::around(stored), OutBuffer::around(&mut *out));
            let left = self.context.decompress_stream(&mut output, &mut input);
            self.is_between_frames = left.map_err(zstd_error)? == 0;
            let consumed = input.pos();
            let produced = output.pos();
            let is_dry = stored.is_empty();
            self.stored.consume(consumed);
            if produced > 0 {
                return Ok(produced);
            } else if is_dry && !self.is_between_frames {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
    }
}

fn zstd_error(code: usize) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, zstd_safe::get_error_name(code))
}

/// Blosc has no streams: a chunk is decompressed whole.
fn blosc(stored: impl Read, size: usize) -> io::Result<Buffer> {
    let invalid = || io::Error::new(ErrorKind::InvalidData, "not a blosc frame of its size");
    let mut frame = Vec::new();
    let mut declared = 0;
    stored.take(i32::MAX as u64).read_to_end(&mut frame)?;
    let source = frame.as_ptr().cast();
    // SAFETY: it reads no more than the length that it is given.
    let status = unsafe { blosc_src::blosc_cbuffer_validate(source, frame.len(), &mut declared) };
    if status != 0 || declared != size {
        return Err(invalid());
    }
    let mut out = Buffer::paged(size)?;
    // SAFETY: a validated frame may be decompressed, and `out` has the size that is passed.
    let made = unsafe { blosc_src::blosc_decompress_ctx(source, out.as_mut_ptr().cast(), size, 1) };
    if usize::try_from(made) == Ok(size) { Ok(out) } else { Err(invalid()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A frame for each part, decoded by reads of `step` bytes.
    fn inflate(parts: &[&[u8]], step: usize) -> io::Result<Vec<u8>> {
        let mut stored = Vec::new();
        for part in parts {
            let mut frame = Vec::with_capacity(100);
            zstd_safe::compress(&mut frame, part, 1).map_err(zstd_error)?;
            stored.extend(frame);
        }
        let mut inflater = Inflater::default();
        let mut out = vec![0; 6];
        let mut stream = inflater.open(Compression::Zstd { checksum: false }, &stored[..], 6)?;
        out.chunks_mut(step).try_for_each(|part| stream.read_exact(part))?;
        stream.read_to_end(&mut out).map(|_| out)
    }

    #[test]
    fn a_chunk_that_is_read_at_once_decodes_as_it_does_in_parts() {
        for step in [1, 6] {
            for parts in
                [&[&b"abcdef"[..]][..], &[b"ab", b"cdef"], &[b"", b"abcdef"], &[b"abcdefg"]]
            {
                assert_eq!(inflate(parts, step).unwrap(), parts.concat());
            }
            assert_eq!(inflate(&[b"abc"], step).unwrap_err().kind(), ErrorKind::UnexpectedEof);
        }
    }
}
