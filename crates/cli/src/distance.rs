//! How far apart pairs of arrays are. What has equal hashes on both sides is not read.

use std::collections::HashMap;

use shardkeep::engine::store::sync::Mutex;
use shardkeep::engine::{Monitor, Part, ReadAs, Source, scan};
use shardkeep::{DType, Region, Result};

use crate::numbers::{Decoder, Number, components, is_integer};

#[derive(Clone, Copy, Default)]
pub struct Distance {
    /// Elements with other bits or, between two dtypes, with other values.
    pub differing: usize,
    /// It is NaN if only one side has a NaN somewhere.
    pub largest: Option<Number>,
}

impl Distance {
    pub fn between(decoder: &Decoder, dtypes: [DType; 2], bytes: [&[u8]; 2]) -> Self {
        let is_one_dtype = dtypes[0] == dtypes[1];
        let mut distance = Self::default();
        if is_one_dtype && bytes[0] == bytes[1] {
            return distance;
        }
        if dtypes.into_iter().all(is_integer) {
            let [a, b] = [0, 1].map(|side| decoder.integers(dtypes[side], bytes[side]));
            let gaps = a.iter().zip(b).map(|(a, b)| (a - b).abs()).filter(|&gap| gap > 0);
            gaps.for_each(|gap| distance.count(1, Number::Integer(gap)));
            return distance;
        }
        let [a, b] = [0, 1].map(|side| decoder.floats(dtypes[side], bytes[side]));
        let elements = a.chunks(components(dtypes[0])).zip(b.chunks(components(dtypes[1])));
        let bits = bytes[0].chunks(dtypes[0].size()).zip(bytes[1].chunks(dtypes[1].size()));
        for ((a, b), bits) in elements.zip(bits) {
            let gap = match (a, b) {
                (&[a], &[b]) => gap(a, b),
                _ => {
                    gap(a[0], b[0]).hypot(gap(*a.get(1).unwrap_or(&0.0), *b.get(1).unwrap_or(&0.0)))
                }
            };
            if gap != 0.0 || (is_one_dtype && bits.0 != bits.1) {
                distance.count(1, Number::Float(gap));
            }
        }
        distance
    }

    fn count(&mut self, elements: usize, gap: Number) {
        self.differing += elements;
        let is_nan = matches!(gap, Number::Float(gap) if gap.is_nan());
        if is_nan || self.largest.is_none_or(|largest| gap > largest) {
            self.largest = Some(gap);
        }
    }
}

fn gap(a: f64, b: f64) -> f64 {
    if a == b || (a.is_nan() && b.is_nan()) { 0.0 } else { (a - b).abs() }
}

/// The distance within each of `pairs`, which are arrays of one shape in the two `sources`.
pub fn measure(
    sources: [&Source; 2],
    pairs: &[[usize; 2]],
    memory_limit: Option<usize>,
    monitor: &Monitor,
) -> Result<Vec<Distance>> {
    let dtypes =
        |leaf: usize| [0, 1].map(|side| sources[side].contents().arrays[pairs[leaf][side]].dtype);
    let mut parts = Vec::new();
    for (leaf, &pair) in pairs.iter().enumerate() {
        let arrays = [0, 1].map(|side| ReadAs { array: pair[side], dtype: dtypes(leaf)[side] });
        parts.extend(in_doubt(sources, pair)?.into_iter().map(|region| Part {
            leaf,
            region,
            arrays,
        }));
    }
    let decoder = Decoder::new((0..pairs.len()).flat_map(dtypes));
    let all = Mutex::new(vec![Distance::default(); pairs.len()]);
    scan(sources, &parts, memory_limit, monitor, |leaf, bytes| {
        let Distance { differing, largest } = Distance::between(&decoder, dtypes(leaf), bytes);
        if let Some(gap) = largest {
            all.lock()[leaf].count(differing, gap);
        }
    })?;
    Ok(all.into_inner())
}

/// The regions of a pair that no hashes show to be equal.
fn in_doubt([a, b]: [&Source; 2], pair: [usize; 2]) -> Result<Vec<Region>> {
    let (info, other) = (&a.contents().arrays[pair[0]], &b.contents().arrays[pair[1]]);
    let mut ours = if info.dtype == other.dtype { a.hashes(pair[0])? } else { Vec::new() };
    let count = ours.len();
    if count > 0 {
        let theirs: HashMap<_, _> = b.hashes(pair[1])?.into_iter().collect();
        ours.retain(|(region, hash)| theirs.get(region) != Some(hash));
    }
    Ok(match ours.len() == count {
        true => vec![info.region()],
        false => ours.into_iter().map(|(region, _)| region).collect(),
    })
}
