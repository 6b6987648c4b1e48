//! The checksum of everything that Shardkeep writes.

#[cfg(target_arch = "x86_64")]
mod avx512;

use std::fmt;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

/// An XXH3-128 with seed 0. In text it is 32 lower-case hexadecimal digits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Hash(pub u128);

impl Hash {
    pub fn of(bytes: &[u8]) -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(mut hasher) = avx512::Hasher::new(bytes.len()) {
            hasher.write(bytes);
            return Self(hasher.finish());
        }
        Self(XxHash3_128::oneshot(bytes))
    }

    /// The hash of `parts` laid end to end.
    pub fn of_parts<'a>(parts: impl IntoIterator<Item = &'a [u8], IntoIter: Clone>) -> Self {
        let parts = parts.into_iter();
        let mut hasher = Hasher::new(parts.clone().map(<[u8]>::len).sum());
        parts.for_each(|part| hasher.write(part));
        hasher.finish()
    }
}

/// Hashes a known number of bytes, a part at a time.
pub struct Hasher(Kernel);

enum Kernel {
    Library(XxHash3_128),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Hasher),
}

impl Hasher {
    pub fn new(length: usize) -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(hasher) = avx512::Hasher::new(length) {
            return Self(Kernel::Avx512(hasher));
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = length;
        Self(Kernel::Library(XxHash3_128::new()))
    }

    pub fn write(&mut self, part: &[u8]) {
        match &mut self.0 {
            Kernel::Library(hasher) => hasher.write(part),
            #[cfg(target_arch = "x86_64")]
            Kernel::Avx512(hasher) => hasher.write(part),
        }
    }

    /// The parts must have added up to the length.
    pub fn finish(self) -> Hash {
        Hash(match self.0 {
            Kernel::Library(hasher) => hasher.finish_128(),
            #[cfg(target_arch = "x86_64")]
            Kernel::Avx512(hasher) => hasher.finish(),
        })
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl From<Hash> for String {
    fn from(hash: Hash) -> Self {
        hash.to_string()
    }
}

impl TryFrom<String> for Hash {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u128::from_str_radix(&text, 16).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_in_any_parts_hashes_as_the_library_says() {
        let bytes: Vec<_> =
            (0..70_000u32).map(|i| (i.wrapping_mul(0x9e37_79b9) >> 24) as u8).collect();
        for length in (0..3200).chain([65_535, 65_536, 65_537, 70_000]) {
            let input = &bytes[bytes.len() - length..];
            let expected = Hash(XxHash3_128::oneshot(input));
            assert_eq!(Hash::of(input), expected, "{length}");
            for part in [7, 64, 100, 1024, 1500] {
                assert_eq!(Hash::of_parts(input.chunks(part)), expected, "{length} in {part}");
            }
        }
    }
}
