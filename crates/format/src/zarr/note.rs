//! The attribute by which an array says that its writer stored every chunk.
//!
//! Zarr lets a writer leave out a chunk that holds only the fill value. Without this note, a chunk
//! that was lost looks the same.

use serde_json::{Map, Value as Json, json};

use super::Version;
use crate::error::{Result, damaged};
use crate::json;

const OWNER: &str = "shardkeep";
const NOTE: &str = "stores_every_chunk";

/// Whether `file`, the contents of an array's [`Version::attributes_file`], has the note.
pub fn has_note(version: Version, file: &[u8]) -> bool {
    json::parse::<Json>(file).is_ok_and(|fields| {
        let attributes = if version == Version::V3 { &fields["attributes"] } else { &fields };
        attributes[OWNER][NOTE] == true
    })
}

/// `file` with the note, and with all that it held before.
pub fn with_note(version: Version, file: &[u8]) -> Result<Vec<u8>> {
    let mut fields: Map<String, Json> = json::parse(file)?;
    let attributes = match version {
        Version::V2 => Some(&mut fields),
        Version::V3 => fields.entry("attributes").or_insert(json!({})).as_object_mut(),
    };
    let malformed = || damaged!("has attributes that are not an object");
    attributes.ok_or_else(malformed)?.insert(OWNER.into(), json!({NOTE: true}));
    Ok(json::format(&Json::Object(fields)).into_bytes())
}
