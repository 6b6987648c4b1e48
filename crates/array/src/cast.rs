//! Conversions between dtypes that agree with NumPy and ml_dtypes.

use multiversion::multiversion;

use crate::DType;
use crate::dtype::Class;

/// What to do with a value that the new dtype cannot hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Casting {
    /// Round a float, but refuse to overflow, to lose a NaN, an infinity or an imaginary part, to
    /// cut a fraction off for an integer dtype, or to change an integer in any way.
    #[default]
    Checked,
    /// Give what NumPy and ml_dtypes give.
    Unsafe,
    /// As `Checked`, but refuse to round too. Only a scaling may round.
    Exact,
}

/// A checked cast met a value that the new dtype cannot hold.
#[derive(Debug, thiserror::Error)]
#[error("the {from} value {value} {} {to}", self.problem())]
pub struct LossyCast {
    value: String,
    from: DType,
    to: DType,
    only_rounds: bool,
}

impl LossyCast {
    /// Whether [`Casting::Checked`] would have rounded the value.
    pub fn only_rounds(&self) -> bool {
        self.only_rounds
    }

    fn problem(&self) -> &'static str {
        if self.only_rounds { "would be rounded to" } else { "does not fit" }
    }
}

/// `x * scale + offset`, computed in float64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scaling {
    /// The bits of each, so that equal scalings can be found.
    scale: u64,
    offset: u64,
}

impl Scaling {
    /// `None` if it would change nothing.
    pub fn new(scale: f64, offset: f64) -> Option<Self> {
        // Only a negative zero can be added to any number without effect, since -0 + 0 is +0.
        let offset = if offset == 0.0 { -0.0 } else { offset };
        let scaling = Self { scale: scale.to_bits(), offset: offset.to_bits() };
        (scale != 1.0 || offset != 0.0).then_some(scaling)
    }

    #[inline(always)]
    fn apply(self, value: f64) -> f64 {
        value * f64::from_bits(self.scale) + f64::from_bits(self.offset)
    }
}

/// Any element, exactly.
#[derive(Clone, Copy)]
enum Number {
    Int(i128),
    Float(f64),
    Complex(f64, f64),
}

impl Number {
    /// Whether both are the same number. Any NaN equals any other.
    fn equals(self, other: Self) -> bool {
        let same = |a: f64, b: f64| a == b || (a.is_nan() && b.is_nan());
        match (self, other) {
            (Self::Int(a), Self::Int(b)) => a == b,
            (Self::Float(a), Self::Float(b)) => same(a, b),
            (Self::Complex(a, b), Self::Complex(c, d)) => same(a, c) && same(b, d),
            (Self::Int(int), Self::Float(float)) | (Self::Float(float), Self::Int(int)) => {
                float as i128 == int && int as f64 == float
            }
            (Self::Complex(real, imaginary), plain) | (plain, Self::Complex(real, imaginary)) => {
                imaginary == 0.0 && Self::Float(real).equals(plain)
            }
        }
    }
}

/// A conversion from one dtype to another, prepared once and run on many slices.
pub struct Cast {
    from: DType,
    to: DType,
    casting: Casting,
    scaling: Option<Scaling>,
    /// For sources of one or two bytes: every result, and whether `casting` allows it.
    table: Vec<(u32, bool)>,
}

impl Cast {
    pub fn new(from: DType, to: DType, casting: Casting) -> Self {
        Self::scaled(from, to, casting, None)
    }

    /// Scales floating-point numbers on their way, so that they are rounded to `to` only once.
    pub fn scaled(from: DType, to: DType, casting: Casting, scaling: Option<Scaling>) -> Self {
        let mut cast = Self { from, to, casting, scaling, table: Vec::new() };
        if from.size() <= 2 && to.size() <= 4 {
            let entry = |bits| {
                let (bits, faithful) = cast.convert(bits);
                (bits as u32, faithful)
            };
            cast.table = (0..1 << (8 * from.size())).map(entry).collect();
        }
        cast
    }

