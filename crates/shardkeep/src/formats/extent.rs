//! Where the stored bytes of a value, or of a region of an array, are.

use std::ops::Range;
use std::sync::Arc;

use shardkeep_array::Region;

use crate::read::Coding;

/// Where a value is.
#[derive(Clone)]
pub(crate) struct Extent {
    pub file: Arc<str>,
    pub range: Range<u64>,
    /// Set if `range` is not of the file, but of these bytes that were decoded from it.
    pub content: Option<Arc<Vec<u8>>>,
}

impl Extent {
    pub fn length(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// The bytes of `part`, which counts from this extent's start.
    pub fn part(&self, part: Range<u64>) -> Self {
        Self { range: self.range.start + part.start..self.range.start + part.end, ..self.clone() }
    }
}

/// A region of an array and its stored bytes. The catalog makes a `Block` of it.
pub(crate) struct StoredRegion {
    pub region: Region,
    pub extent: Extent,
    pub coding: Coding,
}
