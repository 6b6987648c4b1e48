//! What a power cut may leave of a folder, worked out from the syncs that were really made.
//!
//! A file keeps the contents that it had at its last sync, and none if it had no sync. A folder
//! keeps the entries that it had at its last sync, and any of the changes to them since. As on a
//! mount of a bucket, a file that has been written and then fails to close is lost, synced or not.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

type Inode = u64;
/// By folder and name.
type Entries = BTreeMap<(Inode, PathBuf), Inode>;

/// Each file with its contents, and each folder with `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Image(BTreeMap<PathBuf, Option<Arc<[u8]>>>);

impl Image {
    pub fn restore(&self, root: &Path) {
        for (path, contents) in &self.0 {
            match contents {
                Some(bytes) => fs::write(root.join(path), bytes).unwrap(),
                None => fs::create_dir(root.join(path)).unwrap(),
            }
        }
    }

    pub fn listing(&self) -> Vec<(&PathBuf, Option<usize>)> {
        self.0.iter().map(|(path, bytes)| (path, bytes.as_ref().map(|bytes| bytes.len()))).collect()
    }
}

#[derive(Default)]
pub struct Cuts {
    /// With all or none of the changes to folders, as a journal that keeps their order leaves them.
    pub in_order: BTreeSet<Image>,
    /// With one change alone, or all but one.
    pub reordered: BTreeSet<Image>,
}

pub struct Disk {
    root: PathBuf,
    entries: Entries,
    contents: HashMap<Inode, Arc<[u8]>>,
    /// Files that have been written since they were last closed.
    unclosed: BTreeSet<Inode>,
    /// Held open, so that no number is used twice.
    inodes: HashMap<Inode, File>,
}

fn inode(path: &Path) -> Inode {
    path.metadata().unwrap().ino()
}

impl Disk {
    /// All that is under `root` now is durable.
    pub fn new(root: &Path) -> Self {
        let (entries, contents, unclosed, inodes) = Default::default();
        let mut disk = Self { root: root.to_owned(), entries, contents, unclosed, inodes };
        disk.entries = disk.scan();
        for path in paths(root).iter().filter(|path| path.is_file()) {
            disk.sync(path);
        }
        disk
    }

    fn scan(&mut self) -> Entries {
        let mut entries = Entries::new();
        for path in paths(&self.root) {
            let Ok(file) = File::open(&path) else { continue };
            let (number, name) = (file.metadata().unwrap().ino(), path.file_name().unwrap());
            entries.insert((inode(path.parent().unwrap()), name.into()), number);
            self.inodes.insert(number, file);
        }
        entries
    }

    pub fn sync(&mut self, path: &Path) {
        let (now, number) = (self.scan(), inode(path));
        if path.is_dir() {
            self.entries.retain(|(folder, _), _| *folder != number);
            self.entries.extend(now.into_iter().filter(|((folder, _), _)| *folder == number));
        } else {
            self.contents.insert(number, fs::read(path).unwrap().into());
        }
    }

    pub fn write(&mut self, path: &Path) {
        self.unclosed.insert(inode(path));
    }

    pub fn close(&mut self, path: &Path, has_failed: bool) {
        if path.exists() && self.unclosed.remove(&inode(path)) && has_failed {
            File::create(path).unwrap();
            self.sync(path);
        }
    }

    /// Adds what a cut at this moment may leave.
    pub fn cut(&mut self, cuts: &mut Cuts) {
        let (now, synced) = (self.scan(), &self.entries);
        cuts.in_order.extend([self.image(&now), self.image(synced)]);
        for name in
            now.keys().chain(synced.keys()).filter(|&name| now.get(name) != synced.get(name))
        {
            for (most, one) in [(&now, synced), (synced, &now)] {
                let mut entries = most.clone();
                entries.remove(name);
                entries.extend(one.get(name).map(|&number| (name.clone(), number)));
                cuts.reordered.insert(self.image(&entries));
            }
        }
    }

    fn image(&self, entries: &Entries) -> Image {
        let (mut image, mut folders) =
            (Image::default(), vec![(inode(&self.root), PathBuf::new())]);
        while let Some((parent, above)) = folders.pop() {
            for ((_, name), number) in entries.iter().filter(|((folder, _), _)| *folder == parent) {
                let is_file = self.inodes[number].metadata().unwrap().is_file();
                let contents = || self.contents.get(number).cloned().unwrap_or_default();
                image.0.insert(above.join(name), is_file.then(contents));
                folders.extend((!is_file).then(|| (*number, above.join(name))));
            }
        }
        image
    }
}

/// The files and folders under `root`.
pub fn paths(root: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(root).into_iter().flatten().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| [paths(&path), vec![path]].concat()).collect()
}