    /// Converts the elements in `source` into as many in `target`.
    pub fn run(&self, source: &[u8], target: &mut [u8]) -> Result<(), LossyCast> {
        let faithful = match (self.from, self.to, self.scaling) {
            (DType::Float32, DType::Float32, Some(scaling)) => {
                scale_float32(scaling, source, target)
            }
            (DType::Float32, DType::BFloat16, None) if self.casting != Casting::Exact => {
                narrow_to_bfloat16(source, target)
            }
            (DType::BFloat16, DType::Float32, None) => widen_bfloat16(source, target),
            _ => match self.from.size() {
                1 => self.run_from::<1>(source, target),
                2 => self.run_from::<2>(source, target),
                4 => self.run_from::<4>(source, target),
                8 => self.run_from::<8>(source, target),
                _ => self.run_from::<16>(source, target),
            },
        };
        if faithful || self.casting == Casting::Unsafe {
            return Ok(());
        }
        let mut elements = source.chunks_exact(self.from.size()).map(little_endian);
        let culprit = elements.find(|&bits| !self.convert(bits).1).unwrap_or_default();
        let number = decode(self.from, culprit);
        let only_rounds = !matches!(number, Number::Int(_)) && self.round(number).1;
        let value = match number {
            Number::Int(value) => value.to_string(),
            Number::Float(value) if self.from.size() <= 4 => format!("{:?}", value as f32),
            Number::Float(value) => format!("{value:?}"),
            Number::Complex(real, imaginary) => format!("{real:?}{imaginary:+?}j"),
        };
        let is_scaled = self.scaling.is_some() && !only_rounds;
        let value = if is_scaled { format!("{value}, once scaled,") } else { value };
        Err(LossyCast { value, from: self.from, to: self.to, only_rounds })
    }

    fn run_from<const FROM: usize>(&self, source: &[u8], target: &mut [u8]) -> bool {
        match self.to.size() {
            1 => self.run_sized::<FROM, 1>(source, target),
            2 => self.run_sized::<FROM, 2>(source, target),
            4 => self.run_sized::<FROM, 4>(source, target),
            8 => self.run_sized::<FROM, 8>(source, target),
            _ => self.run_sized::<FROM, 16>(source, target),
        }
    }

    fn run_sized<const FROM: usize, const TO: usize>(
        &self,
        source: &[u8],
        target: &mut [u8],
    ) -> bool {
        let mut all_faithful = true;
        for (from, to) in source.as_chunks::<FROM>().0.iter().zip(target.as_chunks_mut::<TO>().0) {
            let bits = little_endian(from);
            let (bits, faithful) = if FROM <= 2 && TO <= 4 {
                let (bits, faithful) = self.table[bits as usize];
                (u128::from(bits), faithful)
            } else {
                self.convert(bits)
            };
            to.copy_from_slice(&bits.to_le_bytes()[..TO]);
            all_faithful &= faithful;
        }
        all_faithful
    }

    /// The bits of the result, and whether `casting` allows it.
    fn convert(&self, bits: u128) -> (u128, bool) {
        let number = decode(self.from, bits);
        let (result, fits) = self.round(number);
        let may_round = match self.casting {
            Casting::Unsafe => true,
            Casting::Checked => !matches!(number, Number::Int(_)),
            Casting::Exact => false,
        };
        if may_round || !fits {
            return (result, fits);
        }
        // A scaling is asked for, so only the change of dtype is judged.
        let unscaled = match self.scaling {
            Some(_) => encode(number, self.from, self.to).0,
            None => result,
        };
        (result, decode(self.to, unscaled).equals(number))
    }

    /// The bits of the result, and whether nothing but scaling and rounding changed `number`.
    fn round(&self, number: Number) -> (u128, bool) {
        match (number, self.scaling) {
            (Number::Float(value), Some(scaling)) => {
                let scaled = scaling.apply(value);
                let (bits, faithful) = encode(Number::Float(scaled), self.from, self.to);
                (bits, faithful && scaled.is_finite() == value.is_finite())
            }
            (number, _) => encode(number, self.from, self.to),
        }
    }
}

#[inline(always)]
fn little_endian(bytes: &[u8]) -> u128 {
    let mut wide = [0; 16];
    wide[..bytes.len()].copy_from_slice(bytes);
    u128::from_le_bytes(wide)
}

