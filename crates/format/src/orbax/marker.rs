//! What Shardkeep writes in `commit_success.txt`, of which Orbax only asks whether it is there.
//!
//! The first line names the writer. The second is a JSON list of the folder's small files, each as
//! its name and its hash. Early releases wrote the first line alone.

use std::collections::BTreeMap;

use serde_json::Value as Json;

use super::STEP_METADATA;
use crate::error::Result;
use crate::{Hash, json};

const WRITER: &[u8] = b"Committed by Shardkeep";

/// The hashes of a folder's files that have no checksums of their own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Checksums {
    pub files: Vec<(String, Hash)>,
}

impl Checksums {
    pub fn add(&mut self, name: &str, contents: &[u8]) {
        self.files.push((name.into(), Self::hash(name, contents)));
    }

    /// The hash that a marker lists for the file `name`.
    ///
    /// A step's metadata gets its commit time after the marker is written, and Orbax rewrites it with
    /// sorted keys when it deletes an item. So only the values of the user's fields in it count.
    pub fn hash(name: &str, contents: &[u8]) -> Hash {
        if name != STEP_METADATA {
            return Hash::of(contents);
        }
        let fields: Json = json::parse(contents).unwrap_or_default();
        let mut bytes = Vec::new();
        write_canonical(&fields["custom_metadata"], &mut bytes);
        write_canonical(&fields["metrics"], &mut bytes);
        Hash::of(&bytes)
    }

    /// The contents of the marker.
    pub fn encode(&self) -> Vec<u8> {
        let files = serde_json::to_vec(&self.files).unwrap_or_default();
        [WRITER, b"\n", &files, b"\n"].concat()
    }

    /// `None` for a marker that another program wrote.
    pub fn decode(marker: &[u8]) -> Result<Option<Self>> {
        let Some(list) = marker.strip_prefix(WRITER).map(<[u8]>::trim_ascii) else {
            return Ok(None);
        };
        let files = if list.is_empty() { Vec::new() } else { json::parse(list)? };
        Ok(Some(Self { files }))
    }
}

/// Appends bytes that depend on `value`, and not on its spelling or the order of its keys.
fn write_canonical(value: &Json, out: &mut Vec<u8>) {
    let write_text = |text: &str, out: &mut Vec<u8>| {
        out.extend(format!("\"{}:{text}", text.len()).bytes());
    };
    match value {
        Json::Object(fields) => {
            out.push(b'{');
            for (key, field) in BTreeMap::from_iter(fields) {
                write_text(key, out);
                write_canonical(field, out);
            }
        }
        Json::Array(items) => {
            out.push(b'[');
            items.iter().for_each(|item| write_canonical(item, out));
        }
        Json::String(text) => write_text(text, out),
        Json::Number(number) if number.is_f64() => {
            out.push(b'.');
            out.extend(number.as_f64().unwrap_or_default().to_le_bytes());
        }
        Json::Number(_) | Json::Bool(_) | Json::Null => out.extend(value.to_string().bytes()),
    }
    out.push(b';');
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stored markers hold these hashes, so the bytes must never change.
    #[test]
    fn a_steps_metadata_is_hashed_by_the_values_of_the_users_fields() {
        let stored = br#"{"item_handlers": {}, "custom_metadata": {"b": [-1, true], "a": 2.0e0}}"#;
        let bytes = b"{\"1:a.\0\0\0\0\0\0\0\x40;\"1:b[-1;true;;;null;";
        assert_eq!(Checksums::hash(STEP_METADATA, stored), Hash::of(bytes));
    }
}
