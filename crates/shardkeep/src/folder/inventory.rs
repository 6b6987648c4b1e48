//! The files of a checkpoint, in the order that keeps a part of them from passing for the whole.

use shardkeep_format::Hash;
use shardkeep_format::native::{FileName, ROOT, SideFile, SideKind};
use shardkeep_format::ocdbt::MANIFEST;
use shardkeep_format::orbax::{
    AGGREGATE, BACKUP, COMMIT_MARKER, STEP_METADATA, TOMBSTONE, TREE_METADATA,
};

use super::walk::Node;
use super::{Folder, ListedFile, ReadFolder, Walk};
use crate::error::if_there;
use crate::runtime::map_in_parallel;
use crate::{Error, Result};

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

/// Whether a file of this name shows that its folder is in Shardkeep's own format.
pub fn is_native_file(name: &str) -> bool {
    name == ROOT || FileName::parse(name).is_some()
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
    /// Fails if anything but plain files and folders is there. Following a link would copy, and one
    /// day delete, what is not the step's own.
    pub fn list(folder: &ReadFolder) -> Result<Self> {
        match folder.describe("")? {
            Node::File(_) => {
                Err(Error::unsupported(format!("{folder} is a file, and a step is a folder")))
            }
            Node::Other => Err(not_plain(folder)),
            Node::FolderOrNothing => Self::of(folder, folder.walk()?),
        }
    }

    /// These entries of the folder, and all that is under them.
    pub(crate) fn list_only(folder: &ReadFolder, entries: Vec<String>) -> Result<Self> {
        Self::of(folder, folder.walk_only(entries)?)
    }

    fn of(folder: &ReadFolder, Walk { mut files, folders, others }: Walk) -> Result<Self> {
        if let Some(name) = others.first() {
            return Err(not_plain(&folder.child(name)));
        }
        // A listing mangles a name that is not UTF-8, and nothing is then found under it.
        let is_mangled = |name: &&String| {
            name.contains(char::REPLACEMENT_CHARACTER)
                && folder.local_path(name).is_some_and(|path| !path.exists())
        };
        if let Some(name) = folders.iter().find(is_mangled) {
            return Err(Error::unsupported(format!("the name {name:?} is not UTF-8")));
        }
        files.sort_by(|a, b| (a.rank(), &a.name).cmp(&(b.rank(), &b.name)));
        Ok(Self { files, folders })
    }

    /// The files in groups of one rank, in the order in which to write them.
    fn ranks(&self) -> impl DoubleEndedIterator<Item = &[ListedFile]> {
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

    /// Leaves out readers' holds, and the tombstone of a deletion that has stepped back for one.
    pub(crate) fn without_holds(mut self) -> Self {
        let is_hold = |file: SideFile| matches!(file.kind, SideKind::Hold(_));
        self.files
            .retain(|it| it.name != TOMBSTONE && !SideFile::parse(&it.name).is_some_and(is_hold));
        self
    }

    /// Has `write` make the files in `to`, rank by rank. Each rank is durable before the next begins.
    pub(crate) fn write_in_order(
        &self,
        to: &Folder,
        threads: usize,
        write: impl Fn(&ListedFile) -> Result<()> + Sync,
    ) -> Result<()> {
        let mut folders = vec![to.clone()];
        folders.extend(self.folders.iter().map(|name| to.child(name)));
        for folder in &folders {
            folder.create()?;
        }
        for rank in self.ranks() {
            map_in_parallel(rank, threads, &write)?;
            folders.iter().try_for_each(Folder::sync)?;
        }
        Ok(())
    }

    /// Removes them all from `store`, and then the folder itself.
    pub fn remove(&self, store: &Folder) -> Result<()> {
        self.remove_contents(store)?;
        if_there(store.remove_empty()).map(drop)
    }

    pub(crate) fn remove_contents(&self, store: &Folder) -> Result<()> {
        for rank in self.ranks().rev() {
            store.remove_all(rank.iter().map(|file| &file.name))?;
            store.sync()?;
        }
        for folder in self.folders.iter().rev() {
            if_there(store.child(folder).remove_empty())?;
        }
        Ok(())
    }
}

fn not_plain(entry: &ReadFolder) -> Error {
    Error::unsupported(format!(
        "{entry} is a link or a special file, and a step may hold only plain files"
    ))
}
