//! Fetches the indexes of many small zarr shards in a few requests, where they share a database's files.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use crate::formats::ocdbt::keys::Extent;
use crate::runtime::{Files, map_in_parallel};
use crate::{Error, Result};

/// A request covers at most this much of a file, and all indexes together take no more than `HELD`.
const SPAN: u64 = 1 << 20;
const HELD: u64 = 4 << 20;

#[derive(Default)]
pub(crate) struct ShardIndexes(HashMap<(Arc<str>, Range<u64>), Vec<u8>>);

impl ShardIndexes {
    /// Leaves out what is damaged. Whoever then reads it alone can say which chunk that is.
    pub fn fetch(
        files: &Files,
        places: impl Iterator<Item = Result<Option<Extent>>>,
        threads: usize,
    ) -> Result<Self> {
        let (mut wanted, mut held) = (Vec::new(), 0u64);
        for place in places {
            let Some(Some(place)) = unless_damaged(place)? else { continue };
            held = held.saturating_add(place.length());
            if held > HELD {
                break;
            }
            wanted.extend(place.content.is_none().then_some((place.file, place.range)));
        }
        wanted.sort_unstable_by(|a, b| (&a.0, a.1.start).cmp(&(&b.0, b.1.start)));
        let (mut groups, mut rest) = (Vec::new(), &wanted[..]);
        while let [(file, first), others @ ..] = rest {
            let near = others.iter().take_while(|(f, r)| f == file && r.end - first.start <= SPAN);
            let (group, later) = rest.split_at(1 + near.count());
            groups.push(group);
            rest = later;
        }
        let found = map_in_parallel(&groups, threads, |group| {
            let (file, start) = (&group[0].0, group[0].1.start);
            let end = group.iter().fold(start, |end, (_, range)| end.max(range.end));
            let read = || files.read_range(file, &mut *files.open_needed(file)?, start..end);
            let Some(bytes) = unless_damaged(read())? else { return Ok(Vec::new()) };
            let part =
                |r: &Range<u64>| &bytes[(r.start - start) as usize..(r.end - start) as usize];
            Ok(group.iter().map(|place| (place.clone(), part(&place.1).to_vec())).collect())
        })?;
        Ok(Self(found.into_iter().flatten().collect()))
    }

    pub fn get(&self, Extent { file, range, content }: &Extent) -> Option<Vec<u8>> {
        self.0.get(&(Arc::clone(file), range.clone())).filter(|_| content.is_none()).cloned()
    }
}

fn unless_damaged<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Corrupt(_)) => Ok(None),
        result => result.map(Some),
    }
}
