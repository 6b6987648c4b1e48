//! Decodes the header of a file, and the index of several.

use std::ops::Range;

use serde::Deserialize;
use serde_json::{Map, Value as Json};
use shardkeep_array::{Dims, byte_size};

use super::DTYPES;
use crate::error::{Result, damaged, ensure};
use crate::{ArrayInfo, RawArray, Role, Tree, Value, json, limits, path, printable};

/// The format's own limit.
pub(super) const HEADER_BYTES: u64 = 100_000_000;
/// The key of a header that names no tensor.
pub const METADATA: &str = "__metadata__";

#[derive(Deserialize)]
struct Tensor {
    dtype: String,
    shape: Dims,
    data_offsets: (u64, u64),
}

#[derive(Debug)]
pub struct Header {
    pub tensors: Vec<(String, RawArray)>,
    pub metadata: Tree<usize>,
}

impl Header {
    /// Whether a file that starts with these bytes looks like one of this format.
    pub fn is_announced_by(start: &[u8]) -> bool {
        matches!(start, [_, _, _, _, 0, 0, 0, 0, b'{', ..])
    }

    /// Where the header lies in a file of `size` bytes that has this `start`.
    pub fn range(start: &[u8], size: u64) -> Result<Range<u64>> {
        let length = start.first_chunk().ok_or_else(|| damaged!("is truncated"))?;
        let length = u64::from_le_bytes(*length);
        if length > HEADER_BYTES {
            ensure!(start.get(8) == Some(&b'{'), "does not start as a safetensors file does");
            return Err(damaged!("has a header of more than {HEADER_BYTES} bytes"));
        }
        ensure!(8 + length <= size, "is truncated within its header");
        Ok(8..8 + length)
    }

    /// Decodes the header of a file of `size` bytes.
    pub fn decode(bytes: &[u8], size: u64) -> Result<Self> {
        let mut fields: Map<String, Json> = json::parse(bytes)?;
        let metadata = metadata(fields.shift_remove(METADATA))?;
        let start = 8 + bytes.len() as u64;
        let tensor = |(name, fields): (String, Json)| {
            tensor(&name, &fields, start).map(|array| (name, array))
        };
        let tensors = fields.into_iter().map(tensor).collect::<Result<Vec<_>>>()?;
        let mut ranges: Vec<_> = tensors.iter().flat_map(|(_, array)| &array.parts).collect();
        ranges.sort_unstable_by_key(|range| (range.start, range.end));
        let end =
            ranges.iter().try_fold(start, |end, next| (next.start == end).then_some(next.end));
        let end = end.ok_or_else(|| damaged!("has tensors that overlap or leave a gap"))?;
        ensure!(end <= size, "is truncated to {size} of its {end} bytes");
        ensure!(end == size, "has {size} bytes and not {end}");
        Ok(Self { tensors, metadata })
    }
}

fn metadata(given: Option<Json>) -> Result<Tree<usize>> {
    given.filter(|json| !json.is_null()).map_or(Ok(Tree::dict::<Value>([])), |j| json::to_tree(&j))
}

fn tensor(name: &str, fields: &Json, start: u64) -> Result<RawArray> {
    let malformed = || damaged!("has a malformed entry for {}", printable(name));
    let Tensor { dtype, shape, data_offsets: (from, to) } =
        Tensor::deserialize(fields).map_err(|_| malformed())?;
    limits::check_rank(shape.len())?;
    let end = start.checked_add(to).filter(|_| from <= to).ok_or_else(malformed)?;
    let info = match DTYPES.iter().find(|known| known.0 == dtype) {
        Some(&(_, dtype)) if byte_size(&shape, dtype.size()) == Some((to - from) as usize) => {
            ArrayInfo { shape, dtype, role: Role::Array }
        }
        Some(_) => return Err(malformed()),
        None => {
            let reason =
                format!("has the dtype {}, which Shardkeep cannot read", printable(&dtype));
            ArrayInfo::unreadable(shape, reason)
        }
    };
    Ok(RawArray { info, parts: std::iter::once(start + from..end).collect() })
}

/// The index of a Hugging Face model in parts, such as `model.safetensors.index.json`.
#[derive(Debug)]
pub struct Index {
    /// Each tensor's name, and the file that has it.
    pub tensors: Vec<(String, String)>,
}

impl Index {
    /// Whether `name` is that of an index of files that end in `suffix`. It may name a variant, as
    /// `model.safetensors.index.fp16.json` does.
    pub fn is_named(name: &str, suffix: &str) -> bool {
        let ending = name.rsplit_once(suffix).map_or("", |(_, ending)| ending);
        ending.starts_with('.') && ending.contains(".index.") && ending.ends_with(".json")
    }

    /// The number of parts that a file's name gives: 4 for `model-00001-of-00004.safetensors`.
    pub fn part_count(name: &str) -> Option<u64> {
        let (before, after) = name.rsplit_once("-of-")?;
        let count = after.split(|c: char| !c.is_ascii_digit()).next()?;
        count.parse().ok().filter(|_| before.ends_with(|c: char| c.is_ascii_digit()))
    }

    /// Those of a folder's `names` that may each be a whole model, in files that end in `suffix`.
    /// A variant's index stands for its parts. If there is a plain index, all else is ignored.
    pub fn models<'a>(names: impl Iterator<Item = &'a str>, suffix: &str) -> Vec<&'a str> {
        let (indexes, others): (Vec<_>, Vec<_>) =
            names.partition(|name| Self::is_named(name, suffix));
        let plain_ending = format!("{suffix}.index.json");
        let (plain, variants): (Vec<_>, Vec<_>) =
            indexes.into_iter().partition(|name| name.ends_with(&plain_ending));
        if !plain.is_empty() {
            return plain;
        }
        let is_listed_part = |name: &str| !variants.is_empty() && Self::part_count(name).is_some();
        let files =
            others.into_iter().filter(|name| name.ends_with(suffix) && !is_listed_part(name));
        variants.iter().copied().chain(files).collect()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Fields {
            weight_map: Map<String, Json>,
        }

        let entry = |(name, file): (String, Json)| {
            let Json::String(file) = file else {
                return Err(damaged!("names no file for {}", printable(&name)));
            };
            ensure!(path::is_inside(&file), "leads outside its folder, to {}", printable(&file));
            Ok((name, file))
        };
        let tensors = json::parse::<Fields>(bytes)?.weight_map.into_iter().map(entry);
        Ok(Self { tensors: tensors.collect::<Result<_, _>>()? })
    }
}
