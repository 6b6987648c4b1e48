//! The metadata of a new array, and what only a writer needs of any array's.

use std::ffi::CString;

use serde_json::{Value as Json, json};
use shardkeep_array::DType;

use super::Version;
use crate::error::{Result, damaged};
use crate::json;

/// The `.zarray` or `zarr.json` of a row-major array, with or without zstd.
pub fn document(
    version: Version,
    shape: &[usize],
    chunks: &[usize],
    dtype: DType,
    compressed: bool,
) -> String {
    fields(version, shape, chunks, dtype, compressed).to_string()
}

/// The same in version 3, with a CRC-32C after each chunk.
pub fn checked_document(
    shape: &[usize],
    chunks: &[usize],
    dtype: DType,
    compressed: bool,
) -> String {
    let mut document = fields(Version::V3, shape, chunks, dtype, compressed);
    if let Json::Array(codecs) = &mut document["codecs"] {
        codecs.push(json!({"name": "crc32c"}));
    }
    document.to_string()
}

fn fields(
    version: Version,
    shape: &[usize],
    chunks: &[usize],
    dtype: DType,
    compressed: bool,
) -> Json {
    match version {
        Version::V2 => json!({
            "chunks": chunks,
            "compressor": compressed.then(|| json!({"id": "zstd", "level": 1})),
            "dimension_separator": ".",
            "dtype": numpy_spelling(dtype).unwrap_or_else(|| dtype.name().into()),
            "fill_value": null,
            "filters": null,
            "order": "C",
            "shape": shape,
            "zarr_format": 2,
        }),
        Version::V3 => {
            let codecs = [
                json!({"name": "bytes", "configuration": {"endian": "little"}}),
                json!({"name": "zstd", "configuration": {"checksum": false, "level": 1}}),
            ];
            json!({
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
                "chunk_key_encoding": {"name": "default"},
                "codecs": codecs[..=usize::from(compressed)],
                "data_type": dtype.name(),
                "fill_value": match dtype {
                    DType::Bool => json!(false),
                    // It has no zero.
                    DType::Float8E8M0Fnu => json!("0x00"),
                    _ if dtype.component() != dtype => json!([0, 0]),
                    _ => json!(0),
                },
                "node_type": "array",
                "shape": shape,
                "zarr_format": 3,
            })
        }
    }
}

/// `<f4` and the like, for the dtypes that NumPy itself has.
fn numpy_spelling(dtype: DType) -> Option<String> {
    use DType::*;
    let kind = match dtype {
        Bool => 'b',
        Int8 | Int16 | Int32 | Int64 => 'i',
        UInt8 | UInt16 | UInt32 | UInt64 => 'u',
        Float16 | Float32 | Float64 => 'f',
        Complex64 | Complex128 => 'c',
        _ => return None,
    };
    Some(format!("{}{kind}{}", if dtype.size() == 1 { '|' } else { '<' }, dtype.size()))
}

/// The settings of a compressor that its streams can be decoded without.
#[derive(Clone, Debug)]
pub struct Effort {
    /// Whether zstd only frames a chunk, unless most of its bytes repeat.
    pub favours_speed: bool,
    pub(super) level: i32,
    pub(super) blosc_codec: CString,
    pub(super) blosc_shuffle: i32,
    pub(super) blosc_item_size: usize,
    pub(super) blosc_block_size: usize,
}

impl Effort {
    /// What `document`, whose elements are `dtype`, asks for.
    pub fn of(document: &[u8], dtype: DType) -> Result<Self> {
        let document: Json = json::parse(document)?;
        let settings = compressor(&document["codecs"]).unwrap_or(&document["compressor"]);
        let level = settings["level"].as_i64().or(settings["clevel"].as_i64()).unwrap_or(1);
        let size = |name: &str| settings[name].as_u64().map(|size| size as usize);
        let shuffle = &settings["shuffle"];
        Ok(Self {
            favours_speed: false,
            level: level.try_into().map_err(|_| damaged!("has an impossible level"))?,
            blosc_codec: CString::new(settings["cname"].as_str().unwrap_or("lz4"))
                .map_err(|_| damaged!("has an impossible codec"))?,
            blosc_shuffle: match (shuffle.as_i64(), shuffle.as_str()) {
                (Some(0), _) | (_, Some("noshuffle")) => 0,
                (Some(2), _) | (_, Some("bitshuffle")) => 2,
                (Some(-1), _) if dtype.size() == 1 => 2,
                _ => 1,
            },
            blosc_item_size: size("typesize").unwrap_or(dtype.size()).max(1),
            blosc_block_size: size("blocksize").unwrap_or(0),
        })
    }
}

fn compressor(codecs: &Json) -> Option<&Json> {
    codecs.as_array()?.iter().find_map(|codec| match codec["name"].as_str()? {
        "sharding_indexed" => compressor(&codec["configuration"]["codecs"]),
        "bytes" | "transpose" | "crc32c" => None,
        _ => Some(&codec["configuration"]),
    })
}
