//! The window codec in NEON. The symbols of half a group fill one register.

use std::arch::aarch64::*;

use super::shuffles::{COLLECT, SPREAD};
use super::{GROUP, Window, decode_groups, encode_groups};

/// For each of eight symbols, its bit in a byte of a plane.
const OWN_BIT: u64 = u64::from_le_bytes([1, 2, 4, 8, 16, 32, 64, 128]);

#[target_feature(enable = "neon")]
pub(super) fn encode(
    window: Window,
    words: &[u8],
    groups: &mut [u8],
    escapes: &mut [u8],
) -> Option<usize> {
    let own_bit = vreinterpretq_u8_u64(vdupq_n_u64(OWN_BIT));
    encode_groups(window, words, groups, escapes, |words, group, escapes| {
        let (uncoded, planes) = group.split_at_mut(window.uncoded_size());
        let symbols = [0, 1].map(|half| {
            let tops = [2 * half, 2 * half + 1].map(|quarter| {
                if window.width == 2 {
                    return load(words, quarter);
                }
                let [a, b] = [0, 1].map(|i| vreinterpretq_u16_u8(load(words, 2 * quarter + i)));
                store(uncoded, quarter, vreinterpretq_u8_u16(vuzp1q_u16(a, b)));
                vreinterpretq_u8_u16(vuzp2q_u16(a, b))
            });
            let (low, high) = (vuzp1q_u8(tops[0], tops[1]), vuzp2q_u8(tops[0], tops[1]));
            let rotated = |byte, other| vsriq_n_u8::<7>(vshlq_n_u8::<1>(byte), other);
            store(uncoded, 2 * (window.width - 2) + half, rotated(low, high));
            rotated(high, low)
        });

        let (first, escape) = (vdupq_n_u8(window.first), vdupq_n_u8(window.escape()));
        let codes = symbols.map(|symbols| vminq_u8(vsubq_u8(symbols, first), escape));
        let mut marks = u32::MAX;
        for (bit, plane) in planes.as_chunks_mut().0.iter_mut().enumerate() {
            let [a, b] = codes.map(|x| vandq_u8(vtstq_u8(x, vdupq_n_u8(1 << bit)), own_bit));
            // Three rounds of adding neighbours sum each eight bytes.
            let twos = vpaddq_u8(a, b);
            let fours = vpaddq_u8(twos, twos);
            let bits = vgetq_lane_u32::<0>(vreinterpretq_u32_u8(vpaddq_u8(fours, fours)));
            *plane = bits.to_le_bytes();
            marks &= bits;
        }

        let [front, back] = symbols;
        let eights =
            [vget_low_u8(front), vget_high_u8(front), vget_low_u8(back), vget_high_u8(back)];
        let mut escaped = 0;
        for (eight, mask) in eights.into_iter().zip(marks.to_le_bytes()) {
            let collected = vtbl1_u8(eight, load_eight(&COLLECT[usize::from(mask)]));
            let bytes = vget_lane_u64::<0>(vreinterpret_u64_u8(collected)).to_le_bytes();
            escapes[escaped..escaped + 8].copy_from_slice(&bytes);
            escaped += mask.count_ones() as usize;
        }
        escaped
    })
}

#[target_feature(enable = "neon")]
pub(super) fn decode(window: Window, groups: &[u8], escapes: &[u8], words: &mut [u8]) -> usize {
    let own_bit = vreinterpretq_u8_u64(vdupq_n_u64(OWN_BIT));
    decode_groups(window, groups, escapes, words, |group, escapes: &[u8; GROUP], words| {
        let (uncoded, planes) = group.split_at(window.uncoded_size());
        let mut escaped = 0;
        for half in 0..2 {
            let (mut codes, mut marks) = (vdupq_n_u8(0), [u8::MAX; 2]);
            for plane in planes.as_chunks::<4>().0.iter().rev() {
                let (a, b) = (plane[2 * half], plane[2 * half + 1]);
                // A test gives -1 where the bit is set.
                let is_set = vtstq_u8(vcombine_u8(vdup_n_u8(a), vdup_n_u8(b)), own_bit);
                codes = vsubq_u8(vaddq_u8(codes, codes), is_set);
                marks = [marks[0] & a, marks[1] & b];
            }
            let [a, b] = marks.map(|mask| {
                let unused = load_eight(&escapes[escaped..]);
                escaped += mask.count_ones() as usize;
                vtbl1_u8(unused, load_eight(&SPREAD[usize::from(mask)]))
            });
            let is_escape = vceqq_u8(codes, vdupq_n_u8(window.escape()));
            let coded = vaddq_u8(codes, vdupq_n_u8(window.first));
            let symbols = vbslq_u8(is_escape, vcombine_u8(a, b), coded);

            let lows = load(uncoded, 2 * (window.width - 2) + half);
            let rotated = |byte, other| vsliq_n_u8::<7>(vshrq_n_u8::<1>(byte), other);
            let (low, high) = (rotated(lows, symbols), rotated(symbols, lows));
            for (quarter, top) in (2 * half..).zip([vzip1q_u8(low, high), vzip2q_u8(low, high)]) {
                if window.width == 2 {
                    store(words, quarter, top);
                } else {
                    let [bottom, top] =
                        [load(uncoded, quarter), top].map(|x| vreinterpretq_u16_u8(x));
                    store(words, 2 * quarter, vreinterpretq_u8_u16(vzip1q_u16(bottom, top)));
                    store(words, 2 * quarter + 1, vreinterpretq_u8_u16(vzip2q_u16(bottom, top)));
                }
            }
        }
        escaped
    })
}

/// The `index`th 16 bytes.
#[inline]
#[target_feature(enable = "neon")]
fn load(bytes: &[u8], index: usize) -> uint8x16_t {
    // SAFETY: the pointer is to 16 bytes, and needs no alignment.
    unsafe { vld1q_u8(bytes.as_chunks::<16>().0[index].as_ptr()) }
}

#[inline]
#[target_feature(enable = "neon")]
fn store(bytes: &mut [u8], index: usize, value: uint8x16_t) {
    // SAFETY: as in `load`.
    unsafe { vst1q_u8(bytes.as_chunks_mut::<16>().0[index].as_mut_ptr(), value) }
}

#[inline]
#[target_feature(enable = "neon")]
fn load_eight(bytes: &[u8]) -> uint8x8_t {
    vcreate_u8(u64::from_le_bytes(bytes.as_chunks().0[0]))
}
