//! The product of a tall and a wide matrix, added to sums in float64 a few rows at a time.

use multiversion::multiversion;
use multiversion::target::target_cfg_f;

/// Rows and columns of the product that are summed in registers together.
const ROWS: usize = 4;
const COLUMNS: usize = 16;

/// A matrix with a line for each row or column of a product, and an element for each unit of rank.
pub struct Lines {
    pub elements: Vec<f64>,
    /// Whether the rank is the first axis of `elements`, and not the last.
    pub is_rank_first: bool,
}

/// Two factors, in the order in which their product needs their elements.
pub struct LowRank {
    rank: usize,
    width: usize,
    left: Vec<[f64; ROWS]>,
    right: Vec<[f64; COLUMNS]>,
}

impl Lines {
    /// For each `N` lines, and then each unit of rank, their elements. Zeros pad the last ones.
    fn interleave<const N: usize>(&self, rank: usize) -> Vec<[f64; N]> {
        let count = self.elements.len() / rank;
        let (line_stride, unit_stride) = if self.is_rank_first { (1, count) } else { (rank, 1) };
        let mut groups = vec![[0.0; N]; count.div_ceil(N) * rank];
        for line in 0..count {
            for (unit, group) in groups[line / N * rank..][..rank].iter_mut().enumerate() {
                group[line % N] = self.elements[line * line_stride + unit * unit_stride];
            }
        }
        groups
    }
}

impl LowRank {
    /// The first row of each call of [`add_rows`](Self::add_rows) is a multiple of this.
    pub const ROW_MULTIPLE: usize = 2 * ROWS;

    /// `rank` is not 0.
    pub fn new(rows: &Lines, columns: &Lines, rank: usize) -> Self {
        let width = columns.elements.len() / rank;
        Self { rank, width, left: rows.interleave(rank), right: columns.interleave(rank) }
    }

    /// Adds `factor` times the product's rows from `first` on, as many as `sums` has.
    pub fn add_rows(&self, first: usize, factor: f64, sums: &mut [f64]) {
        add_rows(self, first, factor, sums);
    }
}

#[multiversion(targets("x86_64+avx512f+fma", "x86_64+avx2+fma"))]
fn add_rows(product: &LowRank, first: usize, factor: f64, sums: &mut [f64]) {
    let has_wide_registers = target_cfg_f!(target_feature = "avx512f");
    let can_fuse = target_cfg_f!(any(target_feature = "fma", target_arch = "aarch64"));
    if has_wide_registers {
        add_tiles::<COLUMNS, true>(product, first, factor, sums);
    } else if can_fuse {
        add_tiles::<{ COLUMNS / 2 }, true>(product, first, factor, sums);
    } else {
        add_tiles::<{ COLUMNS / 4 }, false>(product, first, factor, sums);
    }
}

/// Products of float32 numbers are exact in float64, so fusing changes no bit of the result.
#[inline(always)]
fn add_tiles<const N: usize, const IS_FUSED: bool>(
    product: &LowRank,
    first: usize,
    factor: f64,
    sums: &mut [f64],
) {
    let LowRank { rank, width, .. } = *product;
    let height = sums.len() / width;
    for column in (0..width).step_by(N) {
        let right = &product.right[column / COLUMNS * rank..][..rank];
        let within = column % COLUMNS / N;
        for row in (0..height).step_by(ROWS) {
            let left = &product.left[(first + row) / ROWS * rank..][..rank];
            let mut tile = [[0.0; N]; ROWS];
            for (left, right) in left.iter().zip(right) {
                let right = right.as_chunks::<N>().0[within];
                for i in 0..ROWS {
                    for j in 0..N {
                        tile[i][j] = match IS_FUSED {
                            true => left[i].mul_add(right[j], tile[i][j]),
                            false => left[i] * right[j] + tile[i][j],
                        };
                    }
                }
            }
            for (row, dots) in (row..height).zip(tile) {
                let rest = &mut sums[row * width..][column..width];
                match rest.first_chunk_mut::<N>() {
                    Some(whole) => add_scaled(whole, &dots, factor),
                    None => add_scaled(rest, &dots, factor),
                }
            }
        }
    }
}

#[inline(always)]
fn add_scaled(sums: &mut [f64], dots: &[f64], factor: f64) {
    for (sum, dot) in sums.iter_mut().zip(dots) {
        *sum += factor * dot;
    }
}
