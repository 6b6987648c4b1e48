//! Zarr's spellings of dtypes and fill values.

use serde_json::Value as Json;
use shardkeep_array::{Cast, Casting, DType};

use crate::error::{Result, damaged, unsupported};
use crate::{json, printable};

/// A dtype, and whether it is spelt as big-endian: `<f4` as in version 2, or a name like `bfloat16`.
pub(crate) fn dtype(spelling: &Json) -> Result<(DType, bool)> {
    let parse = |text: &str| {
        let Some(code) = text.strip_prefix(['<', '>', '|']) else {
            return Some((DType::from_name(text)?, false));
        };
        let (kind, size) = code.split_at_checked(1)?;
        let bits = u32::from(size.parse::<u8>().ok()?) * 8;
        let name = match kind {
            "b" if bits == 8 => "bool".into(),
            "i" => format!("int{bits}"),
            "u" => format!("uint{bits}"),
            "f" => format!("float{bits}"),
            "c" => format!("complex{bits}"),
            _ => return None,
        };
        Some((DType::from_name(&name)?, text.starts_with('>') && bits > 8))
    };
    spelling.as_str().and_then(parse).ok_or_else(|| {
        unsupported!("has the dtype {}, which is no number", printable(&spelling.to_string()))
    })
}

/// The bytes of a fill value, or `None` for `null`.
pub(super) fn fill_value(spelling: &Json, dtype: DType) -> Result<Option<Vec<u8>>> {
    let bytes = match spelling {
        Json::Null => return Ok(None),
        Json::Array(parts) => {
            let parts = parts.iter().map(|part| number(part, dtype.component()));
            parts.collect::<Option<Vec<_>>>().map(|parts| parts.concat())
        }
        _ => number(spelling, dtype),
    };
    let bytes = bytes.filter(|bytes| bytes.len() == dtype.size());
    bytes.map(Some).ok_or_else(|| damaged!("has a fill value that is no {dtype}"))
}

fn number(spelling: &Json, dtype: DType) -> Option<Vec<u8>> {
    let text = json::wrapped(spelling).or(spelling.as_str());
    if let Some(digits) = text.and_then(|text| text.strip_prefix("0x")) {
        return Some(u128::from_str_radix(digits, 16).ok()?.to_le_bytes()[..dtype.size()].into());
    }
    let (from, source) = if let Some(int) = spelling.as_i64().or(spelling.as_bool().map(i64::from))
    {
        (DType::Int64, int.to_le_bytes())
    } else if let Some(int) = text.and_then(|text| text.parse::<u64>().ok()) {
        (DType::UInt64, int.to_le_bytes())
    } else {
        (DType::Float64, spelling.as_f64().or_else(|| text?.parse().ok())?.to_le_bytes())
    };
    let mut bytes = vec![0; dtype.size()];
    // Floats are rounded, but no writer means 44 by the fill value 300.
    let casting = if dtype.name().contains("int") { Casting::Checked } else { Casting::Unsafe };
    Cast::new(from, dtype, casting).run(&source, &mut bytes).ok().map(|()| bytes)
}
