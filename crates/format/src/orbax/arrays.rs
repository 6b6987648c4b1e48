//! What Orbax notes beside its arrays: how each was sharded, and which are PRNG keys.

use std::collections::{HashMap, HashSet};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE};
use serde::Deserialize;
use serde_json::Value as Json;

use crate::error::Result;
use crate::native::SavedSharding;
use crate::{json, limits};

/// A conversion lists a holder for each shard.
const MOST_DEVICES: usize = 1 << 20;

/// The named shardings in `_sharding`, by leaf. They are only shown, so what is unclear is left out.
pub fn decode_shardings(bytes: &[u8]) -> HashMap<String, SavedSharding> {
    #[derive(Deserialize)]
    struct Named {
        shape: Vec<usize>,
        axis_names: Vec<String>,
        partition_spec: Vec<Json>,
    }

    let axes = |part: &Json| {
        let names = part.as_array().map_or(std::slice::from_ref(part), Vec::as_slice);
        names.iter().filter_map(Json::as_str).map(String::from).collect()
    };
    let entry = |(name, text): (String, String)| {
        let named: Named = json::parse(text.as_bytes()).ok()?;
        let spec: Vec<Vec<_>> = named.partition_spec.iter().map(axes).collect();
        let distinct: HashSet<_> = spec.iter().flatten().collect();
        let is_small = named.shape.len().max(distinct.len()) <= limits::RANK
            && named.shape.iter().fold(1, |n, size| size.max(&1).saturating_mul(n)) <= MOST_DEVICES;
        if !is_small || spec.iter().flatten().count() != distinct.len() {
            return None;
        }
        let mesh = named.axis_names.into_iter().zip(named.shape).collect();
        let decoded = BASE64_URL_SAFE.decode(&name).or_else(|_| BASE64_STANDARD.decode(&name));
        let name = decoded.ok().and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or(name);
        Some((name, SavedSharding { mesh, spec }))
    };
    let texts: HashMap<String, String> = json::parse(bytes).unwrap_or_default();
    texts.into_iter().filter_map(entry).collect()
}

/// Each leaf in a file of `array_metadatas`, and its implementation if it is a PRNG key.
pub fn decode_key_implementations(bytes: &[u8]) -> Result<Vec<(String, Option<String>)>> {
    #[derive(Deserialize)]
    struct File {
        array_metadatas: Vec<Entry>,
    }
    #[derive(Deserialize)]
    struct Entry {
        array_metadata: ArrayEntry,
    }
    #[derive(Deserialize)]
    struct ArrayEntry {
        param_name: String,
        #[serde(default)]
        ext_metadata: Json,
    }

    let entries =
        json::parse_up_to::<File>(bytes, limits::LEAF_LIST_VALUES)?.array_metadatas.into_iter();
    let entry = |Entry { array_metadata: ArrayEntry { param_name, ext_metadata } }| {
        // Some versions of JAX spell it `PRNGSpec('rbg')`.
        let spelling = ext_metadata["random_key_impl"].as_str();
        (param_name, spelling.map(|text| text.split('\'').nth(1).unwrap_or(text).to_owned()))
    };
    Ok(entries.map(entry).collect())
}
