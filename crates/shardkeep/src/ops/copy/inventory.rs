//! The files of a checkpoint, in the order that keeps a part of them from passing for the whole.

use std::fs;
use std::time::UNIX_EPOCH;

use shardkeep_format::native::{FileName, ROOT, SideFile, SideKind};
use shardkeep_format::ocdbt::MANIFEST;
use shardkeep_format::orbax::{
    AGGREGATE, BACKUP, COMMIT_MARKER, STEP_METADATA, TOMBSTONE, TREE_METADATA,
};
use shardkeep_format::{Hash, path, printable};
use shardkeep_store::Store;

use crate::commit::read_summary;
use crate::error::{During, if_there, place};
use crate::runtime::{map_in_parallel, names};
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub struct ListedFile {
    /// Its path in the checkpoint's folder.
    pub name: String,
    pub size: u64,
    /// Nanoseconds from 1970, or zero in a bucket.
    pub modified: u128,
}

impl ListedFile {
    /// Files of a lower rank are written first, and removed last. So every file comes after
    /// those that it refers to, and the one that commits the whole checkpoint comes last.
    pub fn rank(&self) -> u8 {
        match self.name.rsplit('/').next().unwrap_or_default() {
            BACKUP => 7,
            _ if is_commit_marker(&self.name) => 6,
            ROOT | COMMIT_MARKER => 5,
            STEP_METADATA => 4,
            TREE_METADATA | AGGREGATE => 3,
            _ if self.name == MANIFEST => 2,
            MANIFEST | ".zarray" | ".zgroup" | "zarr.json" => 1,
            name if name.ends_with(".index.json") => 1,
            _ => 0,
        }
    }
}

pub fn is_commit_marker(name: &str) -> bool {
    name == ROOT || name == COMMIT_MARKER
}

/// Everything under one folder.
#[derive(Default)]
pub struct Inventory {
    /// By rank.
    pub files: Vec<ListedFile>,
    /// By depth, so each comes before those in it.
    pub folders: Vec<String>,
}

impl Inventory {
    pub fn list(store: &dyn Store) -> Result<Self> {
        if describe(store, "")?.is_some() {
            let place = place(store);
            return Err(Error::unsupported(format!("{place} is a file, and a step is a folder")));
        }
        Self::list_only(store, names(store)?)
    }

    /// These entries of the folder, and all that is under them.
    pub(crate) fn list_only(store: &dyn Store, entries: Vec<String>) -> Result<Self> {
        let is_slow = store.capabilities().has_high_latency;
        let threads = if is_slow { store.tuning().in_flight } else { 1 };
        let (mut found, mut level) = (Self::default(), entries);
        while !level.is_empty() {
            // Consoles mark a folder with an object of its own name.
            level.retain(|name| !name.is_empty() && !name.ends_with('/'));
            // In a bucket, one name can be both a file and a folder.
            let look = |name: &String| Ok((describe(store, name)?, names(&*store.child(name))?));
            let seen = map_in_parallel(&level, threads, look)?;
            for (name, (file, inside)) in std::mem::take(&mut level).into_iter().zip(seen) {
                level.extend(inside.iter().map(|inner| path::join(&name, inner)));
                if file.is_none() || !inside.is_empty() {
                    found.folders.push(name);
                }
                found.files.extend(file);
            }
        }
        found.files.sort_by(|a, b| (a.rank(), &a.name).cmp(&(b.rank(), &b.name)));
        Ok(found)
    }

    /// The files in groups of one rank, in the order in which to write them.
    pub(super) fn ranks(&self) -> impl DoubleEndedIterator<Item = &[ListedFile]> {
        self.files.chunk_by(|a, b| a.rank() == b.rank())
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.iter().any(|file| file.name == name)
    }

    /// Whether one of these, other than a side file, has a name that `other` lacks.
    pub fn has_more_than(&self, other: &Self) -> bool {
        self.files
            .iter()
            .any(|file| !other.has(&file.name) && SideFile::parse(&file.name).is_none())
    }

    pub fn is_committed(&self) -> bool {
        self.files.last().is_some_and(|file| is_commit_marker(&file.name))
    }

    pub fn bytes(&self) -> i64 {
        self.files.iter().map(|file| file.size as i64).sum()
    }

    /// When the newest was written, as `ListedFile::modified`.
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
        let line = |file: &ListedFile| format!("{}\0{} {}\0", file.name, file.size, file.modified);
        Hash::of(self.files.iter().map(line).collect::<String>().as_bytes()).to_string()
    }

    /// Leaves out what other saves, unfinished or replaced, have in a native checkpoint's folder,
    /// and its side files, which come and go after the commit.
    pub fn without_debris(mut self, store: &dyn Store) -> Result<Self> {
        if self.has(ROOT) {
            let id = read_summary(store)?.id;
            let is_live = |name: FileName| name.id() == id && name.process().is_some();
            self.files.retain(|file| FileName::parse(&file.name).is_none_or(is_live));
            self.files.retain(|file| SideFile::parse(&file.name).is_none());
        }
        Ok(self)
    }

    /// Leaves out readers' holds, and the tombstone of a deletion that has stepped back for one.
    pub(crate) fn without_holds(mut self) -> Self {
        let is_hold = |file: SideFile| matches!(file.kind, SideKind::Hold(_));
        self.files
            .retain(|it| it.name != TOMBSTONE && !SideFile::parse(&it.name).is_some_and(is_hold));
        self
    }

    /// Removes them all from `store`, and then the folder itself.
    pub fn remove(&self, store: &dyn Store) -> Result<()> {
        self.remove_contents(store)?;
        if_there(store.remove_folder()).during("remove", store, "").map(drop)
    }

    pub(crate) fn remove_contents(&self, store: &dyn Store) -> Result<()> {
        for rank in self.ranks().rev() {
            let names: Vec<_> = rank.iter().map(|file| file.name.clone()).collect();
            store.remove_all(&names).during("remove files from", store, "")?;
            store.sync_folder().during("sync", store, "")?;
        }
        for folder in self.folders.iter().rev() {
            let removed = if_there(store.child(folder).remove_folder());
            removed.during("remove", store, folder)?;
        }
        Ok(())
    }
}

/// `None` for a folder, or for nothing.
fn describe(store: &dyn Store, name: &str) -> Result<Option<ListedFile>> {
    let file = |size, modified| ListedFile { name: name.into(), size, modified };
    let Some(path) = store.local_path(name) else {
        let opened = if name.is_empty() { Ok(None) } else { if_there(store.open(name)) };
        return Ok(opened.during("open", store, name)?.map(|reader| file(reader.size(), 0)));
    };
    let path = path.components().as_path();
    match if_there(fs::symlink_metadata(path)).during_at("look at", path.display())? {
        Some(found) if found.is_file() => {
            let since = found.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
            Ok(Some(file(found.len(), since.unwrap_or_default().as_nanos())))
        }
        // Following a link would copy, and one day delete, what is not the step's own.
        Some(found) if !found.is_dir() => Err(Error::unsupported(format!(
            "{} is a link or a special file, and a step may hold only plain files",
            printable(&path.to_string_lossy())
        ))),
        None if name.contains(char::REPLACEMENT_CHARACTER) => {
            Err(Error::unsupported(format!("the name {name:?} is not UTF-8")))
        }
        _ => Ok(None),
    }
}
