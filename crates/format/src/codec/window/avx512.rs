//! The window codec in AVX-512. A bit plane is a mask register, and one instruction collects or
//! spreads the escapes.

use std::arch::x86_64::*;

use super::avx2::{load as load_half, store as store_half};
use super::groups::with_constants;
use super::{GROUP, Window, decode_groups, encode_groups};

pub(super) fn is_supported() -> bool {
    is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("avx512vbmi")
        && is_x86_feature_detected!("avx512vbmi2")
        && is_x86_feature_detected!("popcnt")
}

/// The indices of a permutation, as a register's bytes. `$index` is that of item `$i`.
macro_rules! indices {
    ($item_size:literal, |$i:ident| $index:expr) => {{
        let mut bytes = [0u8; 64];
        let mut $i = 0;
        while $i < 64 / $item_size {
            bytes[$i * $item_size] = $index as u8;
            $i += 1;
        }
        bytes
    }};
}

/// The low bytes of 32 words, and then their high bytes.
const SPLIT_BYTES: [u8; 64] = indices!(1, |i| i % 32 * 2 + i / 32);
/// A byte from each of two registers in turn.
const JOIN_BYTES: [u8; 64] = indices!(1, |i| i / 2 + i % 2 * 64);
/// The bottom or the top halves of the 32-bit words in two registers.
const BOTTOMS: [u8; 64] = indices!(2, |i| 2 * i);
const TOPS: [u8; 64] = indices!(2, |i| 2 * i + 1);
/// 16 bits from each of two registers in turn, from their starts or from their middles.
const JOIN_HALVES: [[u8; 64]; 2] =
    [indices!(2, |i| i / 2 + i % 2 * 32), indices!(2, |i| 16 + i / 2 + i % 2 * 32)];

#[target_feature(enable = "avx512bw,avx512vl,avx512vbmi,avx512vbmi2,popcnt")]
pub(super) fn encode(
    window: Window,
    words: &[u8],
    groups: &mut [u8],
    escapes: &mut [u8],
) -> Option<usize> {
    with_constants!(
        window,
        encode_groups(window, words, groups, escapes, |words, group, escapes| {
            // SAFETY: this function has the features.
            unsafe { encode_group(window, words, group, escapes) }
        })
    )
}

#[target_feature(enable = "avx512bw,avx512vl,avx512vbmi,avx512vbmi2,popcnt")]
pub(super) fn decode(window: Window, groups: &[u8], escapes: &[u8], words: &mut [u8]) -> usize {
    with_constants!(
        window,
        decode_groups(window, groups, escapes, words, |group, escapes, words| {
            // SAFETY: this function has the features.
            unsafe { decode_group(window, group, escapes, words) }
        })
    )
}

/// # Safety
///
/// [`is_supported`] must hold. The attribute that says so would forbid `inline(always)`.
#[inline(always)]
unsafe fn encode_group(
    window: Window,
    words: &[u8],
    group: &mut [u8],
    escapes: &mut [u8; GROUP],
) -> usize {
    // SAFETY: the caller has the features, and memory is reached only through slices.
    unsafe {
        let (uncoded, planes) = group.split_at_mut(window.uncoded_size());
        let tops = if window.width == 2 {
            load(words, 0)
        } else {
            let (front, back) = (load(words, 0), load(words, 1));
            store(uncoded, 0, _mm512_permutex2var_epi16(front, load(&BOTTOMS, 0), back));
            _mm512_permutex2var_epi16(front, load(&TOPS, 0), back)
        };
        let rotated = _mm512_shldi_epi16::<1>(tops, tops);
        let split = _mm512_permutexvar_epi8(load(&SPLIT_BYTES, 0), rotated);
        store_half(uncoded, window.width - 2, _mm512_castsi512_si256(split));
        let symbols = _mm512_extracti64x4_epi64::<1>(split);

        let places = _mm256_sub_epi8(symbols, _mm256_set1_epi8(window.first as i8));
        let escape = _mm256_set1_epi8(window.escape() as i8);
        let codes = _mm256_min_epu8(places, escape);
        for (bit, plane) in (0..).zip(planes.as_chunks_mut().0) {
            *plane = _mm256_test_epi8_mask(codes, _mm256_set1_epi8(1 << bit)).to_le_bytes();
        }
        let marks = _mm256_cmpeq_epi8_mask(codes, escape);
        store_half(escapes, 0, _mm256_mask_compress_epi8(symbols, marks, symbols));
        marks.count_ones() as usize
    }
}

/// # Safety
///
/// As for [`encode_group`].
#[inline(always)]
unsafe fn decode_group(
    window: Window,
    group: &[u8],
    escapes: &[u8; GROUP],
    words: &mut [u8],
) -> usize {
    // SAFETY: the caller has the features, and memory is reached only through slices.
    unsafe {
        let (uncoded, planes) = group.split_at(window.uncoded_size());
        let mut coded = _mm256_set1_epi8(window.first as i8);
        let mut marks = u32::MAX;
        for (bit, &plane) in (0..).zip(planes.as_chunks().0) {
            let plane = u32::from_le_bytes(plane);
            coded = _mm256_mask_add_epi8(coded, plane, coded, _mm256_set1_epi8(1 << bit));
            marks &= plane;
        }
        let symbols = _mm256_mask_expand_epi8(coded, marks, load_half(escapes, 0));

        let rotated = _mm512_permutex2var_epi8(
            _mm512_zextsi256_si512(load_half(uncoded, window.width - 2)),
            load(&JOIN_BYTES, 0),
            _mm512_zextsi256_si512(symbols),
        );
        let tops = _mm512_shrdi_epi16::<1>(rotated, rotated);
        if window.width == 2 {
            store(words, 0, tops);
        } else {
            let bottoms = load(uncoded, 0);
            for (half, join) in JOIN_HALVES.iter().enumerate() {
                store(words, half, _mm512_permutex2var_epi16(bottoms, load(join, 0), tops));
            }
        }
        marks.count_ones() as usize
    }
}

/// The `index`th 64 bytes.
#[inline]
#[target_feature(enable = "avx512f")]
fn load(bytes: &[u8], index: usize) -> __m512i {
    // SAFETY: the pointer is to 64 bytes, and needs no alignment.
    unsafe { _mm512_loadu_si512(bytes.as_chunks::<64>().0[index].as_ptr().cast()) }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn store(bytes: &mut [u8], index: usize, value: __m512i) {
    // SAFETY: as in `load`.
    unsafe { _mm512_storeu_si512(bytes.as_chunks_mut::<64>().0[index].as_mut_ptr().cast(), value) }
}
