//! Finds, among many items that each have a region of one array, those that overlap a block.

use std::ops::Range;

use shardkeep_array::Region;

/// Up to this many items are quicker to look through than to index.
const FEW: usize = 16;

/// An item of a [`RegionIndex`].
pub(super) trait HasRegion {
    fn region(&self) -> &Region;
}

/// A tree of bounding boxes: each group of items is halved along the axis on which they spread most.
pub(super) struct RegionIndex<T> {
    items: Vec<T>,
    /// Parents first. There are none if the items are few.
    groups: Vec<Group>,
}

struct Group {
    bounds: Region,
    items: Range<usize>,
    /// The position of the next group that is not within this one.
    next: usize,
}

impl<T: HasRegion> RegionIndex<T> {
    pub fn new(items: Vec<T>) -> Self {
        let mut index = Self { items, groups: Vec::new() };
        if index.items.len() > FEW {
            index.add_group(0..index.items.len());
        }
        index
    }

    pub fn all(&self) -> &[T] {
        &self.items
    }

    /// The items whose regions share an element with `region`.
    pub fn overlapping(&self, region: &Region) -> impl Iterator<Item = &T> {
        let unindexed = if self.groups.is_empty() { &self.items[..] } else { &[] };
        let mut at = 0;
        let nearby = std::iter::from_fn(move || {
            loop {
                let group = self.groups.get(at)?;
                if !group.bounds.overlaps(region) {
                    at = group.next;
                    continue;
                }
                at += 1;
                let has_no_halves = at == group.next;
                if has_no_halves {
                    return Some(&self.items[group.items.clone()]);
                }
            }
        });
        unindexed.iter().chain(nearby.flatten()).filter(|item| item.region().overlaps(region))
    }

    fn add_group(&mut self, range: Range<usize>) {
        let items = &mut self.items[range.clone()];
        let Some(bounds) = Region::around(items.iter().map(T::region)) else { return };
        let spread = |axis: &usize| bounds.shape()[*axis] / items[0].region().shape()[*axis].max(1);
        let widest = (0..bounds.shape().len()).max_by_key(spread);
        let position = self.groups.len();
        self.groups.push(Group { bounds, items: range.clone(), next: position + 1 });
        if let Some(axis) = widest.filter(|_| items.len() > FEW) {
            let half = items.len() / 2;
            items.select_nth_unstable_by_key(half, |item| item.region().start()[axis]);
            self.add_group(range.start..range.start + half);
            self.add_group(range.start + half..range.end);
            self.groups[position].next = self.groups.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    impl HasRegion for (usize, Region) {
        fn region(&self) -> &Region {
            &self.1
        }
    }

    fn regions() -> impl Strategy<Value = Region> {
        let axes = prop::array::uniform2((0..40usize, 0..9usize));
        axes.prop_map(|axes| Region::new(axes.map(|(start, length)| start..start + length)))
    }

    proptest! {
        #[test]
        fn it_finds_what_a_look_at_every_item_finds(
            all in prop::collection::vec(regions(), 0..200), block in regions()
        ) {
            let expected: Vec<_> = (0..all.len()).filter(|&i| all[i].overlaps(&block)).collect();
            let index = RegionIndex::new(all.into_iter().enumerate().collect());
            let mut found: Vec<_> = index.overlapping(&block).map(|item| item.0).collect();
            found.sort_unstable();
            prop_assert_eq!(found, expected);
        }
    }
}
