//! The elements of any dtype as numbers that hold them exactly.

use std::borrow::Cow;
use std::collections::HashMap;

use serde_json::{Value as Json, json};
use shardkeep::engine::array::Cast;
use shardkeep::{Casting, DType};

use crate::text;

/// Of two numbers of one kind, the order is theirs.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Number {
    Integer(i128),
    Float(f64),
}

impl Number {
    pub fn text(self) -> String {
        match self {
            Self::Integer(value) => value.to_string(),
            Self::Float(value) => text::float(value),
        }
    }

    pub fn json(self) -> Json {
        match self {
            Self::Integer(value) => serde_json::Number::from_i128(value)
                .map_or_else(|| json!(value as f64), Json::Number),
            Self::Float(value) => text::float_json(value),
        }
    }
}

/// Booleans count.
pub fn is_integer(dtype: DType) -> bool {
    !dtype.component().is_float()
}

/// 2 for a complex dtype, and otherwise 1.
pub fn components(dtype: DType) -> usize {
    dtype.size() / dtype.component().size()
}

/// Holds the tables that widen narrow dtypes, which are worth making only once.
pub struct Decoder(HashMap<DType, Cast>);

impl Decoder {
    pub fn new(dtypes: impl IntoIterator<Item = DType>) -> Self {
        let mut casts = HashMap::new();
        for dtype in dtypes.into_iter().map(DType::component).filter(|dtype| dtype.size() < 4) {
            casts.entry(dtype).or_insert_with(|| Cast::new(dtype, wide(dtype), Casting::Unsafe));
        }
        Self(casts)
    }

    /// A complex element gives two.
    pub fn floats(&self, dtype: DType, bytes: &[u8]) -> Vec<f64> {
        if is_integer(dtype) {
            return self.integers(dtype, bytes).into_iter().map(|value| value as f64).collect();
        }
        match self.widen(dtype.component(), bytes) {
            (DType::Float32, bytes) => each(&bytes, |word| f32::from_le_bytes(word).into()),
            (_, bytes) => each(&bytes, f64::from_le_bytes),
        }
    }

    pub fn integers(&self, dtype: DType, bytes: &[u8]) -> Vec<i128> {
        match self.widen(dtype, bytes) {
            (DType::Int32, bytes) => each(&bytes, |word| i32::from_le_bytes(word).into()),
            (DType::UInt32, bytes) => each(&bytes, |word| u32::from_le_bytes(word).into()),
            (DType::Int64, bytes) => each(&bytes, |word| i64::from_le_bytes(word).into()),
            (_, bytes) => each(&bytes, |word| u64::from_le_bytes(word).into()),
        }
    }

    fn widen<'a>(&self, dtype: DType, bytes: &'a [u8]) -> (DType, Cow<'a, [u8]>) {
        let Some(cast) = self.0.get(&dtype) else { return (dtype, bytes.into()) };
        let mut widened = vec![0; bytes.len() / dtype.size() * wide(dtype).size()];
        // An unchecked cast does not fail.
        let _ = cast.run(bytes, &mut widened);
        (wide(dtype), widened.into())
    }
}

fn wide(narrow: DType) -> DType {
    if narrow.is_float() { DType::Float32 } else { DType::Int32 }
}

fn each<const SIZE: usize, T>(bytes: &[u8], decode: impl Fn([u8; SIZE]) -> T) -> Vec<T> {
    bytes.as_chunks().0.iter().copied().map(decode).collect()
}
