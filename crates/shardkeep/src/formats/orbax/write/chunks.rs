//! The shape of an array's chunks. They form one regular grid, which must not cross a shard's edge.

use shardkeep_array::Dims;

use crate::formats::native::write::{SHORTEST_ROW, TILE_BYTES};

/// The primary gathers the place of every chunk, so chunks grow to keep their number near this.
const MOST_CHUNKS: u64 = 1 << 17;
const LARGEST: usize = 64 << 20;
/// An axis is left whole if a cut would make chunks this many times smaller than their limit.
/// That happens to a length without small factors.
const MOST_UNDERSHOOT: usize = 64;

/// How large a chunk may be.
#[derive(Clone, Copy)]
pub(super) struct ChunkLimit<'a> {
    pub bytes: usize,
    /// The user's bound, which holds however small the chunks get for it.
    pub strict_bytes: Option<usize>,
    /// Axes to cut before the others.
    pub first_axes: &'a [usize],
}

/// The usual limit in a checkpoint of `total` bytes.
pub(super) fn usual_bytes(total: u64) -> usize {
    ((total / MOST_CHUNKS) as usize).next_power_of_two().clamp(TILE_BYTES, LARGEST)
}

/// Cuts the longest axis until a chunk fits. Near-cubes keep a load along any axis from reading much
/// that it does not want.
pub(super) fn chunk_shape(
    shape: &[usize],
    shard: &[usize],
    item_size: usize,
    limit: ChunkLimit<'_>,
) -> Dims {
    let mut chunk: Dims = shard.iter().map(|&length| length.max(1)).collect();
    loop {
        let bytes = chunk.iter().product::<usize>() * item_size;
        let must_shrink = limit.strict_bytes.is_some_and(|most| bytes > most);
        if bytes <= limit.bytes && !must_shrink {
            return chunk;
        }
        let cut = |axis: usize| {
            let length = chunk[axis];
            let is_sharded = shard[axis] < shape[axis];
            (axis, if is_sharded { length / smallest_factor(length) } else { length.div_ceil(2) })
        };
        let is_useful = |&(axis, length): &(usize, usize)| {
            must_shrink || bytes / chunk[axis] * length >= limit.bytes / MOST_UNDERSHOOT
        };
        let rank = |&(axis, length): &(usize, usize)| {
            let keeps_rows = axis + 1 < chunk.len() || length * item_size >= SHORTEST_ROW;
            (limit.first_axes.contains(&axis), keeps_rows, chunk[axis])
        };
        let axes = (0..chunk.len()).rev().filter(|&axis| chunk[axis] > 1);
        match axes.map(cut).filter(is_useful).max_by_key(rank) {
            Some((axis, length)) => chunk[axis] = length,
            None => return chunk,
        }
    }
}

fn smallest_factor(number: usize) -> usize {
    (2..=number.isqrt()).find(|&factor| number.is_multiple_of(factor)).unwrap_or(number)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chunks(shape: &[usize], shard: &[usize], strict_bytes: Option<usize>) -> Vec<usize> {
        let limit = ChunkLimit { bytes: TILE_BYTES, strict_bytes, first_axes: &[] };
        chunk_shape(shape, shard, 4, limit).to_vec()
    }

    #[test]
    fn chunks_divide_the_axes_that_are_sharded() {
        assert_eq!(chunks(&[4096, 4096], &[4096, 4096], None), [512, 512]);
        assert_eq!(chunks(&[3750, 500], &[1875, 500], None), [125, 500]);
        assert_eq!(chunks(&[1_000_003], &[1_000_003], None), [250_001]);
    }

    #[test]
    fn a_prime_length_is_cut_only_for_the_users_bound() {
        assert_eq!(chunks(&[2_000_006], &[1_000_003], None), [1_000_003]);
        assert_eq!(chunks(&[2_000_006], &[1_000_003], Some(64)), [1]);
        assert_eq!(chunks(&[], &[], Some(1)), [0; 0]);
    }

    #[test]
    fn chunks_grow_with_the_checkpoint() {
        assert_eq!(
            [0, 1 << 37, 1 << 40, 1 << 50].map(|total| usual_bytes(total) >> 20),
            [1, 1, 8, 64]
        );
    }
}
