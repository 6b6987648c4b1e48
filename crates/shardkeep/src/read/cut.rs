//! Cuts an array into parts that fit in memory, where the source has a block's edge if possible.

use shardkeep_array::Region;

/// For each axis, ascending indices.
pub(crate) type Edges = [Vec<usize>];

/// Elements in a part.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    pub usual: usize,
    /// A part grows up to this so that a block of the source is not decoded twice.
    pub most: usize,
}

/// Parts that follow one another in row-major order.
pub(crate) fn in_order(whole: &Region, source: &Edges, sizes: Sizes) -> Vec<Region> {
    let mut parts = Vec::from_iter(Some(whole.clone()).filter(|whole| !whole.is_empty()));
    for (axis, edges) in source.iter().enumerate() {
        // Only a part that is one index thick so far stays contiguous when it is cut.
        let is_thin = |part: &Region| part.shape()[..axis].iter().all(|&n| n == 1);
        let usual = |part: &Region| if is_thin(part) { sizes.usual } else { usize::MAX };
        parts = parts.iter().flat_map(|part| split(part, axis, Some(edges), usual(part))).collect();
        parts = parts.iter().flat_map(|part| split(part, axis, None, sizes.most)).collect();
    }
    parts
}

/// Boxes in any order, cut only at the `allowed` edges if there are such.
pub(crate) fn in_boxes(
    whole: &Region,
    source: &Edges,
    allowed: Option<&Edges>,
    sizes: Sizes,
) -> Vec<Region> {
    let mut parts = Vec::from_iter(Some(whole.clone()).filter(|whole| !whole.is_empty()));
    let allowed = |axis: usize| allowed.map(|edges| &edges[axis][..]);
    for (axis, edges) in source.iter().enumerate() {
        let mut both = edges.clone();
        both.retain(|edge| allowed(axis).is_none_or(|all| all.binary_search(edge).is_ok()));
        parts = parts.iter().flat_map(|part| split(part, axis, Some(&both), sizes.usual)).collect();
    }
    for axis in 0..source.len() {
        parts =
            parts.iter().flat_map(|part| split(part, axis, allowed(axis), sizes.most)).collect();
    }
    parts
}

/// Cuts along one axis into parts of up to `size` elements, or else as little over as `edges` allow.
fn split(region: &Region, axis: usize, edges: Option<&[usize]>, size: usize) -> Vec<Region> {
    let (mut start, length) = (region.start()[axis], region.shape()[axis]);
    let end = start + length;
    let step = (size / (region.len() / length)).clamp(1, length);
    let mut parts = Vec::new();
    while start < end {
        let stop = match edges {
            Some(edges) if start + step < end => {
                let past = edges.partition_point(|&edge| edge <= start + step);
                let within = edges[..past].last().filter(|&&edge| edge > start);
                within.or(edges.get(past)).map_or(end, |&edge| edge.min(end))
            }
            _ => end.min(start + step),
        };
        parts.push(region.with_range(axis, start..stop));
        start = stop;
    }
    parts
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The row-major positions of the elements of `part`.
    fn positions(part: &Region, shape: &[usize]) -> Vec<usize> {
        part.ranges().zip(shape).fold(vec![0], |outer, (range, &n)| {
            outer.iter().flat_map(|at| range.clone().map(move |i| at * n + i)).collect()
        })
    }

    fn every(steps: impl Iterator<Item = (usize, usize)>) -> Vec<Vec<usize>> {
        steps.map(|(n, step)| (0..n).step_by(step).collect()).collect()
    }

    proptest! {
        #[test]
        fn parts_cover_the_array_once_and_fit(
            axes in prop::collection::vec((0..9usize, 1..9usize, 1..4usize), 0..4),
            usual in 1..60usize,
            spare in 0..60usize,
        ) {
            let shape: Vec<_> = axes.iter().map(|axis| axis.0).collect();
            let whole = Region::whole(&shape);
            let sizes = Sizes { usual, most: usual + spare };
            let source = every(axes.iter().map(|axis| (axis.0, axis.1)));
            let allowed = every(axes.iter().map(|axis| (axis.0, axis.2)));
            let covered = |parts: &[Region]| -> Vec<_> {
                parts.iter().flat_map(|part| positions(part, &shape)).collect()
            };

            let parts = in_order(&whole, &source, sizes);
            prop_assert_eq!(covered(&parts), Vec::from_iter(0..whole.len()));
            prop_assert!(parts.iter().all(|part| part.len() <= sizes.most));

            let parts = in_boxes(&whole, &source, Some(&allowed), sizes);
            let mut found = covered(&parts);
            found.sort_unstable();
            prop_assert_eq!(found, Vec::from_iter(0..whole.len()));
            let unit: usize = axes.iter().map(|axis| axis.2).product();
            for part in parts {
                prop_assert!(part.len() <= sizes.most.max(unit));
                prop_assert!(part.start().iter().zip(&allowed).all(|(at, all)| all.contains(at)));
            }
        }
    }

    #[test]
    fn a_block_that_fits_is_not_cut() {
        let source = [vec![0], vec![0, 4]];
        let sizes = Sizes { usual: 8, most: 40 };
        let parts = in_boxes(&Region::whole(&[10, 8]), &source, None, sizes);
        assert_eq!(parts, [Region::new([0..10, 0..4]), Region::new([0..10, 4..8])]);
    }
}
