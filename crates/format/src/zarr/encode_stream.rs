//! Compresses a chunk as a stream, so that one of any size needs little memory.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind, Write};

use flate2::write::{GzEncoder, ZlibEncoder};
use zstd_safe::zstd_sys::ZSTD_EndDirective;
use zstd_safe::{CCtx, CParameter, InBuffer, OutBuffer, ParamSwitch, ResetDirective};

use super::raw_frame::{RawFrame, mostly_repeats};
use super::{Compression, Effort};

/// Bytes on which zstd's match search is tried, in a chunk of at least eight times as many.
const SAMPLE: usize = 16 << 10;
const BLOSC_HEADER: usize = 16;

/// It holds scratch memory, so each thread keeps one.
#[derive(Default)]
pub(super) struct Deflater {
    zstd: Option<CCtx<'static>>,
    frame: Vec<u8>,
}

impl Deflater {
    /// Compresses into `out` the `size` bytes that `fill` writes.
    pub fn run(
        &mut self,
        (compression, effort): (Compression, &Effort),
        size: usize,
        out: &mut dyn Write,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<()> {
        let level = flate2::Compression::new(u32::try_from(effort.level).unwrap_or(6).min(9));
        match compression {
            Compression::None => fill(out),
            Compression::Zstd { checksum } => {
                let context = match &mut self.zstd {
                    Some(context) => context,
                    slot => slot.insert(CCtx::try_create().ok_or(ErrorKind::OutOfMemory)?),
                };
                self.frame.resize(CCtx::out_size(), 0);
                let unstarted = Some((effort.level, checksum, size));
                let may_be_raw = effort.favours_speed;
                let frame = &mut self.frame;
                let mut stream = Zstd { context, frame, out, unstarted, may_be_raw, raw: None };
                fill(&mut stream)?;
                stream.pump(&[], ZSTD_EndDirective::ZSTD_e_end)
            }
            Compression::Gzip => {
                let mut stream = GzEncoder::new(out, level);
                fill(&mut stream).and_then(|()| stream.try_finish())
            }
            Compression::Zlib => {
                let mut stream = ZlibEncoder::new(out, level);
                fill(&mut stream).and_then(|()| stream.try_finish())
            }
            Compression::Deflate => Err(io::Error::other("no zarr codec is bare deflate")),
            Compression::Blosc => {
                let mut whole = Vec::with_capacity(size);
                fill(&mut whole)?;
                out.write_all(&blosc(&whole, effort)?)
            }
        }
    }
}

struct Zstd<'a> {
    context: &'a mut CCtx<'static>,
    frame: &'a mut [u8],
    out: &'a mut dyn Write,
    /// The level, the checksum and the size, until the first bytes come.
    unstarted: Option<(i32, bool, usize)>,
    may_be_raw: bool,
    /// Set if the first bytes were not worth compressing.
    raw: Option<RawFrame>,
}

impl Zstd<'_> {
    fn configure(&mut self, level: i32, searches: bool) -> Result<(), usize> {
        self.context.reset(ResetDirective::SessionAndParameters)?;
        self.context.set_parameter(CParameter::CompressionLevel(level))?;
        if !searches {
            self.context.set_parameter(CParameter::TargetLength(zstd_safe::BLOCKSIZE_MAX))?;
            self.context.set_parameter(CParameter::LiteralCompressionMode(ParamSwitch::Enable))?;
            self.context.set_parameter(CParameter::WindowLog(zstd_safe::BLOCKSIZELOG_MAX))?;
        }
        Ok(())
    }

    /// Weights have no repeats, and the search for them is most of level 1's time. So it is left
    /// out where a sample of `first` shrinks by under 2% more with it.
    fn start(
        &mut self,
        (level, checksum, size): (i32, bool, usize),
        first: &[u8],
    ) -> Result<(), usize> {
        let mut searches = true;
        if level == 1 && size >= 8 * SAMPLE && first.len() >= SAMPLE {
            let sample = &first[(first.len() - SAMPLE) / 2..][..SAMPLE];
            let mut length = |searches| {
                self.configure(level, searches)?;
                self.context.compress2(self.frame, sample)
            };
            searches = length(true)? + SAMPLE / 50 < length(false)?;
        }
        self.configure(level, searches)?;
        self.context.set_parameter(CParameter::ChecksumFlag(checksum))?;
        self.context.set_pledged_src_size(Some(size as u64)).map(drop)
    }

    fn pump(&mut self, bytes: &[u8], directive: ZSTD_EndDirective) -> io::Result<()> {
        let failure = |code| io::Error::other(zstd_safe::get_error_name(code));
        match self.unstarted.take() {
            Some((_, checksum, size)) if self.may_be_raw && size > 0 && !mostly_repeats(bytes) => {
                self.raw = Some(RawFrame::begin(size, checksum, self.out)?);
            }
            Some(settings) => self.start(settings, bytes).map_err(failure)?,
            None => {}
        }
        if let Some(raw) = &mut self.raw {
            return raw.write(bytes, self.out);
        }
        let mut input = InBuffer::around(bytes);
        loop {
            let mut output = OutBuffer::around(&mut *self.frame);
            let left = self.context.compress_stream2(&mut output, &mut input, directive);
            let left = left.map_err(failure)?;
            self.out.write_all(output.as_slice())?;
            let is_ending = directive == ZSTD_EndDirective::ZSTD_e_end;
            if input.pos() == bytes.len() && (left == 0 || !is_ending) {
                return Ok(());
            }
        }
    }
}

impl Write for Zstd<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.pump(bytes, ZSTD_EndDirective::ZSTD_e_continue).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Blosc has no streams: a chunk is compressed whole.
fn blosc(bytes: &[u8], effort: &Effort) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; bytes.len() + BLOSC_HEADER];
    // SAFETY: both buffers have the sizes that are passed, and the name ends with a zero.
    let made = unsafe {
        blosc_src::blosc_compress_ctx(
            effort.level.clamp(0, 9),
            effort.blosc_shuffle,
            effort.blosc_item_size,
            bytes.len(),
            bytes.as_ptr().cast(),
            frame.as_mut_ptr().cast(),
            frame.len(),
            effort.blosc_codec.as_ptr(),
            effort.blosc_block_size,
            1,
        )
    };
    let made = usize::try_from(made).ok().filter(|&made| made > 0);
    frame.truncate(made.ok_or_else(|| io::Error::other("blosc takes no chunk of 2 GiB or more"))?);
    Ok(frame)
}
