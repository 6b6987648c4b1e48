//! The window codec in plain Rust. It is the reference for the vector kernels.

use super::{GROUP, Window, decode_groups, encode_groups};

pub(super) fn encode(
    window: Window,
    words: &[u8],
    groups: &mut [u8],
    escapes: &mut [u8],
) -> Option<usize> {
    encode_groups(window, words, groups, escapes, |words, group, escapes| {
        let (uncoded, planes) = group.split_at_mut(window.uncoded_size());
        let (bottoms, lows) = uncoded.split_at_mut(uncoded.len() - GROUP);
        let mut codes = [0; GROUP];
        let mut escaped = 0;
        for (i, word) in words.chunks_exact(window.width).enumerate() {
            let (bottom, top) = word.split_at(window.width - 2);
            if window.width == 4 {
                bottoms[2 * i..2 * i + 2].copy_from_slice(bottom);
            }
            let [low, symbol] = u16::from_le_bytes([top[0], top[1]]).rotate_left(1).to_le_bytes();
            lows[i] = low;
            codes[i] = symbol.wrapping_sub(window.first).min(window.escape());
            if codes[i] == window.escape() {
                escapes[escaped] = symbol;
                escaped += 1;
            }
        }
        for (bit, plane) in planes.as_chunks_mut().0.iter_mut().enumerate() {
            let bits = (0..GROUP).map(|i| u32::from((codes[i] >> bit) & 1) << i);
            *plane = bits.sum::<u32>().to_le_bytes();
        }
        escaped
    })
}

pub(super) fn decode(window: Window, groups: &[u8], escapes: &[u8], words: &mut [u8]) -> usize {
    decode_groups(window, groups, escapes, words, |group, escapes, words| {
        let (uncoded, planes) = group.split_at(window.uncoded_size());
        let (bottoms, lows) = uncoded.split_at(uncoded.len() - GROUP);
        let mut codes = [0u8; GROUP];
        let mut escaped = 0;
        for (bit, &plane) in planes.as_chunks().0.iter().enumerate() {
            for (i, code) in codes.iter_mut().enumerate() {
                *code |= ((u32::from_le_bytes(plane) >> i) as u8 & 1) << bit;
            }
        }
        for (i, word) in words.chunks_exact_mut(window.width).enumerate() {
            let mut symbol = codes[i].wrapping_add(window.first);
            if codes[i] == window.escape() {
                symbol = escapes[escaped];
                escaped += 1;
            }
            let (bottom, top) = word.split_at_mut(window.width - 2);
            if window.width == 4 {
                bottom.copy_from_slice(&bottoms[2 * i..2 * i + 2]);
            }
            let rotated = u16::from_le_bytes([lows[i], symbol]);
            top.copy_from_slice(&rotated.rotate_right(1).to_le_bytes());
        }
        escaped
    })
}
