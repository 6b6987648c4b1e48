//! Finds all that is under a folder.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::UNIX_EPOCH;

use shardkeep_format::path;
use shardkeep_store::Entry;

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
        self.walk_from(self.entries()?)
    }

    /// These entries of the folder, and all that is under them.
    pub fn walk_only(&self, names: Vec<String>) -> Result<Walk> {
        // In a bucket, one listing of this folder saves two requests for each name.
        let listed = if self.is_bucket() && names.len() > 1 { self.entries()? } else { Vec::new() };
        let kinds: HashMap<_, _> =
            listed.into_iter().map(|entry| (entry.name, entry.kind)).collect();
        let entry = |name| Entry { kind: kinds.get(&name).copied().flatten(), name };
        self.walk_from(names.into_iter().map(entry).collect())
    }

    fn walk_from(&self, entries: Vec<Entry>) -> Result<Walk> {
        let mut found = Walk::default();
        let mut level = entries;
        while !level.is_empty() {
            // Consoles mark a folder with an object of its own name.
            level.retain(|Entry { name, .. }| !name.is_empty() && !name.ends_with('/'));
            let seen = map_in_parallel(&level, self.threads(), |entry| self.look_at(entry))?;
            for (Entry { name, .. }, (node, inside)) in
                std::mem::take(&mut level).into_iter().zip(seen)
            {
                let below = |inner: &Entry| Entry {
                    name: path::join(&name, &inner.name),
                    kind: inner.kind,
                };
                level.extend(inside.iter().map(below));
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

    /// What an entry is, and what is directly in it. This asks only what its listing has not said.
    fn look_at(&self, Entry { name, kind }: &Entry) -> Result<(Node, Vec<Entry>)> {
        let file =
            |size| Node::File(ListedFile { name: name.clone(), size, modified: 0, identity: None });
        let (node, may_be_folder) = match kind {
            Some(kind) => (kind.file_size.map_or(Node::FolderOrNothing, file), kind.is_folder),
            None => {
                let node = self.describe(name)?;
                // In a bucket, one name can be both a file and a folder.
                let may_be_folder = matches!(node, Node::FolderOrNothing) || self.is_bucket();
                (node, may_be_folder)
            }
        };
        Ok((node, if may_be_folder { self.child(name).entries()? } else { Vec::new() }))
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
