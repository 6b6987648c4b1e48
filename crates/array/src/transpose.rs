//! Copies a box of elements between any two memory orders, a cache-sized tile at a time.
//!
//! The axes that are contiguous in the source are taken together as the *columns* of a matrix, and
//! those that are contiguous in the target as its *rows*. Tables of offsets stand for the several
//! axes of each, so short axes, such as the pairs of a rotary embedding, cost nothing extra. Squares
//! of the matrix are then turned over in vector registers.
#![allow(unsafe_code)]

use std::cmp::Reverse;
use std::ptr;

use smallvec::SmallVec;

use crate::strided::{Runs, Strides, row_major};
use crate::{Dims, byte_size};

/// Bytes in a vector register.
const VECTOR: usize = 16;
/// A tile is a cache line wide in the source, so that each line is fetched once.
const TILE_WIDTH: usize = 64;
/// Rows in a tile: few enough to stay in the first cache, and enough to write whole lines.
const TILE_HEIGHT: usize = 128;
/// A side of the matrix takes in no further axes once it is this long.
const LONG_SIDE: usize = 64;

/// An axis of the box, with its strides in bytes.
#[derive(Clone, Copy)]
struct Axis {
    length: usize,
    from: usize,
    to: usize,
}

type Axes = SmallVec<[Axis; 6]>;

/// Fills `target` with a box that is not empty, and whose `strides` in `source` count bytes.
pub fn copy_to_row_major(
    source: &[u8],
    shape: &[usize],
    strides: &[usize],
    item_size: usize,
    target: &mut [u8],
) {
    assert_eq!(byte_size(shape, item_size), Some(target.len()));
    let from: Strides = strides.iter().map(|&stride| stride as isize).collect();
    let to = row_major(shape, item_size);
    // SAFETY: `target` is a row-major array of this shape, and is borrowed exclusively.
    unsafe { copy_box(source, target.as_mut_ptr(), shape, [&from, &to], item_size) }
}

/// Copies a box that is not empty. `strides` are those of the source and of the target.
///
/// # Safety
///
/// Every element of the box, from `target` on, must be memory that only this call uses.
pub(crate) unsafe fn copy_box(
    source: &[u8],
    target: *mut u8,
    shape: &[usize],
    strides: [&[isize]; 2],
    item_size: usize,
) {
    assert!(strides.iter().all(|side| side.len() == shape.len() && side.iter().all(|&s| s >= 0)));
    let axis = |i: usize| Axis {
        length: shape[i],
        from: strides[0][i] as usize,
        to: strides[1][i] as usize,
    };
    let mut axes: Axes = (0..shape.len()).map(axis).filter(|axis| axis.length != 1).collect();
    let span = axes.iter().try_fold(item_size, |span, axis| {
        axis.length.checked_sub(1)?.checked_mul(axis.from)?.checked_add(span)
    });
    assert!(span.is_some_and(|span| span <= source.len()), "a box is outside its source");

    axes.sort_unstable_by_key(|axis| Reverse(axis.to));
    let mut run = item_size;
    while let Some(axis) = axes.last().filter(|axis| axis.from == run && axis.to == run) {
        run *= axis.length;
        axes.pop();
    }
    let source = source.as_ptr();
    // SAFETY: each call touches just the elements of the box. Those of the source were checked
    // above, and the caller vouches for those of the target.
    unsafe {
        match run {
            1 => transpose::<1, 16>(source, target, axes),
            2 => transpose::<2, 8>(source, target, axes),
            4 => transpose::<4, 4>(source, target, axes),
            8 => transpose::<8, 2>(source, target, axes),
            _ => for_each_position(&axes, |from, to| {
                ptr::copy_nonoverlapping(source.add(from), target.add(to), run);
            }),
        }
    }
}

fn for_each_position(axes: &[Axis], visit: impl FnMut(usize, usize)) {
    let shape: Dims = axes.iter().map(|axis| axis.length).collect();
    let from: Strides = axes.iter().map(|axis| axis.from as isize).collect();
    let to: Strides = axes.iter().map(|axis| axis.to as isize).collect();
    Runs::new(&shape, 0, [&from, &to]).for_each([0, 0], visit);
}

