//! Sums of elements of any real dtype, kept in float64 and rounded once.

use multiversion::multiversion;

use crate::{Cast, Casting, DType, LossyCast};

/// What elements are multiplied with before they are added.
#[derive(Clone, Copy)]
pub enum Factors<'a> {
    Same(f64),
    Each(&'a [f64]),
    /// As `Same`, for the first term. It replaces what the sums hold.
    First(f64),
}

/// Adds each of `elements`, times its factor, to its sum.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub fn add_elements(dtype: DType, elements: &[u8], factors: Factors<'_>, sums: &mut [f64]) {
    match dtype {
        DType::Int8 => add(elements, factors, sums, from_int8),
        DType::Float8E4M3Fn => add(elements, factors, sums, from_e4m3fn),
        DType::Float8E5M2 => add(elements, factors, sums, from_e5m2),
        DType::BFloat16 => add(elements, factors, sums, from_bfloat16),
        DType::Float16 => add(elements, factors, sums, from_float16),
        DType::Float32 => add(elements, factors, sums, from_float32),
        DType::Float64 => add(elements, factors, sums, f64::from_le_bytes),
        _ => {
            let mut wide = vec![0; size_of_val(sums)];
            // An unsafe cast never fails.
            let _ = Cast::new(dtype, DType::Float64, Casting::Unsafe).run(elements, &mut wide);
            add(&wide, factors, sums, f64::from_le_bytes);
        }
    }
}

/// Each of `elements` as a float64, times `factor`.
pub fn widen(dtype: DType, elements: &[u8], factor: f64) -> Vec<f64> {
    let mut wide = vec![0.0; elements.len() / dtype.size()];
    add_elements(dtype, elements, Factors::First(factor), &mut wide);
    wide
}

/// Writes each of `sums`, divided by `divisor`, as the nearest element of `dtype`.
pub fn round_sums(
    sums: &[f64],
    divisor: f64,
    (dtype, casting): (DType, Casting),
    out: &mut [u8],
) -> Result<(), LossyCast> {
    if casting != Casting::Exact && round_finite(sums, divisor, dtype, out) {
        return Ok(());
    }
    let quotients: Vec<_> = sums.iter().flat_map(|sum| (sum / divisor).to_le_bytes()).collect();
    Cast::new(DType::Float64, dtype, casting).run(&quotients, out)
}

/// What each of the 256 elements of a dtype of one byte comes to under each of some factors.
pub struct Products {
    size: usize,
    rounded: Vec<u8>,
}

impl Products {
    pub const PER_FACTOR: usize = 256;

    /// As [`round_sums`] of one term. None if a product is refused, or `to` has a rare size.
    pub fn new(from: DType, factors: &[f64], divisor: f64, to: (DType, Casting)) -> Option<Self> {
        let size = Some(to.0.size()).filter(|size| matches!(size, 2 | 4))?;
        let elements = Vec::from_iter(0..=u8::MAX);
        let mut rounded = vec![0; factors.len() * Self::PER_FACTOR * size];
        for (&factor, out) in factors.iter().zip(rounded.chunks_mut(Self::PER_FACTOR * size)) {
            round_sums(&widen(from, &elements, factor), divisor, to, out).ok()?;
        }
        Some(Self { size, rounded })
    }

    /// Writes the products of `elements` with the factor at that position, and gives the rest of `out`.
    pub fn write<'o>(&self, factor: usize, elements: &[u8], out: &'o mut [u8]) -> &'o mut [u8] {
        let table = &self.rounded[factor * Self::PER_FACTOR * self.size..];
        let (out, rest) = out.split_at_mut(elements.len() * self.size);
        match self.size {
            2 => look_up::<2>(table, elements, out),
            _ => look_up::<4>(table, elements, out),
        }
        rest
    }
}

fn look_up<const N: usize>(table: &[u8], elements: &[u8], out: &mut [u8]) {
    let table = &table.as_chunks::<N>().0[..Products::PER_FACTOR];
    for (&element, to) in elements.iter().zip(out.as_chunks_mut().0) {
        *to = table[usize::from(element)];
    }
}

/// False if the dtype is a rare one, or a result is not finite. `out` may then hold garbage.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn round_finite(sums: &[f64], divisor: f64, dtype: DType, out: &mut [u8]) -> bool {
    // A division is slow, and only a result in float64 shows the reciprocal's error.
    let factor = divisor.recip();
    match dtype {
        DType::BFloat16 => narrow(sums, factor, out, to_bfloat16),
        DType::Float16 => narrow(sums, factor, out, to_float16),
        DType::Float32 => narrow(sums, factor, out, to_float32),
        DType::Float64 => {
            for (sum, to) in sums.iter().zip(out.as_chunks_mut().0) {
                *to = (sum / divisor).to_le_bytes();
            }
            true
        }
        _ => false,
    }
}

