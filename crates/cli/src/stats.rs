//! The extremes of arrays, and how many of their elements are not finite.

use shardkeep::engine::store::sync::Mutex;
use shardkeep::engine::{Monitor, Part, ReadAs, Source, scan};
use shardkeep::{DType, Result};

use crate::numbers::{Decoder, Number, components, is_integer};

#[derive(Clone, Copy, Default)]
pub struct Stats {
    /// The least and the greatest finite element. Complex numbers have none.
    pub range: Option<(Number, Number)>,
    pub nan: usize,
    pub inf: usize,
}

impl Stats {
    fn of(decoder: &Decoder, dtype: DType, bytes: &[u8]) -> Self {
        if is_integer(dtype) {
            let values = decoder.integers(dtype, bytes);
            let range = values.iter().min().zip(values.iter().max());
            let range = range.map(|(&min, &max)| (Number::Integer(min), Number::Integer(max)));
            return Self { range, ..Self::default() };
        }
        let values = decoder.floats(dtype, bytes);
        let count = |is: fn(f64) -> bool| {
            values.chunks(components(dtype)).filter(|parts| parts.iter().any(|&x| is(x))).count()
        };
        let mut min = f64::INFINITY;
        let mut max = f64::NEG_INFINITY;
        let mut finite = 0;
        for &value in values.iter().filter(|value| value.is_finite()) {
            min = min.min(value);
            max = max.max(value);
            finite += 1;
        }
        let range =
            (finite > 0 && dtype.is_float()).then_some((Number::Float(min), Number::Float(max)));
        match finite == values.len() {
            true => Self { range, ..Self::default() },
            false => Self { range, nan: count(f64::is_nan), inf: count(f64::is_infinite) },
        }
    }

    fn add(&mut self, other: Self) {
        self.range = match (self.range, other.range) {
            (Some((a, b)), Some((c, d))) => {
                Some((if c < a { c } else { a }, if d > b { d } else { b }))
            }
            (one, other) => one.or(other),
        };
        self.nan += other.nan;
        self.inf += other.inf;
    }
}

/// Reads `arrays` of `source`, and returns the figures of each.
pub fn gather(
    source: &Source,
    arrays: &[usize],
    memory_limit: Option<usize>,
    monitor: &Monitor,
) -> Result<Vec<Stats>> {
    let info = |leaf: usize| &source.contents().arrays[arrays[leaf]];
    let whole = |leaf| Part {
        leaf,
        region: info(leaf).region(),
        arrays: [ReadAs { array: arrays[leaf], dtype: info(leaf).dtype }],
    };
    let parts: Vec<_> = (0..arrays.len()).map(whole).collect();
    let decoder = Decoder::new((0..arrays.len()).map(|leaf| info(leaf).dtype));
    let all = Mutex::new(vec![Stats::default(); arrays.len()]);
    scan([source], &parts, memory_limit, monitor, |leaf, [bytes]| {
        let stats = Stats::of(&decoder, info(leaf).dtype, bytes);
        all.lock()[leaf].add(stats);
    })?;
    Ok(all.into_inner())
}
