//! Floats of 16 bits or fewer, converted from and to `f64` with a single rounding.
//!
//! One parameterised implementation serves all of them: no crate has every format of ml_dtypes.

/// What a format has in place of IEEE 754's infinities and NaNs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Specials {
    Ieee,
    /// No infinity; the largest magnitude is NaN.
    NanAtTop,
    /// No infinity; the pattern of -0 is the only NaN.
    NanForNegativeZero,
    /// As `NanAtTop`, without a sign bit.
    Unsigned,
    /// Neither infinity nor NaN: overflow saturates.
    None,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Minifloat {
    pub exponent: u32,
    pub mantissa: u32,
    pub bias: i32,
    pub specials: Specials,
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl Minifloat {
    /// The pattern with every bit but the sign set.
    fn top(self) -> u32 {
        (1 << (self.exponent + self.mantissa)) - 1
    }

    fn largest(self) -> u32 {
        match self.specials {
            Specials::Ieee => self.top() - (1 << self.mantissa),
            Specials::NanAtTop | Specials::Unsigned => self.top() - 1,
            Specials::NanForNegativeZero | Specials::None => self.top(),
        }
    }

    pub fn decode(self, bits: u32) -> f64 {
        let magnitude = bits & self.top();
        let negative = bits > self.top();
        let (field, fraction) = (magnitude >> self.mantissa, magnitude % (1 << self.mantissa));
        let value = if magnitude > self.largest() {
            match self.specials {
                // Infinity, or a NaN whose payload moves to the top of the wider fraction.
                Specials::Ieee if self.mantissa > 4 || fraction == 0 => {
                    f64::from_bits((0x7ff << 52) | (u64::from(fraction) << (52 - self.mantissa)))
                }
                _ => f64::NAN,
            }
        } else if self.specials == Specials::NanForNegativeZero && negative && magnitude == 0 {
            f64::NAN
        } else if field == 0 && self.mantissa > 0 {
            f64::from(fraction) * power_of_two(1 - self.bias - self.mantissa as i32)
        } else {
            f64::from(fraction + (1 << self.mantissa))
                * power_of_two(field as i32 - self.bias - self.mantissa as i32)
        };
        if negative { -value } else { value }
    }

    /// The nearest pattern, ties to even, and whether nothing but rounding changed the value.
    pub fn encode(self, value: f64) -> (u32, bool) {
        let sign_bit = self.top() + 1;
        let sign = if value.is_sign_negative() { sign_bit } else { 0 };
        let infinity = self.largest() + 1;
        if value.is_nan() {
            return match self.specials {
                Specials::Ieee => (sign | infinity | (1 << (self.mantissa - 1)), true),
                Specials::NanAtTop => (sign | self.top(), true),
                Specials::NanForNegativeZero => (sign_bit, true),
                Specials::Unsigned => (self.top(), true),
                Specials::None => (sign ^ sign_bit, false),
            };
        }
        let lacks_zero = self.mantissa == 0;
        if self.specials == Specials::Unsigned && (value < 0.0 || (lacks_zero && value == 0.0)) {
            return (self.top(), false);
        }
        let magnitude = self.round(value.abs());
        if magnitude > u64::from(self.largest()) {
            return match self.specials {
                Specials::Ieee => (sign | infinity, value.is_infinite()),
                Specials::NanAtTop => (sign | self.top(), false),
                Specials::NanForNegativeZero => (sign_bit, false),
                Specials::Unsigned => (self.top(), false),
                Specials::None => (sign | self.top(), false),
            };
        }
        match self.specials {
            Specials::Unsigned => (magnitude as u32, true),
            Specials::NanForNegativeZero if magnitude == 0 => (0, true),
            _ => (sign | magnitude as u32, true),
        }
    }

    /// The pattern nearest to `magnitude`, were the exponent field unbounded above.
    fn round(self, magnitude: f64) -> u64 {
        let bits = magnitude.to_bits();
        let field = (bits >> 52) as i32 - 1023 + self.bias;
        let significand = (bits % (1 << 52)) | (1 << 52);
        let lowest_field = if self.mantissa > 0 { 1 } else { 0 };
        let subnormal_shift = (lowest_field - field).max(0) as u32;
        let shift = 52 - self.mantissa + subnormal_shift;
        if shift > 53 {
            return 0;
        }
        let rounded =
            (significand + (1 << (shift - 1)) - 1 + ((significand >> shift) & 1)) >> shift;
        // The leading one of `rounded` adds one to the field, as does a carry out of the fraction.
        (((field.max(lowest_field) as u64) << self.mantissa) + rounded)
            .saturating_sub(1 << self.mantissa)
    }
}
