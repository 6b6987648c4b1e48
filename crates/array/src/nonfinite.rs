//! Counts NaNs and infinities by their bits.

use multiversion::multiversion;

use crate::DType;
use crate::dtype::Class;
use crate::minifloat::{Minifloat, Specials};

/// Count this many bytes at a time, just before copying or hashing them. The count then runs while
/// the processor waits for memory, whereas a pass of its own adds about a tenth to the copy.
pub const COUNTED_BLOCK: usize = 4 << 10;

/// A float is NaN or infinite if its bits under `mask` equal `bits`.
#[derive(Clone, Copy)]
struct Pattern {
    mask: u64,
    bits: u64,
}

impl Pattern {
    /// `None` for a type that has neither NaNs nor infinities.
    fn of(dtype: DType) -> Option<Self> {
        let all_set = |mask| Some(Self { mask, bits: mask });
        match dtype.component().class() {
            Class::Double => all_set(f64::INFINITY.to_bits()),
            Class::Single => all_set(f32::INFINITY.to_bits().into()),
            Class::Mini(Minifloat { exponent, mantissa, specials, .. }) => match specials {
                Specials::Ieee => all_set(((1 << exponent) - 1) << mantissa),
                Specials::NanAtTop | Specials::Unsigned => {
                    all_set((1 << (exponent + mantissa)) - 1)
                }
                Specials::NanForNegativeZero => {
                    let sign = 1 << (exponent + mantissa);
                    Some(Self { mask: 2 * sign - 1, bits: sign })
                }
                Specials::None => None,
            },
            Class::Bool | Class::Int { .. } | Class::Complex(_) => None,
        }
    }
}

/// How many of the little-endian elements in `bytes` are NaN or infinite. A complex number counts
/// once if either part is.
pub fn count_nonfinite(dtype: DType, bytes: &[u8]) -> u64 {
    let Some(pattern) = Pattern::of(dtype) else { return 0 };
    let is_complex = dtype != dtype.component();
    match dtype.component().size() {
        1 => count_8(bytes, pattern, is_complex),
        2 => count_16(bytes, pattern, is_complex),
        4 => count_32(bytes, pattern, is_complex),
        _ => count_64(bytes, pattern, is_complex),
    }
}

macro_rules! kernel {
    ($name:ident, $word:ty) => {
        #[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
        fn $name(bytes: &[u8], pattern: Pattern, is_complex: bool) -> u64 {
            const WIDTH: usize = size_of::<$word>();
            let (mask, bits) = (pattern.mask as $word, pattern.bits as $word);
            let words = bytes.as_chunks::<WIDTH>().0;
            // A minimum keeps the words as narrow as they are, so it is faster than a count.
            let mut least = <$word>::MAX;
            for word in words {
                least = least.min((<$word>::from_le_bytes(*word) ^ bits) & mask);
            }
            if least != 0 {
                return 0;
            }
            let matches = |word: &[u8; WIDTH]| <$word>::from_le_bytes(*word) & mask == bits;
            let mut count = 0;
            if is_complex {
                for [real, imaginary] in words.as_chunks::<2>().0 {
                    count += u64::from(matches(real) | matches(imaginary));
                }
            } else {
                for word in words {
                    count += u64::from(matches(word));
                }
            }
            count
        }
    };
}

kernel!(count_8, u8);
kernel!(count_16, u16);
kernel!(count_32, u32);
kernel!(count_64, u64);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pattern_of_every_narrow_float_counts_as_its_value_says() {
        for &dtype in DType::ALL {
            let Class::Mini(format) = dtype.class() else { continue };
            for bits in 0..1_u32 << (8 * dtype.size()) {
                let counted = count_nonfinite(dtype, &bits.to_le_bytes()[..dtype.size()]);
                assert_eq!(counted == 0, format.decode(bits).is_finite(), "{dtype} {bits:#x}");
            }
        }
    }
}
