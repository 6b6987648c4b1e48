//! What all kernels share: the sizes of a group, and the loop over the groups of a tile.

/// Words in a group.
pub(super) const GROUP: usize = 32;

/// How the symbols of one tile are coded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// Bytes in a word: 2 or 4.
    pub(super) width: usize,
    /// Bits in a code: 1 to 7.
    pub(super) bits: usize,
    /// The symbol whose code is 0.
    pub(super) first: u8,
}

impl Window {
    pub(super) fn escape(self) -> u8 {
        (1 << self.bits) - 1
    }

    /// Bytes of a group before its bit planes.
    pub(super) fn uncoded_size(self) -> usize {
        (self.width - 1) * GROUP
    }

    pub(super) fn group_size(self) -> usize {
        self.uncoded_size() + 4 * self.bits
    }

    /// The bytes of the groups of a tile of `size` bytes, and those of the words after them.
    pub(super) fn sections(self, size: usize) -> (usize, usize) {
        let decoded = self.width * GROUP;
        (size / decoded * self.group_size(), size % decoded)
    }
}

/// The loop that all kernels share. `encode` takes the words of a group, fills the group, puts its
/// escapes at the start of the array, and returns their number. Returns the number of all escapes,
/// or `None` if there may be no room for them.
#[inline(always)]
pub(super) fn encode_groups(
    window: Window,
    words: &[u8],
    groups: &mut [u8],
    escapes: &mut [u8],
    encode: impl Fn(&[u8], &mut [u8], &mut [u8; GROUP]) -> usize,
) -> Option<usize> {
    let mut escaped = 0;
    let groups = groups.chunks_exact_mut(window.group_size());
    for (words, group) in words.chunks_exact(window.width * GROUP).zip(groups) {
        escaped += encode(words, group, escapes.get_mut(escaped..)?.first_chunk_mut()?);
    }
    Some(escaped)
}

/// The inverse of [`encode_groups`]. Returns how many escapes the groups use, which is more than
/// there are if the tile is damaged.
#[inline(always)]
pub(super) fn decode_groups(
    window: Window,
    groups: &[u8],
    escapes: &[u8],
    words: &mut [u8],
    decode: impl Fn(&[u8], &[u8; GROUP], &mut [u8]) -> usize,
) -> usize {
    let mut escaped = 0;
    let mut padded = [0; GROUP];
    let groups = groups.chunks_exact(window.group_size());
    for (words, group) in words.chunks_exact_mut(window.width * GROUP).zip(groups) {
        let unused = escapes.get(escaped..).unwrap_or_default();
        let next = unused.first_chunk().unwrap_or_else(|| {
            padded[..unused.len()].copy_from_slice(unused);
            &padded
        });
        escaped += decode(group, next, words);
    }
    escaped
}
