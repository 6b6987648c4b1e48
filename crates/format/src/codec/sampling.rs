//! Places that are spread over a tile, for decisions that need not look at all of it.

/// 2^32 divided by the golden ratio. Its multiples spread evenly, and follow no row or column.
const GOLDEN: u32 = 0x9e37_79b9;

/// The bytes from each of `count` words to the end of its part. `parts` are a tile of words of
/// `width` bytes, and have one length, but for the last.
pub(super) fn spots<'a>(
    parts: &[&'a [u8]],
    width: usize,
    count: usize,
) -> impl Iterator<Item = &'a [u8]> {
    let words = (parts.iter().map(|part| part.len()).sum::<usize>() / width) as u64;
    (1..=count as u32).filter(move |_| words > 0).map(move |number| {
        let at = ((u64::from(number.wrapping_mul(GOLDEN)) * words) >> 32) as usize * width;
        &parts[at / parts[0].len()][at % parts[0].len()..]
    })
}
