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

/// Runs `$body` with the width and the bits of `$window` as constants, in the usual cases. Its inner
/// loops and bounds checks then disappear.
#[cfg(target_arch = "x86_64")]
macro_rules! with_constants {
    ($window:ident, $body:expr) => {
        with_constants!($window, $body, [(2, 3), (2, 4), (2, 6), (4, 3), (4, 4)])
    };
    ($window:ident, $body:expr, [$(($width:literal, $bits:literal)),*]) => {
        match ($window.width, $window.bits) {
            $(($width, $bits) => {
                let $window = Window { width: $width, bits: $bits, ..$window };
                $body
            })*
            _ => $body,
        }
    };
}
#[cfg(target_arch = "x86_64")]
pub(super) use with_constants;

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
    // The last escapes are followed by zeros here, so that a group can always look at a full array.
    let last = escapes.len().saturating_sub(GROUP);
    let mut padded = [0; 2 * GROUP];
    padded[..escapes.len() - last].copy_from_slice(&escapes[last..]);
    let groups = groups.chunks_exact(window.group_size());
    for (words, group) in words.chunks_exact_mut(window.width * GROUP).zip(groups) {
        let unused = if escaped < last {
            &escapes[escaped..]
        } else {
            &padded[(escaped - last).min(GROUP)..]
        };
        let next = unused.first_chunk().unwrap_or(&[0; GROUP]);
        escaped += decode(group, next, words);
    }
    escaped
}
