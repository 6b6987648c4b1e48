//! An array that lies in its file with any strides, and the checksum that its slabs share.

use std::collections::HashMap;

use crc32fast::Hasher;
use shardkeep_array::Region;
use shardkeep_format::strided::Layout;
use shardkeep_store::sync::Mutex;

#[derive(Debug)]
pub(crate) struct Strided {
    pub layout: Layout,
    checksum: Option<Checksum>,
}

/// One CRC-32 for all slabs. They are read in any order, by many threads and perhaps by several
/// reads, so each adds its share, and the sum is checked once none is lacking.
struct Checksum {
    expected: u32,
    slabs: usize,
    seen: Mutex<Shares>,
}

#[derive(Default)]
struct Shares {
    /// By the end of the slab's bytes.
    each: HashMap<u64, u32>,
    sum: u32,
}

impl std::fmt::Debug for Checksum {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:08x}", self.expected)
    }
}

impl Strided {
    /// `crc32` is that of the layout's span. It is of use only if the slabs add up to that.
    pub fn new(layout: Layout, crc32: Option<u32>) -> Self {
        let checksum = crc32.filter(|_| layout.is_dense()).map(|expected| Checksum {
            expected,
            slabs: layout.slabs().count(),
            seen: Mutex::default(),
        });
        Self { layout, checksum }
    }

    pub fn has_checksum(&self) -> bool {
        self.checksum.is_some()
    }

    /// Takes note of a slab's `stored` bytes. False if all slabs have now been seen, and some slab
    /// is damaged.
    pub(super) fn check<'a>(&self, slab: &Region, stored: impl Iterator<Item = &'a [u8]>) -> bool {
        let Some(checksum) = &self.checksum else { return true };
        let end = self.layout.range(slab).end;
        let mut hasher = Hasher::new();
        stored.for_each(|run| hasher.update(run));
        // A CRC is linear. That of the whole is the XOR of those of its parts, each of which is
        // first shifted past the bytes that follow it.
        hasher.combine(&Hasher::new_with_initial_len(0, self.layout.span() - end));
        let share = hasher.finalize();
        let mut seen = checksum.seen.lock();
        let earlier = seen.each.insert(end, share);
        seen.sum ^= share ^ earlier.unwrap_or(0);
        seen.each.len() < checksum.slabs || seen.sum == checksum.expected
    }
}
