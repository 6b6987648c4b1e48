//! The NaNs and infinities in the leaves of an open checkpoint.

use std::collections::{HashMap, HashSet};

use shardkeep_array::count_nonfinite;
use shardkeep_format::native::NonfiniteLeaf;
use shardkeep_format::{ListedLeaf, list_leaves};
use shardkeep_store::sync::Mutex;

use crate::Result;
use crate::formats::conversion::{Part, ReadAs, scan};
use crate::read::Source;
use crate::runtime::Monitor;

impl Source {
    /// What the save counted in each of `leaves`, or `None` where it did not count.
    pub fn nonfinite_counts(&self, leaves: &[ListedLeaf<'_>]) -> Vec<Option<u64>> {
        let Some(counted) = &self.contents().notes.nonfinite else {
            return vec![None; leaves.len()];
        };
        let by_array: HashMap<_, _> =
            counted.iter().filter_map(|leaf| Some((leaf.array?, leaf.count))).collect();
        let count = |leaf: &ListedLeaf<'_>| match leaf.array {
            Some((array, _)) if self.composite(array).is_some() => None,
            Some((array, _)) => Some(by_array.get(&array).copied().unwrap_or(0)),
            None => Some(NonfiniteLeaf::count_in_value(leaf.node)),
        };
        leaves.iter().map(count).collect()
    }

    /// Those of `names` that are leaves without a NaN or an infinity. It reads them only if the
    /// save did not count.
    pub fn find_finite(&self, names: &HashSet<String>, monitor: &Monitor) -> Result<Vec<String>> {
        let contents = self.contents();
        let mut leaves = list_leaves(&contents.tree, &contents.arrays);
        leaves.retain(|leaf| names.contains(&leaf.name) && leaf.unreadable().is_none());
        let counts = match self.nonfinite_counts(&leaves).into_iter().collect() {
            Some(counts) => counts,
            None => self.count_by_reading(&leaves, monitor)?,
        };
        let finite = leaves.into_iter().zip(counts).filter(|&(_, count)| count == 0);
        Ok(finite.map(|(leaf, _)| leaf.name).collect())
    }

    fn count_by_reading(&self, leaves: &[ListedLeaf<'_>], monitor: &Monitor) -> Result<Vec<u64>> {
        let whole = |(leaf, listed): (usize, &ListedLeaf<'_>)| {
            let (array, info) = listed.numbers()?;
            Some(Part {
                leaf,
                region: info.region(),
                arrays: [ReadAs { array, dtype: info.dtype }],
            })
        };
        let parts: Vec<_> = leaves.iter().enumerate().filter_map(whole).collect();
        let in_values = leaves.iter().map(|leaf| NonfiniteLeaf::count_in_value(leaf.node));
        let counts = Mutex::new(Vec::from_iter(in_values));
        scan([self], &parts, None, monitor, |leaf, [bytes]| {
            if let Some((_, info)) = leaves[leaf].numbers() {
                let count = count_nonfinite(info.dtype, bytes);
                counts.lock()[leaf] += count;
            }
        })?;
        Ok(counts.into_inner())
    }
}
