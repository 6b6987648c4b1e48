//! A zstd frame whose blocks are not compressed (RFC 8878), and so cost no more than a copy.
//!
//! A chunk that is not worth compressing is stored as one. So an array's codecs can be fixed before
//! its data is seen.

use std::hash::Hasher;
use std::io::{self, Write};

use twox_hash::XxHash64;

const MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
/// A size of eight bytes follows the window.
const DESCRIPTOR: u8 = 0xc0;
/// With this bit in the descriptor, the low half of the contents' XXH64 ends the frame.
const HAS_CHECKSUM: u8 = 0x04;
/// A window of one block.
const WINDOW: u8 = 7 << 3;
const BLOCK: usize = 128 << 10;
/// How many places [`mostly_repeats`] looks at.
const PROBES: usize = 256;

/// Whether a sample of `bytes` is more than half the same as what lies eight bytes on. Zeros, masks
/// and small integers are, and trained weights are not.
pub(super) fn mostly_repeats(bytes: &[u8]) -> bool {
    let (words, _) = bytes.as_chunks::<8>();
    let (mut same, mut seen) = (0, 0);
    for pair in words.windows(2).step_by((words.len() / PROBES) | 1) {
        same += pair[0].iter().zip(&pair[1]).filter(|(a, b)| a == b).count();
        seen += 8;
    }
    2 * same > seen
}

/// A frame that has begun.
pub(super) struct RawFrame {
    left: usize,
    checksum: Option<XxHash64>,
}

impl RawFrame {
    /// The frame takes exactly `size` bytes, which is not zero.
    pub fn begin(size: usize, has_checksum: bool, out: &mut dyn Write) -> io::Result<Self> {
        let descriptor = if has_checksum { DESCRIPTOR | HAS_CHECKSUM } else { DESCRIPTOR };
        out.write_all(&[&MAGIC[..], &[descriptor, WINDOW], &(size as u64).to_le_bytes()].concat())?;
        Ok(Self { left: size, checksum: has_checksum.then(XxHash64::default) })
    }

    pub fn write(&mut self, bytes: &[u8], out: &mut dyn Write) -> io::Result<()> {
        for block in bytes.chunks(BLOCK) {
            self.left = self.left.checked_sub(block.len()).ok_or(io::ErrorKind::InvalidInput)?;
            let header = (block.len() as u32) << 3 | u32::from(self.left == 0);
            out.write_all(&header.to_le_bytes()[..3])?;
            out.write_all(block)?;
            if let Some(checksum) = &mut self.checksum {
                checksum.write(block);
                if self.left == 0 {
                    out.write_all(&checksum.finish().to_le_bytes()[..4])?;
                }
            }
        }
        Ok(())
    }
}
