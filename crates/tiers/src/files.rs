//! The files of a checkpoint, in the order that keeps a part of them from passing for the whole.

use std::fs;
use std::time::UNIX_EPOCH;

use shardkeep::engine::format::native::{FileName, ROOT};
use shardkeep::engine::format::orbax::{AGGREGATE, COMMIT_MARKER, STEP_METADATA, TREE_METADATA};
use shardkeep::engine::format::{Hash, printable};
use shardkeep::engine::names;
use shardkeep::engine::store::Store;
use shardkeep::{Error, Result};

use crate::error::{Doing, if_there};

#[derive(Clone, Debug)]
pub(crate) struct File {
    /// Its path in the checkpoint's folder.
    pub name: String,
    pub size: u64,
    /// Nanoseconds from 1970, or zero in a bucket.
    pub modified: u128,
}

impl File {
    /// Files of a lower rank are written first, and removed last.
    pub fn rank(&self) -> u8 {
        match self.name.rsplit('/').next().unwrap_or_default() {
            _ if is_commit_marker(&self.name) => 6,
            ROOT | COMMIT_MARKER => 5,
            STEP_METADATA => 4,
            TREE_METADATA | AGGREGATE => 3,
            _ if self.name == "manifest.ocdbt" => 2,
            "manifest.ocdbt" | ".zarray" | ".zgroup" | "zarr.json" => 1,
            name if name.ends_with(".index.json") => 1,
            _ => 0,
        }
    }
}

pub(crate) fn is_commit_marker(name: &str) -> bool {
    name == ROOT || name == COMMIT_MARKER
}

/// `name` in `store`, for a message.
pub(crate) fn place(store: &dyn Store, name: &str) -> String {
    format!("{}/{name}", store.location())
}

/// Everything under one folder.
#[derive(Default)]
pub(crate) struct Files {
    /// By rank.
    pub files: Vec<File>,
    /// Each comes before those in it.
    pub folders: Vec<String>,
}

impl Files {
    pub fn list(store: &dyn Store) -> Result<Self> {
        let mut found = Self::default();
        if found.visit(store, "")? {
            let place = printable(&store.location());
            return Err(Error::Unsupported(format!("{place} is a file, and a step is a folder")));
        }
        found.files.sort_by(|a, b| (a.rank(), &a.name).cmp(&(b.rank(), &b.name)));
        Ok(found)
    }

    /// Returns whether `name` is a file.
    fn visit(&mut self, store: &dyn Store, name: &str) -> Result<bool> {
        if let Some(file) = describe(store, name)? {
            self.files.push(file);
            return Ok(true);
        }
        let inside = if name.is_empty() {
            names(store)?
        } else {
            self.folders.push(name.into());
            names(&*store.child(name))?.iter().map(|inner| format!("{name}/{inner}")).collect()
        };
        inside.iter().try_for_each(|name| self.visit(store, name).map(drop))?;
        Ok(false)
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.iter().any(|file| file.name == name)
    }

    /// Whether one of these has a name that `other` lacks.
    pub fn has_more_than(&self, other: &Self) -> bool {
        self.files.iter().any(|file| !other.has(&file.name))
    }

    pub fn is_committed(&self) -> bool {
        self.files.last().is_some_and(|file| is_commit_marker(&file.name))
    }

    pub fn bytes(&self) -> i64 {
        self.files.iter().map(|file| file.size as i64).sum()
    }

    /// When the newest was written, as `File::modified`.
    pub fn modified(&self) -> u128 {
        self.files.iter().map(|file| file.modified).max().unwrap_or(0)
    }

    /// Whether `other` has each of these files, at the same size.
    pub fn are_in(&self, other: &Self) -> bool {
        // Both are in one order, so one pass will do.
        let mut others = other.files.iter();
        self.files.iter().all(|a| others.any(|b| (&a.name, a.size) == (&b.name, b.size)))
    }

    /// Changes when any file does.
    pub fn fingerprint(&self) -> String {
        let line = |file: &File| format!("{}\0{} {}\0", file.name, file.size, file.modified);
        Hash::of(self.files.iter().map(line).collect::<String>().as_bytes()).to_string()
    }

    /// Leaves out what other saves, unfinished or replaced, have in a native checkpoint's folder.
    pub fn without_debris(mut self, store: &dyn Store) -> Result<Self> {
        if self.has(ROOT) {
            let id = shardkeep::engine::read_summary(store)?.id;
            let is_live = |name: FileName| name.id() == id && name.process().is_some();
            self.files.retain(|file| FileName::parse(&file.name).is_none_or(is_live));
        }
        Ok(self)
    }

    /// Removes them all from `store`, and then the folder itself.
    pub fn remove(&self, store: &dyn Store) -> Result<()> {
        for rank in self.files.chunk_by(|a, b| a.rank() == b.rank()).rev() {
            let names: Vec<_> = rank.iter().map(|file| file.name.clone()).collect();
            store.remove_all(&names).doing("remove files from", store.location())?;
            store.sync_folder().doing("sync", store.location())?;
        }
        for folder in self.folders.iter().rev() {
            let removed = if_there(store.child(folder).remove_folder());
            removed.doing("remove", place(store, folder))?;
        }
        if_there(store.remove_folder()).doing("remove", store.location()).map(drop)
    }
}

/// `None` for a folder, or for nothing.
fn describe(store: &dyn Store, name: &str) -> Result<Option<File>> {
    let file = |size, modified| File { name: name.into(), size, modified };
    let Some(path) = store.local_path(name) else {
        let opened = if name.is_empty() { Ok(None) } else { if_there(store.open(name)) };
        return Ok(opened.doing("open", place(store, name))?.map(|reader| file(reader.size(), 0)));
    };
    let path = path.components().as_path();
    match if_there(fs::symlink_metadata(path)).doing("look at", path.display())? {
        Some(found) if found.is_file() => {
            let since = found.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
            Ok(Some(file(found.len(), since.unwrap_or_default().as_nanos())))
        }
        // Following a link would copy, and one day delete, what is not the step's own.
        Some(found) if !found.is_dir() => Err(Error::Unsupported(format!(
            "{} is a link or a special file, and a step may hold only plain files",
            printable(&path.to_string_lossy())
        ))),
        None if name.contains(char::REPLACEMENT_CHARACTER) => {
            Err(Error::Unsupported(format!("the name {name:?} is not UTF-8")))
        }
        _ => Ok(None),
    }
}
