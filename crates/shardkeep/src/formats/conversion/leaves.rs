//! What the formats of other programs have in common: numbers as arrays, and refusals by name.

use std::fmt::Display;

use shardkeep_array::DType;
use shardkeep_format::{ArrayInfo, Role, Tree, Value, abridge, json};

use super::Conversion;
use crate::error::Hint;
use crate::read::Format;
use crate::{Error, Result};

const MOST_NAMED: usize = 10;

pub(crate) enum Elements {
    /// An array of the source.
    Stored(usize),
    Given(Vec<u8>),
}

/// A leaf as an array: a Python number becomes the one without axes that NumPy would make of it.
pub(crate) fn as_array(
    conversion: &Conversion<'_>,
    leaf: &Tree<usize>,
) -> Option<(ArrayInfo, Elements)> {
    let (dtype, bytes) = match *leaf {
        Tree::Array(array) => return Some((conversion.info(array), Elements::Stored(array))),
        Tree::Value(Value::Bool(value)) => (DType::Bool, vec![u8::from(value)]),
        Tree::Value(Value::Int(value)) => (DType::Int64, value.to_le_bytes().into()),
        Tree::Value(Value::Float(value)) => (DType::Float64, value.to_le_bytes().into()),
        _ => return None,
    };
    let info = ArrayInfo { shape: Default::default(), dtype, role: Role::Scalar };
    Some((info, Elements::Given(bytes)))
}

/// What a leaf is that [`as_array`] does not take.
pub(crate) fn kind(leaf: &Tree<usize>) -> &'static str {
    match leaf {
        Tree::Value(Value::BigInt(_)) => "an integer of more than 64 bits",
        Tree::Value(Value::Complex(..)) => "a Python complex number",
        Tree::Value(Value::Str(_)) => "a string",
        Tree::Value(Value::Bytes(_)) => "a byte string",
        Tree::Placeholder => "the placeholder of a function",
        _ => "a value of no known kind",
    }
}

/// All that a format cannot hold, so that one error lists it.
#[derive(Default)]
pub(crate) struct Refusals {
    lines: Vec<String>,
    of_leaves: bool,
    of_metadata: bool,
}

impl Refusals {
    /// `name` is printable.
    pub fn leaf(&mut self, name: impl Display, what: impl Display) {
        self.lines.push(format!("{name}: {what}"));
        self.of_leaves = true;
    }

    pub fn metadata(&mut self, name: impl Display, what: impl Display) {
        self.lines.push(format!("{name}: {what}"));
        self.of_metadata = true;
    }

    /// The metadata or the metrics that are called `name`, as JSON.
    pub fn json(&mut self, name: &str, tree: &Tree<usize>) -> String {
        json::encode(tree).unwrap_or_else(|under| {
            self.metadata(format!("{name}{under}"), "a key or a value that JSON lacks");
            String::new()
        })
    }

    /// Leaves out the advice that only a conversion can follow.
    pub fn without_hints(self) -> Self {
        Self { lines: self.lines, ..Self::default() }
    }

    pub fn check(self, format: Format) -> Result<()> {
        if self.lines.is_empty() {
            return Ok(());
        }
        let count = self.lines.len();
        let lines = abridge(self.lines, count, MOST_NAMED).join("\n  ");
        let mut error = Error::unsupported(format!("{format} cannot hold:\n  {lines}"));
        if self.of_leaves {
            error = error.with_hint(Hint::ChangeLeaves);
        }
        if self.of_metadata {
            error = error.with_hint(Hint::DropMetadata);
        }
        Err(error)
    }
}
