//! Elements to byte planes and back, in vector code chosen at run time.
//!
//! The top 16 bits of each element are rotated left by one on the way, so that the exponent of a
//! bfloat16 or a float32 fills the last plane and the sign joins the noise of the one before.

use multiversion::multiversion;

/// Writes byte `i` of every `width`-byte element of `tile` to the `i`th part of `planes`.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl+avx512vbmi", "x86_64+avx2"))]
pub(super) fn split(tile: &[u8], width: usize, planes: &mut [u8]) {
    let count = tile.len() / width;
    match width {
        1 => planes.copy_from_slice(tile),
        2 => {
            let (low, high) = planes.split_at_mut(count);
            for ((element, low), high) in tile.as_chunks().0.iter().zip(low).zip(high) {
                [*low, *high] = rotate(*element);
            }
        }
        4 => {
            let (bottom, top) = planes.split_at_mut(2 * count);
            let ((p0, p1), (p2, p3)) = (bottom.split_at_mut(count), top.split_at_mut(count));
            let outputs = p0.iter_mut().zip(p1).zip(p2.iter_mut().zip(p3));
            for (element, ((p0, p1), (p2, p3))) in tile.as_chunks().0.iter().zip(outputs) {
                let bits = u32::from_le_bytes(*element);
                (*p0, *p1) = (bits as u8, (bits >> 8) as u8);
                (*p2, *p3) = ((((bits >> 15) & 0xfe) | (bits >> 31)) as u8, (bits >> 23) as u8);
            }
        }
        _ => {
            for (i, plane) in planes.chunks_exact_mut(count).enumerate() {
                for (element, byte) in tile.as_chunks().0.iter().zip(plane) {
                    let bits = u64::from_le_bytes(*element);
                    let top = ((bits >> 48) as u16).rotate_left(1);
                    *byte = (((bits % (1 << 48)) | (u64::from(top) << 48)) >> (8 * i)) as u8;
                }
            }
        }
    }
}

/// The inverse of [`split`].
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl+avx512vbmi", "x86_64+avx2"))]
pub(super) fn merge(planes: &[&[u8]], tile: &mut [u8]) {
    match *planes {
        [plane] => tile.copy_from_slice(plane),
        [low, high] => {
            for ((element, &low), &high) in tile.as_chunks_mut().0.iter_mut().zip(low).zip(high) {
                *element = unrotate(low, high).to_le_bytes();
            }
        }
        [p0, p1, p2, p3] => {
            let inputs = p0.iter().zip(p1).zip(p2.iter().zip(p3));
            for (element, ((&p0, &p1), (&p2, &p3))) in tile.as_chunks_mut().0.iter_mut().zip(inputs)
            {
                let bottom = u32::from(p0) | (u32::from(p1) << 8);
                *element = (bottom | (u32::from(unrotate(p2, p3)) << 16)).to_le_bytes();
            }
        }
        _ => {
            for (i, element) in tile.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                *element = std::array::from_fn(|plane| planes[plane][i]);
                [element[6], element[7]] = unrotate(element[6], element[7]).to_le_bytes();
            }
        }
    }
}

#[inline(always)]
fn rotate(top: [u8; 2]) -> [u8; 2] {
    u16::from_le_bytes(top).rotate_left(1).to_le_bytes()
}

#[inline(always)]
fn unrotate(low: u8, high: u8) -> u16 {
    (u16::from(low) | (u16::from(high) << 8)).rotate_right(1)
}
