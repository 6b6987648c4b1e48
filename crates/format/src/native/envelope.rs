//! The form of roots, run files, records and added metrics: one line with a checksum, then JSON.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Result, damaged, ensure, unsupported};
use crate::{Hash, printable};

const MAGIC: &str = "shardkeep ";
const FIRST_LINE: usize = MAGIC.len() + 32 + 1;

fn first_line(body: &[u8]) -> String {
    format!("{MAGIC}{}\n", Hash::of(body))
}

pub(crate) fn encode(content: &impl Serialize) -> Result<Vec<u8>> {
    let mut body = serde_json::to_vec(content).map_err(|error| damaged!("{error}"))?;
    body.push(b'\n');
    Ok([first_line(&body).as_bytes(), &body].concat())
}

/// What follows the first line, if it has the checksum that the line gives.
pub(crate) fn body(bytes: &[u8]) -> Result<&[u8]> {
    ensure!(bytes.len() > FIRST_LINE, "is truncated");
    let (line, body) = bytes.split_at(FIRST_LINE);
    ensure!(line == first_line(body).as_bytes(), "fails its checksum");
    Ok(body)
}

/// It takes a checked [`body`], so that a flipped bit is never taken for a newer format.
pub(super) fn version(body: &[u8]) -> Result<u64> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }

    parse(body).map(|Versioned { version }| version)
}

pub(crate) fn check_version(body: &[u8], newest: u64) -> Result<()> {
    let version = version(body)?;
    if version > newest {
        return Err(unsupported!(
            "has format version {version}, and this Shardkeep reads up to version {newest}. \
             Upgrade Shardkeep to open it."
        ));
    }
    Ok(())
}

pub(crate) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body)
        .map_err(|error| damaged!("is malformed: {}", printable(&error.to_string())))
}