/// Element `(r, c)` goes from `rows[r] + c * size` in the source to `columns[c] + r * size`.
struct Matrix {
    rows: Vec<usize>,
    columns: Vec<usize>,
}

impl Matrix {
    /// Takes its axes out of `axes`. The shorter side chooses first, since both may want an axis.
    fn take(axes: &mut Axes, size: usize) -> Self {
        let (mut rows, mut columns) = (vec![0], vec![0]);
        let longer = |side: &[usize], length: usize, stride: usize| -> Vec<usize> {
            (0..length).flat_map(|i| side.iter().map(move |at| at + i * stride)).collect()
        };
        loop {
            let next = |side: &[usize], stride: fn(&Axis) -> usize| {
                let found = axes.iter().position(|axis| stride(axis) == side.len() * size);
                found.filter(|_| side.len() < LONG_SIDE)
            };
            match (next(&rows, |axis| axis.to), next(&columns, |axis| axis.from)) {
                (Some(i), other) if other.is_none() || rows.len() <= columns.len() => {
                    let axis = axes.remove(i);
                    rows = longer(&rows, axis.length, axis.from);
                }
                (_, Some(i)) => {
                    let axis = axes.remove(i);
                    columns = longer(&columns, axis.length, axis.to);
                }
                _ => return Self { rows, columns },
            }
        }
    }
}

/// For elements of `SIZE` bytes, of which a vector has `LANES`.
///
/// # Safety
///
/// The box that `axes` describe must be valid to read from `source`, and to write from `target`.
unsafe fn transpose<const SIZE: usize, const LANES: usize>(
    source: *const u8,
    target: *mut u8,
    mut axes: Axes,
) {
    let Matrix { rows, columns } = Matrix::take(&mut axes, SIZE);
    for_each_position(&axes, |from, to| {
        for (across, columns) in columns.chunks(TILE_WIDTH / SIZE).enumerate() {
            for (down, rows) in rows.chunks(TILE_HEIGHT).enumerate() {
                // SAFETY: this tile is a part of the box.
                unsafe {
                    let source = source.add(from + across * TILE_WIDTH);
                    let target = target.add(to + down * TILE_HEIGHT * SIZE);
                    transpose_tile::<SIZE, LANES>(source, target, rows, columns);
                }
            }
        }
    });
}

/// # Safety
///
/// Every element of the [`Matrix`] of these rows and columns must be valid to read and to write.
#[inline(always)]
unsafe fn transpose_tile<const SIZE: usize, const LANES: usize>(
    source: *const u8,
    target: *mut u8,
    rows: &[usize],
    columns: &[usize],
) {
    let (row_groups, column_groups) = (rows.as_chunks::<LANES>().0, columns.as_chunks::<LANES>().0);
    for (across, columns) in column_groups.iter().enumerate() {
        for (down, rows) in row_groups.iter().enumerate() {
            // SAFETY: a vector is `LANES` neighbours in a row, and then in a column.
            unsafe {
                let load = |i: usize| source.add(rows[i] + across * VECTOR).cast::<Vector>().read();
                let square = turn_over::<SIZE, LANES>(std::array::from_fn(load));
                for (column, vector) in columns.iter().zip(square) {
                    target.add(column + down * VECTOR).cast::<Vector>().write(vector);
                }
            }
        }
    }
    for (c, column) in columns.iter().enumerate() {
        let done = if c < column_groups.len() * LANES { row_groups.len() * LANES } else { 0 };
        for (r, row) in rows.iter().enumerate().skip(done) {
            // SAFETY: this is one element of the matrix.
            unsafe {
                let (from, to) = (source.add(row + c * SIZE), target.add(column + r * SIZE));
                ptr::copy_nonoverlapping(from, to, SIZE);
            }
        }
    }
}

type Vector = [u8; VECTOR];