#[inline(always)]
fn add<const N: usize>(
    elements: &[u8],
    factors: Factors<'_>,
    sums: &mut [f64],
    decode: impl Fn([u8; N]) -> f64,
) {
    let pairs = sums.iter_mut().zip(elements.as_chunks::<N>().0);
    match factors {
        Factors::Same(factor) => {
            for (sum, element) in pairs {
                *sum += factor * decode(*element);
            }
        }
        Factors::First(factor) => {
            for (sum, element) in pairs {
                *sum = factor * decode(*element);
            }
        }
        Factors::Each(factors) => {
            for ((sum, element), factor) in pairs.zip(factors) {
                *sum += factor * decode(*element);
            }
        }
    }
}

#[inline(always)]
fn narrow<const N: usize>(
    sums: &[f64],
    factor: f64,
    out: &mut [u8],
    encode: impl Fn(f64) -> ([u8; N], bool),
) -> bool {
    let mut are_finite = true;
    for (sum, to) in sums.iter().zip(out.as_chunks_mut::<N>().0) {
        let (bytes, is_finite) = encode(sum * factor);
        *to = bytes;
        are_finite &= is_finite;
    }
    are_finite
}

#[inline(always)]
fn from_int8(bytes: [u8; 1]) -> f64 {
    f64::from(i8::from_le_bytes(bytes))
}

#[inline(always)]
fn from_e4m3fn([byte]: [u8; 1]) -> f64 {
    let magnitude = u32::from(byte & 0x7f);
    let bits = if magnitude == 0x7f { f32::NAN.to_bits() } else { finite_bits(magnitude, 3, 7) };
    f64::from(f32::from_bits(bits | (u32::from(byte & 0x80) << 24)))
}

#[inline(always)]
fn from_e5m2([byte]: [u8; 1]) -> f64 {
    from_float16([0, byte])
}

#[inline(always)]
fn from_float16(bytes: [u8; 2]) -> f64 {
    let half = u32::from(u16::from_le_bytes(bytes));
    let magnitude = half & 0x7fff;
    let special = f32::INFINITY.to_bits() | (magnitude << 13);
    let bits = if magnitude >= 0x7c00 { special } else { finite_bits(magnitude, 10, 15) };
    f64::from(f32::from_bits(bits | ((half & 0x8000) << 16)))
}

/// The float32 bits of a narrower float that has no sign.
#[inline(always)]
fn finite_bits(magnitude: u32, mantissa: u32, bias: u32) -> u32 {
    let least = f32::from_bits((128 - bias - mantissa) << 23);
    let subnormal = (magnitude as i32 as f32 * least).to_bits();
    let normal = (magnitude << (23 - mantissa)) + ((127 - bias) << 23);
    if magnitude < 1 << mantissa { subnormal } else { normal }
}

#[inline(always)]
fn from_bfloat16(bytes: [u8; 2]) -> f64 {
    f64::from(f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16))
}

#[inline(always)]
fn from_float32(bytes: [u8; 4]) -> f64 {
    f64::from(f32::from_le_bytes(bytes))
}

/// The bits of a float32 that rounds to `mantissa` bits as `value` does. It has two bits more, of
/// which the last says whether any later one was set.
#[inline(always)]
fn round_to_odd(value: f64, mantissa: u32) -> u32 {
    let dropped = (1 << (52 - mantissa - 2)) - 1;
    let bits = value.to_bits();
    let odd = (bits | ((bits & dropped) + dropped)) & !dropped;
    (f64::from_bits(odd) as f32).to_bits()
}

#[inline(always)]
fn to_bfloat16(value: f64) -> ([u8; 2], bool) {
    const FIRST_TO_OVERFLOW: u32 = 0x7f7f_8000;
    let bits = round_to_odd(value, 7);
    let rounded = bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16;
    ((rounded as u16).to_le_bytes(), bits & 0x7fff_ffff < FIRST_TO_OVERFLOW)
}

#[inline(always)]
fn to_float16(value: f64) -> ([u8; 2], bool) {
    const FIRST_TO_OVERFLOW: u32 = 0x477f_f000;
    const FIRST_NORMAL: u32 = 0x3880_0000;
    let bits = round_to_odd(value, 10);
    let magnitude = bits & 0x7fff_ffff;
    let rebiased = magnitude.wrapping_sub((127 - 15) << 23);
    let normal = rebiased.wrapping_add(0xfff + ((magnitude >> 13) & 1)) >> 13;
    // From a half on, a float32 has the spacing of the subnormal numbers of float16.
    let subnormal = (f32::from_bits(magnitude) + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    let half = if magnitude < FIRST_NORMAL { subnormal } else { normal };
    (((half | ((bits >> 16) & 0x8000)) as u16).to_le_bytes(), magnitude < FIRST_TO_OVERFLOW)
}

#[inline(always)]
fn to_float32(value: f64) -> ([u8; 4], bool) {
    let single = value as f32;
    (single.to_le_bytes(), single.is_finite())
}
