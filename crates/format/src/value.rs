//! Plain values: the keys of a tree, and the leaves that are not arrays.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};

use serde::de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value as Json, json};

/// A key, or a leaf that is no array. Floats are compared by their bits.
#[derive(Clone, Debug, Serialize)]
#[serde(into = "Json")]
#[non_exhaustive]
pub enum Value {
    /// Python's `None`.
    None,
    /// A truth value.
    Bool(bool),
    /// An integer that fits 64 bits.
    Int(i64),
    /// Any other integer, in lower-case hexadecimal: `0x…` or `-0x…`.
    BigInt(String),
    /// A float.
    Float(f64),
    /// A real and an imaginary part.
    Complex(f64, f64),
    /// Text.
    Str(String),
    /// A byte string.
    Bytes(Vec<u8>),
    /// A key made of several values.
    Tuple(Vec<Value>),
}

impl Value {
    pub(crate) fn from_unsigned(value: u64) -> Self {
        i64::try_from(value).map_or_else(|_| Self::BigInt(format!("{value:#x}")), Self::Int)
    }

    /// What equality, order and hashing look at.
    fn identity(&self) -> (u8, [i64; 2], &[u8], &[Self]) {
        let bits = |value: &f64| value.to_bits() as i64;
        match self {
            Self::None => (0, [0; 2], &[], &[]),
            Self::Bool(value) => (1, [i64::from(*value), 0], &[], &[]),
            Self::Int(value) => (2, [*value, 0], &[], &[]),
            Self::BigInt(digits) => (3, [0; 2], digits.as_bytes(), &[]),
            Self::Float(value) => (4, [bits(value), 0], &[], &[]),
            Self::Complex(real, imaginary) => (5, [bits(real), bits(imaginary)], &[], &[]),
            Self::Str(text) => (6, [0; 2], text.as_bytes(), &[]),
            Self::Bytes(bytes) => (7, [0; 2], bytes, &[]),
            Self::Tuple(items) => (8, [0; 2], &[], items),
        }
    }

    /// How many tuples are nested here.
    pub(crate) fn depth(&self) -> usize {
        match self {
            Self::Tuple(items) => 1 + items.iter().map(Self::depth).max().unwrap_or(0),
            _ => 0,
        }
    }

    /// About how many bytes this adds to a name.
    pub(crate) fn name_bytes(&self) -> usize {
        let (_, _, bytes, items) = self.identity();
        1 + bytes.len().max(1) + items.iter().map(Self::name_bytes).sum::<usize>()
    }

    /// Whether a `BigInt` in here is spelt as the format demands.
    pub(crate) fn is_well_formed(&self) -> bool {
        match self {
            Self::BigInt(text) => (text.strip_prefix("0x").or(text.strip_prefix("-0x")))
                .is_some_and(|digits| {
                    !digits.is_empty() && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
                }),
            Self::Tuple(items) => items.iter().all(Self::is_well_formed),
            _ => true,
        }
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Value {}

impl PartialOrd for Value {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Value {
    fn cmp(&self, other: &Self) -> Ordering {
        self.identity().cmp(&other.identity())
    }
}

impl Hash for Value {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Str(text.to_owned())
    }
}

impl From<i64> for Value {
    fn from(value: i64) -> Self {
        Self::Int(value)
    }
}

/// The value as a part of a leaf's name.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("None"),
            Self::Bool(value) => f.write_str(if *value { "True" } else { "False" }),
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Complex(real, imaginary) => write!(f, "{real:?}{imaginary:+?}j"),
            Self::BigInt(text) | Self::Str(text) => f.write_str(text),
            Self::Bytes(bytes) => write!(f, "b'{}'", bytes.escape_ascii()),
            Self::Tuple(items) => {
                let items: Vec<_> = items.iter().map(Self::to_string).collect();
                write!(f, "({})", items.join(", "))
            }
        }
    }
}

/// `text` with its control characters escaped, so that a terminal shows them and does not obey them.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let turns_text = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        let breaks_xml = matches!(c, '\u{fffe}' | '\u{ffff}');
        if c.is_control() || turns_text || breaks_xml {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

fn float_to_json(value: f64) -> Json {
    if value.is_finite() {
        json!(value)
    } else {
        json!({"float": format!("{:016x}", value.to_bits())})
    }
}

impl From<Value> for Json {
    fn from(value: Value) -> Self {
        match value {
            Value::None => Self::Null,
            Value::Bool(value) => value.into(),
            Value::Int(value) => value.into(),
            Value::BigInt(digits) => json!({"int": digits}),
            Value::Float(value) => float_to_json(value),
            Value::Complex(real, imaginary) => {
                json!({"complex": [float_to_json(real), float_to_json(imaginary)]})
            }
            Value::Str(text) => text.into(),
            Value::Bytes(bytes) => json!({"bytes": hex::encode(bytes)}),
            Value::Tuple(items) => items.into(),
        }
    }
}

/// By hand, since a detour through generic JSON would take several times the memory.
impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

fn malformed<E: de::Error>() -> E {
    E::custom("a malformed value")
}

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::None)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(Value::Bool(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(Value::Int(value))
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<Value, E> {
        value.try_into().map(Value::Int).map_err(|_| malformed())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(Value::Float(value))
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let items = std::iter::from_fn(|| items.next_element().transpose());
        items.collect::<Result<_, _>>().map(Value::Tuple)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Value, A::Error> {
        let (tag, content) = fields.next_entry::<String, _>()?.ok_or_else(malformed)?;
        while fields.next_entry::<IgnoredAny, IgnoredAny>()?.is_some() {}
        tagged(&tag, content).ok_or_else(malformed)
    }
}

fn tagged(tag: &str, content: Value) -> Option<Value> {
    Some(match (tag, content) {
        ("int", Value::Str(digits)) => Value::BigInt(digits),
        ("bytes", Value::Str(digits)) => Value::Bytes(hex::decode(digits).ok()?),
        ("float", Value::Str(digits)) => {
            Value::Float(f64::from_bits(u64::from_str_radix(&digits, 16).ok()?))
        }
        ("complex", Value::Tuple(parts)) => match parts[..] {
            [Value::Float(real), Value::Float(imaginary)] => Value::Complex(real, imaginary),
            _ => return None,
        },
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn values_keep_their_type_and_bits_in_json(bits: u64, int: i64, text: String, bytes: Vec<u8>) {
            let value = Value::Tuple(vec![
                Value::Float(f64::from_bits(bits)),
                Value::Complex(-0.0, f64::from_bits(bits | (0x7ff << 52))),
                Value::Float(int as f64),
                Value::Int(int),
                Value::Str(text),
                Value::Bytes(bytes),
                Value::BigInt("-0x10000000000000000".into()),
            ]);
            let json = serde_json::to_string(&value).unwrap();
            prop_assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), value);
        }
    }

    #[test]
    fn escape_sequences_are_shown_and_not_sent() {
        assert_eq!(printable("a\x1b[2J\né"), "a\\u{1b}[2J\\né");
    }
}
