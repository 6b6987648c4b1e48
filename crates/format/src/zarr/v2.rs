//! The `.zarray` of version 2.

use serde::Deserialize;
use serde_json::Value as Json;
use shardkeep_array::Dims;

use super::metadata::separator;
use super::{Compression, Encoding, Metadata, Version, element};
use crate::error::{Result, ensure, unsupported};

#[derive(Deserialize)]
pub(super) struct ArrayDocument {
    zarr_format: u64,
    shape: Dims,
    chunks: Dims,
    dtype: Json,
    // Required, though it may be null: without it compressed bytes would pass for elements.
    compressor: Json,
    fill_value: Json,
    order: char,
    filters: Option<Vec<Json>>,
    dimension_separator: Option<char>,
}

impl ArrayDocument {
    pub fn resolve(self) -> Result<Metadata> {
        ensure!(self.zarr_format == 2, "is not of zarr version 2");
        ensure!(matches!(self.order, 'C' | 'F'), "has an unknown order");
        if self.filters.is_some_and(|filters| !filters.is_empty()) {
            return Err(unsupported!("uses filters, which Shardkeep cannot undo"));
        }
        let (dtype, big_endian) = element::dtype(&self.dtype)?;
        let compression = match &self.compressor {
            Json::Null => Compression::None,
            given => Compression::named(given["id"].as_str().unwrap_or_default(), given)?,
        };
        let axes = 0..self.shape.len();
        let order = if self.order == 'C' { axes.collect() } else { axes.rev().collect() };
        Ok(Metadata {
            version: Version::V2,
            shape: self.shape,
            dtype,
            chunks: self.chunks,
            fill_value: element::fill_value(&self.fill_value, dtype)?,
            encoding: Encoding { order, big_endian, compression, ..Encoding::default() },
            sharding: None,
            prefixed_keys: false,
            separator: separator(self.dimension_separator, '.')?,
        })
    }
}
