//! The element types of arrays, under NumPy's and ml_dtypes' names.

use std::fmt;

use crate::minifloat::{Minifloat, Specials};

/// How the bits of an element are to be read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Class {
    Bool,
    Int { bits: u32, signed: bool },
    Mini(Minifloat),
    Single,
    Double,
    Complex(DType),
}

const fn int(bits: u32) -> Class {
    Class::Int { bits, signed: true }
}

const fn uint(bits: u32) -> Class {
    Class::Int { bits, signed: false }
}

const fn float(exponent: u32, mantissa: u32, bias: i32, specials: Specials) -> Class {
    Class::Mini(Minifloat { exponent, mantissa, bias, specials })
}

macro_rules! dtypes {
    ($($variant:ident $name:literal $size:literal $class:expr;)*) => {
        /// An element type. Types narrower than a byte take a whole byte, in its low bits.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl DType {
            /// Every dtype.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The name that NumPy or ml_dtypes uses.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// Bytes per element.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => $size,)* }
            }

            pub(crate) const fn class(self) -> Class {
                match self { $(Self::$variant => $class,)* }
            }
        }
    };
}

dtypes! {
    Bool "bool" 1 Class::Bool;
    Int1 "int1" 1 int(1);
    Int2 "int2" 1 int(2);
    Int4 "int4" 1 int(4);
    Int8 "int8" 1 int(8);
    Int16 "int16" 2 int(16);
    Int32 "int32" 4 int(32);
    Int64 "int64" 8 int(64);
    UInt1 "uint1" 1 uint(1);
    UInt2 "uint2" 1 uint(2);
    UInt4 "uint4" 1 uint(4);
    UInt8 "uint8" 1 uint(8);
    UInt16 "uint16" 2 uint(16);
    UInt32 "uint32" 4 uint(32);
    UInt64 "uint64" 8 uint(64);
    Float4E2M1Fn "float4_e2m1fn" 1 float(2, 1, 1, Specials::None);
    Float6E2M3Fn "float6_e2m3fn" 1 float(2, 3, 1, Specials::None);
    Float6E3M2Fn "float6_e3m2fn" 1 float(3, 2, 3, Specials::None);
    Float8E3M4 "float8_e3m4" 1 float(3, 4, 3, Specials::Ieee);
    Float8E4M3 "float8_e4m3" 1 float(4, 3, 7, Specials::Ieee);
    Float8E4M3B11Fnuz "float8_e4m3b11fnuz" 1 float(4, 3, 11, Specials::NanForNegativeZero);
    Float8E4M3Fn "float8_e4m3fn" 1 float(4, 3, 7, Specials::NanAtTop);
    Float8E4M3Fnuz "float8_e4m3fnuz" 1 float(4, 3, 8, Specials::NanForNegativeZero);
    Float8E5M2 "float8_e5m2" 1 float(5, 2, 15, Specials::Ieee);
    Float8E5M2Fnuz "float8_e5m2fnuz" 1 float(5, 2, 16, Specials::NanForNegativeZero);
    Float8E5M3Fnu "float8_e5m3fnu" 1 float(5, 3, 15, Specials::Unsigned);
    Float8E8M0Fnu "float8_e8m0fnu" 1 float(8, 0, 127, Specials::Unsigned);
    BFloat16 "bfloat16" 2 float(8, 7, 127, Specials::Ieee);
    Float16 "float16" 2 float(5, 10, 15, Specials::Ieee);
    Float32 "float32" 4 Class::Single;
    Float64 "float64" 8 Class::Double;
    BComplex32 "bcomplex32" 4 Class::Complex(DType::BFloat16);
    Complex32 "complex32" 4 Class::Complex(DType::Float16);
    Complex64 "complex64" 8 Class::Complex(DType::Float32);
    Complex128 "complex128" 16 Class::Complex(DType::Float64);
}

impl DType {
    /// The dtype of that [`name`](Self::name).
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.name() == name)
    }

    /// Whether this is a real floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self.class(), Class::Mini(_) | Class::Single | Class::Double)
    }

    /// Whether this is a real floating-point type of at least 16 bits, which needs no scale.
    pub const fn is_wide_float(self) -> bool {
        self.is_float() && self.size() > 1
    }

    /// A float that holds every number of two. Neither float16 nor bfloat16 does so for the other.
    pub fn common_float(self, other: Self) -> Self {
        let wider = std::cmp::max_by_key(self, other, |dtype| dtype.size());
        if self != other && self.size() == other.size() { Self::Float32 } else { wider }
    }

    /// The type of each half of a complex number. Any other type is its own component.
    pub const fn component(self) -> Self {
        match self.class() {
            Class::Complex(component) => component,
            _ => self,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
