//! The regions of a shard that one process writes, so that it need not fetch the rest from a device.

use shardkeep_array::Region;

use super::Plan;

impl Plan {
    /// A few regions that hold just the tiles of a shard that this process must feed.
    pub fn own_regions(&self, spec: usize, shard: usize) -> Vec<Region> {
        let Some(array) = self.position(spec) else { return Vec::new() };
        let tiles = self.tiles(array, &self.manifest.tiling(array).shard(shard));
        merge(tiles.into_iter().map(|tile| tile.region).collect())
    }
}

/// Joins cells of a grid, given in row-major order: first into rows, then into planes, and so on.
fn merge(mut regions: Vec<Region>) -> Vec<Region> {
    let rank = regions.first().map_or(0, |region| region.shape().len());
    for axis in (0..rank).rev() {
        regions.dedup_by(|next, last| joined(last, next, axis).map(|both| *last = both).is_some());
    }
    regions
}

/// The union of two regions, if `next` continues `last` along `axis`.
fn joined(last: &Region, next: &Region, axis: usize) -> Option<Region> {
    let pairs = || last.ranges().zip(next.ranges());
    let fits =
        pairs().enumerate().all(|(i, (a, b))| if i == axis { a.end == b.start } else { a == b });
    fits.then(|| Region::new(pairs().map(|(a, b)| a.start..b.end)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_run_of_tiles_becomes_a_few_regions_with_the_same_elements() {
        let cell = |n: usize| Region::new([n / 12, n / 4 % 3, n % 4].map(|i| 2 * i..2 * i + 2));
        for first in 0..36 {
            for end in first..=36 {
                let regions = merge((first..end).map(cell).collect());
                assert!(regions.len() <= 5, "{regions:?}");
                for n in 0..36 {
                    let covering = regions.iter().filter(|region| region.contains(&cell(n)));
                    assert_eq!(covering.count(), usize::from((first..end).contains(&n)));
                }
            }
        }
        assert_eq!(merge((0..36).map(cell).collect()), [Region::whole(&[6, 6, 8])]);
    }
}
