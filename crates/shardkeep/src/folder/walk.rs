//! Finds all that is under a folder.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::UNIX_EPOCH;

use shardkeep_format::path;

use super::ReadFolder;
use crate::Result;
use crate::error::{During, if_there};
use crate::runtime::map_in_parallel;

#[derive(Clone, Debug)]
pub struct ListedFile {
    /// Its path in the folder that was walked.
    pub name: String,
    pub size: u64,
    /// Nanoseconds from 1970, or zero in a bucket.
    pub modified: u128,
    /// On a file system, the device and the inode, which hard links share.
    pub identity: Option<(u64, u64)>,
}

/// What is under a folder, by depth, so each folder comes before those in it.
#[derive(Default)]
pub struct Walk {
    pub files: Vec<ListedFile>,
    pub folders: Vec<String>,
    /// Symbolic links, which are never followed, and special files.
    pub others: Vec<String>,
}

/// What a name stands for.
pub(super) enum Node {
    File(ListedFile),
    Other,
    FolderOrNothing,
}

impl ReadFolder {
    /// Everything under this folder. One that is not there holds nothing.
    pub fn walk(&self) -> Result<Walk> {
        self.walk_only(self.names()?)
    }

    /// These entries of the folder, and all that is under them.
    pub fn walk_only(&self, entries: Vec<String>) -> Result<Walk> {
        let look = |name: &String| {
            let node = self.describe(name)?;
            // In a bucket, one name can be both a file and a folder.
            let may_be_folder = matches!(node, Node::FolderOrNothing) || self.is_bucket();
            let inside = if may_be_folder { self.child(name).names()? } else { Vec::new() };
            Ok((node, inside))
        };
        let mut found = Walk::default();
        let mut level = entries;
        while !level.is_empty() {
            // Consoles mark a folder with an object of its own name.
            level.retain(|name| !name.is_empty() && !name.ends_with('/'));
            let seen = map_in_parallel(&level, self.threads(), look)?;
            for (name, (node, inside)) in std::mem::take(&mut level).into_iter().zip(seen) {
                level.extend(inside.iter().map(|inner| path::join(&name, inner)));
                if matches!(node, Node::FolderOrNothing) || !inside.is_empty() {
                    found.folders.push(name.clone());
                }
                match node {
                    Node::File(file) => found.files.push(file),
                    Node::Other => found.others.push(name),
                    Node::FolderOrNothing => {}
                }
            }
        }
        Ok(found)
    }

    /// An empty name stands for the folder itself.
    pub(super) fn describe(&self, name: &str) -> Result<Node> {
        let file = |size, modified, identity| {
            Node::File(ListedFile { name: name.into(), size, modified, identity })
        };
        let Some(path) = self.local_path(name) else {
            let opened = if name.is_empty() { None } else { self.open_if_there(name)? };
            return Ok(opened.map_or(Node::FolderOrNothing, |reader| file(reader.size(), 0, None)));
        };
        // Without its last slash, the path of a link is that of the link itself.
        let found = fs::symlink_metadata(path.components().as_path());
        Ok(match if_there(found.during("look at", self, name))? {
            Some(found) if found.is_file() => {
                let age =
                    found.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
                file(
                    found.len(),
                    age.unwrap_or_default().as_nanos(),
                    Some((found.dev(), found.ino())),
                )
            }
            Some(found) if !found.is_dir() => Node::Other,
            _ => Node::FolderOrNothing,
        })
    }
}