/// Each round shuffles the upper half of the square into the lower, as with a pack of cards. That
/// moves one bit of an element's row number into its column number, and one back.
#[inline(always)]
fn turn_over<const SIZE: usize, const LANES: usize>(
    mut square: [Vector; LANES],
) -> [Vector; LANES] {
    for _ in 0..LANES.ilog2() {
        let before = square;
        for i in 0..LANES / 2 {
            [square[2 * i], square[2 * i + 1]] =
                interleave::<SIZE>(before[i], before[i + LANES / 2]);
        }
    }
    square
}

/// The elements of `a` and `b` in turn.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn interleave<const SIZE: usize>(a: Vector, b: Vector) -> [Vector; 2] {
    use std::arch::x86_64::*;
    use std::mem::transmute;
    // SAFETY: every x86-64 processor has SSE2, and any 16 bytes are a valid register.
    unsafe {
        let [a, b] = transmute::<[Vector; 2], [__m128i; 2]>([a, b]);
        transmute::<[__m128i; 2], [Vector; 2]>(match SIZE {
            1 => [_mm_unpacklo_epi8(a, b), _mm_unpackhi_epi8(a, b)],
            2 => [_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)],
            4 => [_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)],
            _ => [_mm_unpacklo_epi64(a, b), _mm_unpackhi_epi64(a, b)],
        })
    }
}

#[cfg(not(target_arch = "x86_64"))]
use interleave_portably as interleave;

#[cfg(any(test, not(target_arch = "x86_64")))]
#[inline(always)]
fn interleave_portably<const SIZE: usize>(a: Vector, b: Vector) -> [Vector; 2] {
    let byte = |at: usize| [a, b][at / SIZE % 2][at / (2 * SIZE) * SIZE + at % SIZE];
    [std::array::from_fn(byte), std::array::from_fn(|at| byte(VECTOR + at))]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{DType, Region, View};

    #[test]
    fn the_portable_shuffle_is_the_processors() {
        let [a, b] = [0, 16].map(|first| std::array::from_fn(|i| first + i as u8));
        assert_eq!(interleave::<1>(a, b), interleave_portably::<1>(a, b));
        assert_eq!(interleave::<2>(a, b), interleave_portably::<2>(a, b));
        assert_eq!(interleave::<4>(a, b), interleave_portably::<4>(a, b));
        assert_eq!(interleave::<8>(a, b), interleave_portably::<8>(a, b));
    }

    proptest! {
        #[test]
        fn any_permutation_agrees_with_a_plain_gather(
            axes in prop::collection::vec((prop::sample::select(&[1, 2, 3, 8, 19, 133][..]), 0..9), 0..5),
            dtype in prop::sample::select(
                &[DType::UInt8, DType::UInt16, DType::UInt32, DType::UInt64, DType::Complex128][..]
            ),
        ) {
            let stored: Vec<usize> = axes.iter().map(|axis| axis.0).collect();
            let size = stored.iter().product::<usize>() * dtype.size();
            prop_assume!(size < 1 << 20);
            let mut order: Vec<_> = (0..axes.len()).collect();
            order.sort_by_key(|&i| axes[i].1);
            let shape: Vec<_> = order.iter().map(|&i| stored[i]).collect();
            let from: Vec<_> = order.iter().map(|&i| row_major(&stored, dtype.size())[i]).collect();
            let source: Vec<_> = (0..size).map(|i| (i.wrapping_mul(0x9e37_79b9) >> 11) as u8).collect();

            let whole = Region::whole(&shape);
            let mut expected = vec![0; size];
            let mut copied = vec![0; size];
            View::strided(whole.clone(), dtype, &from, false).gather(&source, &whole, &mut expected);
            let to = row_major(&shape, dtype.size());
            // SAFETY: `copied` is a row-major array of this shape.
            unsafe { copy_box(&source, copied.as_mut_ptr(), &shape, [&from, &to], dtype.size()) };
            prop_assert!(copied == expected);
        }
    }
}
