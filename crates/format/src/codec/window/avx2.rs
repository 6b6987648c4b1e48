//! The window codec in AVX2. The 32 symbols of a group fill one register.

use std::arch::x86_64::*;

use super::groups::with_constants;
use super::shuffles::{COLLECT, SPREAD};
use super::{GROUP, Window, decode_groups, encode_groups};

/// Swaps the middle quarters of a register. Packing and unpacking work within its halves.
const MIDDLE: i32 = 0b11_01_10_00;

#[target_feature(enable = "avx2,popcnt")]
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

#[target_feature(enable = "avx2,popcnt")]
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
/// The processor must have AVX2. The attribute that says so would forbid `inline(always)`.
#[inline(always)]
unsafe fn encode_group(
    window: Window,
    words: &[u8],
    group: &mut [u8],
    escapes: &mut [u8; GROUP],
) -> usize {
    // SAFETY: the caller has AVX2, and memory is reached only through slices.
    unsafe {
        let (uncoded, planes) = group.split_at_mut(window.uncoded_size());
        let mut tops = [_mm256_setzero_si256(); 2];
        for (half, top) in tops.iter_mut().enumerate() {
            *top = if window.width == 2 {
                load(words, half)
            } else {
                let (a, b) = (load(words, 2 * half), load(words, 2 * half + 1));
                let bottom = |x| _mm256_and_si256(x, _mm256_set1_epi32(0xffff));
                let pack = |a, b| _mm256_permute4x64_epi64::<MIDDLE>(_mm256_packus_epi32(a, b));
                store(uncoded, half, pack(bottom(a), bottom(b)));
                pack(_mm256_srli_epi32::<16>(a), _mm256_srli_epi32::<16>(b))
            };
            *top = _mm256_or_si256(_mm256_slli_epi16::<1>(*top), _mm256_srli_epi16::<15>(*top));
        }
        let low = |x| _mm256_and_si256(x, _mm256_set1_epi16(0xff));
        let pack = |a, b| _mm256_permute4x64_epi64::<MIDDLE>(_mm256_packus_epi16(a, b));
        store(uncoded, window.width - 2, pack(low(tops[0]), low(tops[1])));
        let symbols = pack(_mm256_srli_epi16::<8>(tops[0]), _mm256_srli_epi16::<8>(tops[1]));

        let places = _mm256_sub_epi8(symbols, _mm256_set1_epi8(window.first as i8));
        let codes = _mm256_min_epu8(places, _mm256_set1_epi8(window.escape() as i8));
        let mut marks = u32::MAX;
        for (bit, plane) in (0..).zip(planes.as_chunks_mut().0) {
            let raised = _mm256_sll_epi16(codes, _mm_cvtsi32_si128(7 - bit));
            let bits = _mm256_movemask_epi8(raised) as u32;
            *plane = bits.to_le_bytes();
            marks &= bits;
        }

        let (front, back) =
            (_mm256_castsi256_si128(symbols), _mm256_extracti128_si256::<1>(symbols));
        let eights = [front, _mm_srli_si128::<8>(front), back, _mm_srli_si128::<8>(back)];
        let mut escaped = 0;
        for (eight, mask) in eights.into_iter().zip(marks.to_le_bytes()) {
            let collected = _mm_shuffle_epi8(eight, load_eight(&COLLECT[usize::from(mask)]));
            escapes[escaped..escaped + 8]
                .copy_from_slice(&_mm_cvtsi128_si64(collected).to_le_bytes());
            escaped += mask.count_ones() as usize;
        }
        escaped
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
    // SAFETY: the caller has AVX2, and memory is reached only through slices.
    unsafe {
        let (uncoded, planes) = group.split_at(window.uncoded_size());
        // For each symbol, the byte of a plane that has its bit, and that bit.
        const ONES: i64 = 0x0101_0101_0101_0101;
        let own_byte = _mm256_setr_epi64x(0, ONES, 2 * ONES, 3 * ONES);
        let own_bit = _mm256_set1_epi64x(i64::from_le_bytes([1, 2, 4, 8, 16, 32, 64, 128]));
        let (mut codes, mut marks) = (_mm256_setzero_si256(), u32::MAX);
        for &plane in planes.as_chunks().0.iter().rev() {
            let bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(i32::from_le_bytes(plane)), own_byte);
            // A comparison gives -1 where the bit is set.
            let is_set = _mm256_cmpeq_epi8(_mm256_and_si256(bytes, own_bit), own_bit);
            codes = _mm256_sub_epi8(_mm256_add_epi8(codes, codes), is_set);
            marks &= u32::from_le_bytes(plane);
        }

        let (mut eights, mut escaped) = ([_mm_setzero_si128(); 4], 0);
        for (eight, mask) in eights.iter_mut().zip(marks.to_le_bytes()) {
            let spread = load_eight(&SPREAD[usize::from(mask)]);
            *eight = _mm_shuffle_epi8(load_eight(&escapes[escaped..]), spread);
            escaped += mask.count_ones() as usize;
        }
        let [a, b, c, d] = eights;
        let listed = _mm256_setr_m128i(_mm_unpacklo_epi64(a, b), _mm_unpacklo_epi64(c, d));
        let is_escape = _mm256_cmpeq_epi8(codes, _mm256_set1_epi8(window.escape() as i8));
        let coded = _mm256_add_epi8(codes, _mm256_set1_epi8(window.first as i8));
        let symbols = _mm256_blendv_epi8(coded, listed, is_escape);

        let reorder = |x| _mm256_permute4x64_epi64::<MIDDLE>(x);
        let (lows, symbols) = (reorder(load(uncoded, window.width - 2)), reorder(symbols));
        let tops = [_mm256_unpacklo_epi8(lows, symbols), _mm256_unpackhi_epi8(lows, symbols)];
        for (half, top) in tops.into_iter().enumerate() {
            let top = _mm256_or_si256(_mm256_srli_epi16::<1>(top), _mm256_slli_epi16::<15>(top));
            if window.width == 2 {
                store(words, half, top);
            } else {
                let (bottom, top) = (reorder(load(uncoded, half)), reorder(top));
                store(words, 2 * half, _mm256_unpacklo_epi16(bottom, top));
                store(words, 2 * half + 1, _mm256_unpackhi_epi16(bottom, top));
            }
        }
        escaped
    }
}

/// The `index`th 32 bytes.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn load(bytes: &[u8], index: usize) -> __m256i {
    // SAFETY: the pointer is to 32 bytes, and needs no alignment.
    unsafe { _mm256_loadu_si256(bytes.as_chunks::<32>().0[index].as_ptr().cast()) }
}

#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn store(bytes: &mut [u8], index: usize, value: __m256i) {
    // SAFETY: as in `load`.
    unsafe { _mm256_storeu_si256(bytes.as_chunks_mut::<32>().0[index].as_mut_ptr().cast(), value) }
}

#[inline]
#[target_feature(enable = "avx2")]
fn load_eight(bytes: &[u8]) -> __m128i {
    _mm_cvtsi64_si128(i64::from_le_bytes(bytes.as_chunks().0[0]))
}