fn decode(dtype: DType, bits: u128) -> Number {
    let float = |dtype: DType, bits: u128| match dtype.class() {
        Class::Mini(format) => format.decode(bits as u32 % (1 << (8 * dtype.size()))),
        Class::Single => f64::from(f32::from_bits(bits as u32)),
        _ => f64::from_bits(bits as u64),
    };
    match dtype.class() {
        Class::Bool => Number::Int(i128::from(bits != 0)),
        Class::Int { bits: width, signed } => Number::Int(wrap(bits as i128, width, signed)),
        Class::Complex(part) => {
            Number::Complex(float(part, bits), float(part, bits >> (8 * part.size())))
        }
        _ => Number::Float(float(dtype, bits)),
    }
}

/// The bits of `number` as a `to`, and whether nothing but rounding changed it.
fn encode(number: Number, from: DType, to: DType) -> (u128, bool) {
    match (number, to.class()) {
        (Number::Complex(real, imaginary), Class::Complex(part)) => {
            let (real, real_fits) = encode_float(real, part);
            let (imaginary, imaginary_fits) = encode_float(imaginary, part);
            (real | (imaginary << (8 * part.size())), real_fits && imaginary_fits)
        }
        (_, Class::Complex(part)) => encode(number, from, part),
        (Number::Complex(real, imaginary), class) => {
            let (bits, faithful) = encode(Number::Float(real), from.component(), to);
            let bits = if class == Class::Bool && imaginary != 0.0 { 1 } else { bits };
            (bits, faithful && imaginary == 0.0)
        }
        (Number::Int(value), Class::Bool) => (u128::from(value != 0), value == 0 || value == 1),
        (Number::Float(value), Class::Bool) => {
            (u128::from(value != 0.0), value == 0.0 || value == 1.0)
        }
        (Number::Int(value), Class::Int { bits, signed }) => {
            (wrap(value, bits, false) as u128, wrap(value, bits, signed) == value)
        }
        (Number::Float(value), Class::Int { bits, signed }) => {
            let whole = value as i128;
            let fits = !value.is_nan() && wrap(whole, bits, signed) == whole;
            let result = if fits { whole } else { out_of_range(value, from, bits, signed) };
            (wrap(result, bits, false) as u128, fits && whole as f64 == value)
        }
        // Going through `f64` would round 64-bit integers twice.
        (Number::Int(value), Class::Single) => (u128::from((value as f32).to_bits()), true),
        (Number::Int(value), _) => encode_float(value as f64, to),
        (Number::Float(value), _) => encode_float(value, to),
    }
}

fn encode_float(value: f64, to: DType) -> (u128, bool) {
    match to.class() {
        Class::Mini(format) => {
            let (bits, faithful) = format.encode(value);
            (u128::from(bits), faithful)
        }
        Class::Single => {
            let single = value as f32;
            (u128::from(single.to_bits()), single.is_finite() == value.is_finite())
        }
        _ => (u128::from(value.to_bits()), true),
    }
}

/// The low `bits` bits of `value`, as an integer of that width.
fn wrap(value: i128, bits: u32, signed: bool) -> i128 {
    let raised = value << (128 - bits);
    if signed { raised >> (128 - bits) } else { (raised as u128 >> (128 - bits)) as i128 }
}

