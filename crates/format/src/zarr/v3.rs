//! The `zarr.json` of version 3.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use shardkeep_array::Dims;

use super::metadata::separator;
use super::{Compression, Encoding, Metadata, Sharding, Version, element};
use crate::error::{Result, damaged, ensure, unsupported};
use crate::{FormatError, limits, printable};

#[derive(Deserialize)]
pub(super) struct ArrayDocument {
    zarr_format: u64,
    shape: Dims,
    data_type: Json,
    chunk_grid: Json,
    chunk_key_encoding: Json,
    fill_value: Json,
    codecs: Vec<Json>,
    #[serde(default)]
    storage_transformers: Vec<Json>,
}

/// The name of a codec, a grid or a key encoding, which may be all that there is of it.
fn name(extension: &Json) -> &str {
    extension.as_str().or(extension["name"].as_str()).unwrap_or_default()
}

fn setting<T: DeserializeOwned>(extension: &Json, key: &str) -> Result<T> {
    T::deserialize(&extension["configuration"][key])
        .map_err(|_| damaged!("has a malformed {key} in {}", printable(name(extension))))
}

fn unknown(what: &str, extension: &Json) -> FormatError {
    unsupported!("uses the {what} {:?} in a way that Shardkeep cannot read", name(extension))
}

impl ArrayDocument {
    pub fn resolve(self) -> Result<Metadata> {
        ensure!(self.zarr_format == 3, "is not of zarr version 3");
        limits::check_rank(self.shape.len())?;
        if let Some(transformer) = self.storage_transformers.first() {
            return Err(unknown("storage transformer", transformer));
        }
        if name(&self.chunk_grid) != "regular" {
            return Err(unknown("chunk grid", &self.chunk_grid));
        }
        let (prefixed_keys, default) = match name(&self.chunk_key_encoding) {
            "default" => (true, '/'),
            "v2" => (false, '.'),
            _ => return Err(unknown("key encoding", &self.chunk_key_encoding)),
        };
        let (dtype, _) = element::dtype(&self.data_type)?;
        let (codecs, sharding) = match &self.codecs[..] {
            [codec] if name(codec) == "sharding_indexed" => {
                (setting(codec, "codecs")?, Some(sharding(codec)?))
            }
            _ => (self.codecs, None),
        };
        let mut encoding = encoding(&codecs, self.shape.len())?;
        encoding.big_endian &= dtype.size() > 1;
        Ok(Metadata {
            version: Version::V3,
            shape: self.shape,
            dtype,
            chunks: setting(&self.chunk_grid, "chunk_shape")?,
            fill_value: element::fill_value(&self.fill_value, dtype)?,
            encoding,
            sharding,
            prefixed_keys,
            separator: separator(setting(&self.chunk_key_encoding, "separator")?, default)?,
        })
    }
}

fn sharding(codec: &Json) -> Result<Sharding> {
    let codecs: Vec<Json> = setting(codec, "index_codecs")?;
    let index = encoding(&codecs, 0)?;
    if name(&codecs[0]) != "bytes" || index.big_endian || index.compression != Compression::None {
        return Err(unknown("codec", codec));
    }
    let location: Option<String> = setting(codec, "index_location")?;
    ensure!(
        matches!(location.as_deref(), None | Some("start" | "end")),
        "has no place for indexes"
    );
    Ok(Sharding {
        chunks: setting(codec, "chunk_shape")?,
        index_at_start: location.as_deref() == Some("start"),
        index_crc32c: index.crc32c,
    })
}

/// Reads transpositions, then `bytes`, then at most one compressor, then at most one checksum.
fn encoding(mut codecs: &[Json], rank: usize) -> Result<Encoding> {
    let mut encoding = Encoding { order: (0..rank).collect(), ..Encoding::default() };
    while let [codec, rest @ ..] = codecs
        && name(codec) == "transpose"
    {
        let order: Dims = match codec["configuration"]["order"].as_str() {
            Some("C") => (0..rank).collect(),
            Some("F") => (0..rank).rev().collect(),
            _ => setting(codec, "order")?,
        };
        let is_permutation = order.len() == rank && (0..rank).all(|axis| order.contains(&axis));
        ensure!(is_permutation, "has a transposition that does not fit its array");
        encoding.order = order.iter().map(|&axis| encoding.order[axis]).collect();
        codecs = rest;
    }
    let [bytes, rest @ ..] = codecs else { return Err(damaged!("has no codec for its elements")) };
    if name(bytes) != "bytes" {
        return Err(unknown("codec", bytes));
    }
    encoding.big_endian = match setting::<Option<String>>(bytes, "endian")?.as_deref() {
        None | Some("little") => false,
        Some("big") => true,
        Some(_) => return Err(damaged!("has an unknown byte order")),
    };
    encoding.crc32c = rest.last().is_some_and(|codec| name(codec) == "crc32c");
    match &rest[..rest.len() - usize::from(encoding.crc32c)] {
        [] => {}
        [codec] => encoding.compression = Compression::named(name(codec), &codec["configuration"])?,
        [codec, ..] => return Err(unknown("codec", codec)),
    }
    Ok(encoding)
}
