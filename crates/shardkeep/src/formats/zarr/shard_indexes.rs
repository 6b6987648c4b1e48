//! Fetches the indexes of many small zarr shards in a few requests, where they share a database's files.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use crate::folder::ReadFolder;
use crate::formats::extent::Extent;
use crate::runtime::map_in_parallel;
use crate::{Error, Result};

/// A request covers at most this much of a file, and all indexes together take no more than `HELD`.
const SPAN: u64 = 1 << 20;
const HELD: u64 = 4 << 20;

#[derive(Default)]
pub(crate) struct ShardIndexes(HashMap<FileRange, Vec<u8>>);

#[derive(Clone, PartialEq, Eq, Hash)]
struct FileRange {
    file: Arc<str>,
    range: Range<u64>,
}

impl ShardIndexes {
    /// Leaves out what is damaged. Whoever then reads it alone can say which chunk that is.
    pub fn fetch(
        files: &ReadFolder,
        places: impl Iterator<Item = Result<Option<Extent>>>,
        threads: usize,
    ) -> Result<Self> {
        let mut wanted = Vec::new();
        let mut held = 0u64;
        for place in places {
            let Some(Some(place)) = unless_damaged(place)? else { continue };
            held = held.saturating_add(place.length());
            if held > HELD {
                break;
            }
            let Extent { file, range, content } = place;
            wanted.extend(content.is_none().then_some(FileRange { file, range }));
        }
        wanted.sort_unstable_by(|a, b| (&a.file, a.range.start).cmp(&(&b.file, b.range.start)));
        let mut groups = Vec::new();
        let mut rest = &wanted[..];
        while let [FileRange { file, range: first }, others @ ..] = rest {
            let near = others
                .iter()
                .take_while(|next| next.file == *file && next.range.end - first.start <= SPAN);
            let (group, later) = rest.split_at(1 + near.count());
            groups.push(group);
            rest = later;
        }
        let found = map_in_parallel(&groups, threads, |group| {
            let file = &group[0].file;
            let start = group[0].range.start;
            let end = group.iter().fold(start, |end, place| end.max(place.range.end));
            let read = || files.read_range(file, &mut *files.open_needed(file)?, start..end);
            let Some(bytes) = unless_damaged(read())? else { return Ok(Vec::new()) };
            let part =
                |r: &Range<u64>| &bytes[(r.start - start) as usize..(r.end - start) as usize];
            Ok(group.iter().map(|place| (place.clone(), part(&place.range).to_vec())).collect())
        })?;
        Ok(Self(found.into_iter().flatten().collect()))
    }

    pub fn get(&self, Extent { file, range, content }: &Extent) -> Option<Vec<u8>> {
        let place = FileRange { file: Arc::clone(file), range: range.clone() };
        self.0.get(&place).filter(|_| content.is_none()).cloned()
    }
}

fn unless_damaged<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Corrupt(_)) => Ok(None),
        result => result.map(Some),
    }
}