/// What becomes of a float that no integer of this width holds. ml_dtypes gives zero. NumPy leaves
/// it to the processor, and this is x86-64's answer.
fn out_of_range(value: f64, from: DType, bits: u32, signed: bool) -> i128 {
    if bits < 8 || !matches!(from, DType::Float16 | DType::Float32 | DType::Float64) {
        return 0;
    }
    let register = if bits == 64 || (bits == 32 && !signed) { 64 } else { 32 };
    let whole = value as i128;
    if !value.is_nan() && wrap(whole, register, true) == whole {
        whole
    } else if bits == 64 && !signed && value > 0.0 {
        0
    } else {
        1 << (register - 1)
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn scale_float32(scaling: Scaling, source: &[u8], target: &mut [u8]) -> bool {
    let mut faithful = true;
    for (from, to) in source.as_chunks::<4>().0.iter().zip(target.as_chunks_mut::<4>().0) {
        let value = f32::from_le_bytes(*from);
        let scaled = scaling.apply(f64::from(value)) as f32;
        *to = scaled.to_le_bytes();
        faithful &= scaled.is_finite() == value.is_finite();
    }
    faithful
}

#[multiversion(targets("x86_64+avx2"))]
fn narrow_to_bfloat16(source: &[u8], target: &mut [u8]) -> bool {
    const INFINITY: u32 = 0x7f80_0000;
    const FIRST_TO_OVERFLOW: u32 = 0x7f7f_8000;
    let mut overflows = 0;
    for (from, to) in source.as_chunks::<4>().0.iter().zip(target.as_chunks_mut::<2>().0) {
        let bits = u32::from_le_bytes(*from);
        let magnitude = bits & 0x7fff_ffff;
        let rounded = bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16;
        let quiet_nan = ((bits >> 16) & 0x8000) | 0x7fc0;
        *to = (if magnitude > INFINITY { quiet_nan } else { rounded } as u16).to_le_bytes();
        overflows |= u32::from((FIRST_TO_OVERFLOW..INFINITY).contains(&magnitude));
    }
    overflows == 0
}

#[multiversion(targets("x86_64+avx2"))]
fn widen_bfloat16(source: &[u8], target: &mut [u8]) -> bool {
    for (from, to) in source.as_chunks::<2>().0.iter().zip(target.as_chunks_mut::<4>().0) {
        *to = (u32::from(u16::from_le_bytes(*from)) << 16).to_le_bytes();
    }
    true
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_checked_cast_takes_what_fits_and_names_what_does_not() {
        use DType::{BFloat16, Float16, Float32, Float64, Int8, Int32, Int64};

        let cast = |from: DType, to: DType, source: &[u8]| {
            let mut target = vec![0; source.len() / from.size() * to.size()];
            Cast::new(from, to, Casting::Checked).run(source, &mut target).map(|()| target)
        };
        let floats = |values: [f32; 2]| values.map(f32::to_le_bytes).concat();
        assert_eq!(cast(Float32, Int8, &floats([-0.0, 127.0])).unwrap(), [0, 127]);
        assert!(cast(Int32, BFloat16, &1000i32.to_le_bytes()).is_ok());
        for (from, to, source, value) in [
            (Float32, Float16, floats([1.0, -1e6]), "-1000000.0"),
            (Float32, Int8, floats([1.0, 0.9]), "0.9"),
            (Int32, BFloat16, 1001i32.to_le_bytes().into(), "1001"),
            (Int64, Float64, i64::MAX.to_le_bytes().into(), "9223372036854775807"),
        ] {
            let error = cast(from, to, &source).unwrap_err();
            assert_eq!(error.to_string(), format!("the {from} value {value} does not fit {to}"));
        }
    }

    #[test]
    fn an_exact_cast_takes_only_what_survives() {
        let exact = Cast::new(DType::Float32, DType::BFloat16, Casting::Exact);
        let run = |value: f32| exact.run(&value.to_le_bytes(), &mut [0; 2]);
        assert!([1.5, -0.0, f32::NAN, f32::INFINITY].into_iter().all(|value| run(value).is_ok()));
        let error = run(1.003).unwrap_err();
        assert_eq!(error.to_string(), "the float32 value 1.003 would be rounded to bfloat16");
        assert!(!run(f32::MAX).unwrap_err().only_rounds());
    }

    #[test]
    fn every_narrow_float_survives_a_trip_through_float64() {
        for &dtype in DType::ALL {
            let Class::Mini(format) = dtype.class() else { continue };
            let width = (format.exponent + format.mantissa + 1).min(8 * dtype.size() as u32);
            for bits in (0..1 << width).filter(|&bits| !format.decode(bits).is_nan()) {
                assert_eq!(format.encode(format.decode(bits)), (bits, true), "{dtype}");
            }
        }
    }

    proptest! {
        #[test]
        fn the_vector_path_to_bfloat16_agrees_with_the_general_one(high: u16, low in 0x7ffe..0x8002u32) {
            for high in [high, 0x7f7f, 0xff7f, 0x7f80] {
                let bits = (u32::from(high) << 16) | low;
                let mut fast = [0; 2];
                let faithful = narrow_to_bfloat16(&bits.to_le_bytes(), &mut fast);
                let general = Cast::new(DType::Float32, DType::BFloat16, Casting::Checked);
                prop_assert_eq!((little_endian(&fast), faithful), general.convert(bits.into()));
            }
        }
    }
}
