//! Arrays that a view leaves out because they should equal one that it shows, and the check that
//! they do. Each read checks just the regions that it has read.

use std::ops::Range;

use shardkeep_array::{Casting, Region, View};

use super::reading::Reading;
use super::source::Source;
use super::targets::Target;
use crate::runtime::Budget;
use crate::{Error, Result};

/// Bytes of a twin that are compared at a time, at most.
const LARGEST_PART: usize = 32 << 20;

impl Source {
    /// Fails unless the twins of `targets`, which have been filled, would give the same bits.
    pub(crate) fn check_twins(
        &self,
        targets: &[Target<'_>],
        casting: Casting,
        reading: &Reading<'_>,
    ) -> Result<()> {
        for target in targets {
            for twin in self.twins.get(&target.array).into_iter().flatten() {
                if !self.has_same_bits(target, twin.array, casting, reading)? {
                    return Err(Error::mismatch(format!("{}: {}", self.place, twin.complaint)));
                }
            }
        }
        Ok(())
    }

    fn has_same_bits(
        &self,
        target: &Target<'_>,
        twin: usize,
        casting: Casting,
        reading: &Reading<'_>,
    ) -> Result<bool> {
        let arrays = &self.contents().arrays;
        let Some(filled) = target.region.intersect(&arrays[target.array].region()) else {
            return Ok(true);
        };
        let stack_axes = arrays[twin].shape.len() - filled.shape().len();
        let whole = arrays[twin].region();
        let wanted = Region::new(whole.ranges().take(stack_axes).chain(filled.ranges()));
        // A quarter each for the two parts, and half for the read.
        let Reading { budget, monitor, pool } = reading;
        let dtype = target.dtype;
        let most = (budget.memory / 4).min(LARGEST_PART) / dtype.size();
        let budget = Budget { memory: budget.memory.div_ceil(2), ..*budget };
        let reading = Reading { budget, monitor, pool: pool.clone() };
        let edges = self.edges(twin);
        let held = View::contiguous(target.region.clone(), dtype);
        let mut ours = Vec::new();
        let mut theirs = Vec::new();
        let mut parts = vec![wanted];
        while let Some(region) = parts.pop() {
            if region.is_empty() {
                continue;
            }
            if region.len() > most.max(1) {
                parts.extend(halves(&region, &edges));
                continue;
            }
            let part = Region::new(region.ranges().skip(stack_axes));
            ours.resize(part.len() * dtype.size(), 0);
            held.gather(target.bytes, &part, &mut ours);
            theirs.resize(region.len() * dtype.size(), 0);
            self.read(
                vec![Target { array: twin, region, dtype, bytes: &mut theirs }],
                casting,
                &reading,
            )?;
            if theirs.chunks(ours.len()).any(|copy| copy != ours) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Cuts a region of several elements in two, the later half first: between blocks if it can.
fn halves(region: &Region, edges: &[Vec<usize>]) -> [Region; 2] {
    let inner_edges = |axis: usize, range: Range<usize>| {
        let before = |index| edges[axis].partition_point(|&edge| edge < index);
        &edges[axis][before(range.start + 1)..before(range.end)]
    };
    let axes = region.ranges().enumerate();
    let (axis, range) = axes
        .max_by_key(|(axis, range)| (inner_edges(*axis, range.clone()).len(), range.len()))
        .unwrap_or_default();
    let inner = inner_edges(axis, range.clone());
    let cut = inner.get(inner.len() / 2).copied().unwrap_or(range.start + range.len() / 2);
    [cut..range.end, range.start..cut].map(|half| region.with_range(axis, half))
}
