//! What Shardkeep writes in `commit_success.txt`, of which Orbax only asks whether it is there.
//!
//! The first line names the writer. The second is a JSON list of the folder's small files, each as
//! its name and its hash. Early releases wrote the first line alone.

use crate::{FormatError, Hash, json};

const WRITER: &[u8] = b"Committed by Shardkeep";

/// The hashes of a folder's files that have no checksums of their own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Checksums {
    /// A file that is listed twice may have either hash.
    pub files: Vec<(String, Hash)>,
}

impl Checksums {
    pub fn add(&mut self, name: &str, contents: &[u8]) {
        self.files.push((name.into(), Hash::of(contents)));
    }

    /// The contents of the marker.
    pub fn encode(&self) -> Vec<u8> {
        let files = serde_json::to_vec(&self.files).unwrap_or_default();
        [WRITER, b"\n", &files, b"\n"].concat()
    }

    /// `None` for a marker that another program wrote.
    pub fn decode(marker: &[u8]) -> Result<Option<Self>, FormatError> {
        let Some(list) = marker.strip_prefix(WRITER).map(<[u8]>::trim_ascii) else {
            return Ok(None);
        };
        let files = if list.is_empty() { Vec::new() } else { json::parse(list)? };
        Ok(Some(Self { files }))
    }
}
