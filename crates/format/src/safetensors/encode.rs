//! Encodes the header of a file, and the names and the index of a Hugging Face folder.

use std::collections::BTreeMap;

use serde_json::{Map, Value as Json, json};
use shardkeep_array::DType;

use super::DTYPES;
use super::header::HEADER_BYTES;
pub use super::header::METADATA;
use crate::error::{Result, ensure};
use crate::json::has_more_values;
use crate::{ArrayInfo, limits};

/// The file of a folder that has only one.
pub const WHOLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
/// The file of an adapter, which PEFT never splits.
pub const ADAPTER: &str = "adapter_model.safetensors";

pub fn dtype_name(dtype: DType) -> Option<&'static str> {
    DTYPES.iter().find(|known| known.1 == dtype).map(|known| known.0)
}

/// All that comes before the elements of `tensors`, which follow in this order without gaps.
pub fn header<'a>(
    tensors: impl Iterator<Item = (&'a str, &'a ArrayInfo)>,
    metadata: &BTreeMap<String, String>,
) -> Result<Vec<u8>> {
    let mut entries = Map::new();
    let mut end = 0;
    if !metadata.is_empty() {
        entries.insert(METADATA.into(), json!(metadata));
    }
    for (name, info) in tensors {
        let dtype = dtype_name(info.dtype);
        let offsets = [end, end + info.nbytes()];
        ensure!(dtype.is_some(), "cannot have the dtype {}", info.dtype);
        entries.insert(
            name.into(),
            json!({"dtype": dtype, "shape": info.shape, "data_offsets": offsets}),
        );
        end = offsets[1];
    }
    let mut text = Json::from(entries).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    let fits = text.len() as u64 <= HEADER_BYTES;
    ensure!(fits, "cannot have a header of more than {HEADER_BYTES} bytes");
    let most = limits::NODES;
    ensure!(!has_more_values(&text, most), "cannot have a header of more than {most} values");
    Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
}

/// `number` counts from 0. A `suffix` is eight hexadecimal digits.
pub fn shard_name(number: usize, count: usize, suffix: Option<&str>) -> String {
    let suffix = suffix.map_or(String::new(), |digits| format!("-{digits}"));
    format!("model-{:05}-of-{count:05}{suffix}.safetensors", number + 1)
}

/// Accepts only what [`shard_name`] gives, since clean-up deletes what this accepts.
pub fn is_shard_name(name: &str) -> bool {
    let respelt = || {
        let parts: Vec<_> = name.strip_suffix(".safetensors")?.split('-').collect();
        let is_id = |id: &&str| id.len() == 8 && id.bytes().all(|digit| digit.is_ascii_hexdigit());
        let number = parts.get(1)?.parse::<usize>().ok()?.checked_sub(1)?;
        Some(shard_name(number, parts.get(3)?.parse().ok()?, parts.get(4).copied().filter(is_id)))
    };
    respelt().is_some_and(|respelt| respelt == name)
}

/// The index of a folder, from each tensor's name and file, and the bytes in all of them.
pub fn index<'a>(weight_map: impl Iterator<Item = (&'a str, &'a str)>, nbytes: u64) -> Vec<u8> {
    let weight_map: Map<_, _> =
        weight_map.map(|(tensor, file)| (tensor.into(), file.into())).collect();
    format!("{:#}\n", json!({"metadata": {"total_size": nbytes}, "weight_map": weight_map}))
        .into_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_only_resemble_a_shards_are_none() {
        assert!(is_shard_name("model-00001-of-00002.safetensors"));
        assert!(is_shard_name(&shard_name(11, 12, Some("0123abcd"))));
        for stem in ["model", "model-1-of-2", "lora-00001-of-00002", "model-00001-of-00002-old"] {
            assert!(!is_shard_name(&format!("{stem}.safetensors")), "{stem}");
        }
    }
}
