//! Shows readers the committed checkpoint of a folder in which a save is replacing it.
//!
//! In a bucket a forced save overwrites files one by one. It first makes a
//! backup (`write/backup.rs`), and until it commits, readers get the old files from there.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::SystemTime;

use shardkeep_format::native::{ROOT, SaveId};
use shardkeep_format::orbax::{BACKUP, BackupIndex};
use shardkeep_format::path;
use shardkeep_store::{Capabilities, ListStore, ReadStore, Reader, Tuning};

use crate::folder::ReadFolder;
use crate::runtime::{Location, map_in_parallel};
use crate::{Error, Result};

/// How often a read starts again, because a save began or ended its commit meanwhile.
const ATTEMPTS: usize = 8;

/// The index of the backup in a folder, unless a save in our own format has committed there since.
pub(crate) fn read_index(files: &ReadFolder) -> Result<Option<BackupIndex>> {
    let Some(index) = files.decode(BACKUP, BackupIndex::decode)? else { return Ok(None) };
    let Some(root) = files.read(ROOT)? else { return Ok(Some(index)) };
    let Some(position) = index.copied.iter().position(|name| name == ROOT) else { return Ok(None) };
    Ok((files.read(&index.copy_name(position))? == Some(root)).then_some(index))
}

/// A folder of the old checkpoint, as it was before the save began to replace it.
#[derive(Clone)]
pub(crate) struct OldFolder {
    /// The folder that has the backup.
    top: ReadFolder,
    /// Where each old file is now. Both are paths from `top`.
    paths: Arc<BTreeMap<String, String>>,
    save: SaveId,
    /// This folder's path from `top`.
    folder: String,
}

impl OldFolder {
    /// `None` unless `top` has a backup.
    pub fn of(top: ReadFolder) -> Result<Option<Self>> {
        let Some(index) = read_index(&top)? else { return Ok(None) };
        let copies = index.copied.iter().enumerate();
        let copies = copies.map(|(position, name)| (name.clone(), index.copy_name(position)));
        let kept = index.kept.iter().map(|name| (name.clone(), name.clone()));
        let paths = Arc::new(copies.chain(kept).collect());
        Ok(Some(Self { top, paths, save: index.id, folder: String::new() }))
    }

    /// `None` unless `location` is a checkpoint that has a backup, or in a bucket, a folder in one.
    fn at(location: &Location) -> Result<Option<Self>> {
        let mut candidates = vec![(location.clone(), String::new())];
        // On a file system the folders above may belong to other accounts, so they are not trusted.
        while let Some((inner, below)) = candidates.last().filter(|_| location.local().is_none())
            && let Some((outer, name)) = inner.split()
        {
            let below = if below.is_empty() { name } else { path::join(&name, below) };
            candidates.push((outer, below));
        }
        let found =
            map_in_parallel(&candidates, candidates.len(), |(top, below)| {
                match Self::of(top.folder()?.read_only()) {
                    Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(None),
                    found => Ok(found?.map(|top| Self { folder: below.clone(), ..top })),
                }
            })?;
        Ok(found.into_iter().flatten().find(|folder| folder.list().is_ok()))
    }

    /// `None` for the folder that has the backup.
    pub fn parent(&self) -> Option<Self> {
        let folder = self.folder.rsplit_once('/').map_or("", |(above, _)| above).to_owned();
        (!self.folder.is_empty()).then(|| Self { folder, ..self.clone() })
    }

    fn path_of(&self, name: &str) -> io::Result<&str> {
        let found = self.paths.get(&path::join(&self.folder, name));
        found.map(String::as_str).ok_or(ErrorKind::NotFound.into())
    }
}

impl ReadStore for OldFolder {
    fn location(&self) -> String {
        match &self.folder[..] {
            "" => self.top.location(),
            folder => self.top.child(folder).location(),
        }
    }

    fn tuning(&self) -> Tuning {
        self.top.tuning()
    }

    fn capabilities(&self) -> Capabilities {
        self.top.capabilities()
    }

    fn as_list_store(&self) -> Option<&dyn ListStore> {
        Some(self)
    }

    fn read_child(&self, name: &str) -> Arc<dyn ReadStore> {
        Arc::new(Self { folder: path::join(&self.folder, name), ..self.clone() })
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn Reader>> {
        self.top.store().open(self.path_of(name)?)
    }
}

impl ListStore for OldFolder {
    fn list(&self) -> io::Result<Vec<String>> {
        let prefix = if self.folder.is_empty() { String::new() } else { self.folder.clone() + "/" };
        let inside = self.paths.range(prefix.clone()..);
        let inside = inside.map_while(|(name, _)| name.strip_prefix(&prefix));
        let names: BTreeSet<_> = inside.filter_map(|name| name.split('/').next()).collect();
        if names.is_empty() {
            return Err(ErrorKind::NotFound.into());
        }
        Ok(names.into_iter().map(String::from).collect())
    }

    fn modified(&self, name: &str) -> io::Result<SystemTime> {
        let store = self.top.store().as_list_store().ok_or(ErrorKind::Unsupported)?;
        store.modified(self.path_of(name)?)
    }
}

/// What `read` finds at `location`. It gets the old folder if a save is replacing the checkpoint,
/// and otherwise reads the folder itself.
///
/// The look for a backup comes after the read, so that a save which is halfway through is always
/// seen. One that has committed meanwhile is for a [`Watch`](crate::formats::watch::Watch) to see.
pub(crate) fn read_or_old<T>(
    location: &Location,
    read: impl Fn(Option<&OldFolder>) -> Result<T>,
) -> Result<T> {
    let mut old: Option<OldFolder> = None;
    for _ in 1..ATTEMPTS {
        let result = read(old.as_ref());
        if matches!(result, Err(Error::Storage { .. } | Error::Cancelled)) && old.is_none() {
            return result;
        }
        let now = OldFolder::at(location)?;
        if now.as_ref().map(|it| it.save) == old.as_ref().map(|it| it.save) {
            return result;
        }
        old = now;
    }
    read(old.as_ref())
}

/// What `read` finds in the folder at `location`, as of the last commit there.
pub fn read_committed<T>(location: &Location, read: impl Fn(ReadFolder) -> Result<T>) -> Result<T> {
    read_or_old(location, |old| match old {
        Some(old) => read(ReadFolder::new(old.clone())),
        None => read(location.folder()?.read_only()),
    })
}
