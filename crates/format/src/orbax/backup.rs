//! The index of a checkpoint that a save in a bucket is replacing. It is ours, and not Orbax's.

use serde::{Deserialize, Serialize};

use crate::error::{Result, damaged, ensure};
use crate::native::SaveId;
use crate::{json, path};

/// While a folder has this file, its checkpoint is the one that the file lists.
pub const BACKUP: &str = ".shardkeep-old";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackupIndex {
    /// The save that replaces the checkpoint.
    pub id: SaveId,
    /// Files that the save may overwrite. Each has a copy, which is named by its position here.
    pub copied: Vec<String>,
    /// Files that stay in place until the save has committed.
    pub kept: Vec<String>,
}

impl BackupIndex {
    pub fn encode(&self) -> Result<Vec<u8>> {
        let bytes = serde_json::to_vec(self).map_err(|error| damaged!("{error}"))?;
        Self::decode(&bytes).map(|_| bytes)
    }

    /// It has the limits of any JSON file.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let index: Self = json::parse(bytes)?;
        let is_inside = index.copied.iter().chain(&index.kept).all(|name| path::is_inside(name));
        ensure!(is_inside, "names a file outside its folder");
        Ok(index)
    }

    /// The name of the copy of `copied[position]`.
    pub fn copy_name(&self, position: usize) -> String {
        format!("{BACKUP}-{}-{position}", self.id)
    }

    /// Whether this is the name of an index, or of any copy.
    pub fn is_part(name: &str) -> bool {
        let is_copy = |rest: &str| {
            let parts = rest.strip_prefix('-').and_then(|rest| rest.split_once('-'));
            parts.is_some_and(|(id, n)| SaveId::parse(id).is_some() && n.parse::<usize>().is_ok())
        };
        name.strip_prefix(BACKUP).is_some_and(|rest| rest.is_empty() || is_copy(rest))
    }
}
