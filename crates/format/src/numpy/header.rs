//! The header of a `.npy` file: a signature, a version, a length, and a Python dict as text.

use std::io::{self, Read};

use serde::Deserialize;
use serde_json::Value as Json;
use shardkeep_array::{DType, Dims};

use crate::error::{Result, damaged, ensure, unsupported};
use crate::zarr::{Encoding, Metadata, element};
use crate::{FormatError, json, limits};

pub const MAGIC: &[u8] = b"\x93NUMPY";

#[derive(Debug, Deserialize)]
pub struct Header {
    descr: Json,
    fortran_order: bool,
    pub shape: Dims,
    /// Bytes before the elements.
    #[serde(skip)]
    pub length: usize,
}

impl Header {
    pub fn decode(mut stream: impl Read) -> Result<Self> {
        let mut start = [0; 8];
        let mut length = [0; 4];
        stream.read_exact(&mut start).map_err(truncated)?;
        ensure!(start.starts_with(MAGIC), "has other bytes where a NumPy array should start");
        let width = match start[6] {
            1 => 2,
            2 | 3 => 4,
            other => return Err(unsupported!("is of version {other} of NumPy's format")),
        };
        stream.read_exact(&mut length[..width]).map_err(truncated)?;
        let length = u32::from_le_bytes(length) as usize;
        let most = limits::NUMPY_HEADER_BYTES;
        ensure!(length <= most, "has an array with a header of more than {most} bytes");
        let mut text = vec![0; length];
        stream.read_exact(&mut text).map_err(truncated)?;
        let header: Self = json::parse(as_json(&String::from_utf8_lossy(&text)).as_bytes())
            .map_err(|_| damaged!("has an array with a malformed header"))?;
        Ok(Self { length: start.len() + width + length, ..header })
    }

    /// The array as one chunk, which is stored as `encoding` says but for the order of its bytes.
    pub fn metadata(&self, encoding: Encoding) -> Result<Metadata> {
        let (dtype, big_endian) = match self.descr.as_str() {
            // NumPy has no name for bfloat16. `jax.numpy.load` takes two raw bytes for it too.
            Some("<V2" | "|V2") => (DType::BFloat16, false),
            Some("|O" | "|O8") => {
                return Err(unsupported!("holds Python objects, which Shardkeep cannot read"));
            }
            _ => element::dtype(&self.descr)?,
        };
        let axes = 0..self.shape.len();
        let order = if self.fortran_order { axes.rev().collect() } else { axes.collect() };
        Metadata::one_chunk(self.shape.clone(), dtype, Encoding { order, big_endian, ..encoding })
    }
}

pub(super) fn truncated(_: io::Error) -> FormatError {
    damaged!("is truncated or damaged within the header of an array")
}

/// Respells a literal of dicts, lists, tuples, strings, integers and truth values.
fn as_json(literal: &str) -> String {
    let mut out = String::new();
    let mut letters = literal.chars();
    while let Some(letter) = letters.next() {
        match letter {
            '\'' | '"' => {
                let mut text = String::new();
                while let Some(inner) = letters.next().filter(|&inner| inner != letter) {
                    text.extend(if inner == '\\' { letters.next() } else { Some(inner) });
                }
                out += &Json::String(text).to_string();
            }
            '(' => out.push('['),
            ')' | ']' | '}' => {
                out.truncate(out.strip_suffix(',').map_or(out.len(), str::len));
                out.push(if letter == '}' { '}' } else { ']' });
            }
            // Python 2 marked long integers.
            'L' | ' ' => {}
            _ => out.push(letter.to_ascii_lowercase()),
        }
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn literals_of_python_2_and_of_records_become_json() {
        let literal = r#"{'descr': [("it's (", '<f4', (2L,))], 'a': False, 'shape': (), }  "#;
        assert_eq!(as_json(literal), r#"{"descr":[["it's (","<f4",[2]]],"a":false,"shape":[]}"#);
    }
}
