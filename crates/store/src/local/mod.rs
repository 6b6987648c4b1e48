//! A folder on a local or mounted file system.

mod os;
mod reader;
mod staged;
mod swap;
mod writer;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use crate::{Reader, Store, Tuning, Writer};

/// Calls that some file systems refuse. Each is tried if set here, and has a fallback.
#[derive(Clone, Copy, Debug)]
pub struct Features {
    pub direct_io: bool,
    pub exclusive_rename: bool,
    pub hard_links: bool,
}

impl Default for Features {
    fn default() -> Self {
        let direct_io = std::env::var_os("SHARDKEEP_DIRECT_IO").is_none_or(|value| value != "0");
        Self { direct_io, exclusive_rename: true, hard_links: true }
    }
}

#[derive(Clone)]
pub struct LocalStore {
    folder: PathBuf,
    features: Features,
    in_memory: bool,
}

impl LocalStore {
    /// `folder` is absolute, so that a change of directory does not move the store.
    pub fn new(folder: PathBuf, mut features: Features) -> Self {
        let in_memory = os::is_in_memory(&folder);
        features.direct_io &= !in_memory;
        Self { folder, features, in_memory }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    fn hard_link(&self, from: &Path, to: &Path) -> io::Result<()> {
        if self.features.hard_links {
            fs::hard_link(from, to)
        } else {
            Err(ErrorKind::Unsupported.into())
        }
    }

    /// Renames unless `to` exists, by the best means that the file system has, or by `last_resort`.
    fn rename_exclusively(
        &self,
        from: &Path,
        to: &Path,
        last_resort: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        if self.features.exclusive_rename {
            match os::rename_exclusively(from, to) {
                Err(error) if os::is_refusal(&error) => {}
                result => return result,
            }
        }
        match self.hard_link(from, to) {
            Err(error) if os::is_refusal(&error) => {}
            // The new name is there, so failing to drop the old one is not a failure to publish.
            result => return result.map(|()| drop(fs::remove_file(from))),
        }
        last_resort()
    }
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        // Some mounts cannot sync a folder, and a parent may be closed to reading.
        Err(error) if os::is_refusal(&error) => Ok(()),
        result => result,
    }
}

impl Store for LocalStore {
    fn location(&self) -> String {
        self.folder.display().to_string()
    }

    fn tuning(&self) -> Tuning {
        let in_flight = if self.in_memory { 0 } else { 4 };
        Tuning { write_size: 4 << 20, read_size: 4 << 20, read_gap: 0, in_flight, part_size: 0 }
    }

    fn child(&self, name: &str) -> Arc<dyn Store> {
        Arc::new(Self { folder: self.path(name), ..*self })
    }

    fn local_path(&self, name: &str) -> Option<PathBuf> {
        Some(self.path(name))
    }

    fn create_folder(&self) -> io::Result<bool> {
        let missing: Vec<_> = self.folder.ancestors().take_while(|path| !path.exists()).collect();
        fs::create_dir_all(&self.folder)?;
        missing.iter().filter_map(|path| path.parent()).try_for_each(sync_folder)?;
        Ok(!missing.is_empty())
    }

    fn remove_folder(&self) -> io::Result<()> {
        fs::remove_dir(&self.folder)
    }

    fn sync_folder(&self) -> io::Result<()> {
        sync_folder(&self.folder)
    }

    fn list(&self) -> io::Result<Vec<String>> {
        let entries = fs::read_dir(&self.folder)?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn modified(&self, name: &str) -> io::Result<SystemTime> {
        fs::metadata(self.path(name))?.modified()
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn Reader>> {
        Ok(Box::new(reader::LocalReader::open(&self.path(name), self.features.direct_io)?))
    }

    fn create(&self, name: &str, size_hint: u64) -> io::Result<Box<dyn Writer>> {
        let file = File::create_new(self.path(name))?;
        Ok(Box::new(writer::LocalWriter::new(file, size_hint, self.features.direct_io)))
    }

    fn stage(&self, name: &str, size_hint: u64, replace: bool) -> io::Result<Box<dyn Writer>> {
        Ok(Box::new(staged::Staged::new(self, name, size_hint, replace)?))
    }

    fn put(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let mut file = File::create_new(self.path(name))?;
        file.write_all(bytes)?;
        if bytes.is_empty() { Ok(()) } else { file.sync_all() }
    }

    fn touch(&self, name: &str) -> io::Result<()> {
        File::options().write(true).open(self.path(name))?.set_modified(SystemTime::now())
    }

    fn link(&self, name: &str, source: &dyn Store, source_name: &str) -> io::Result<()> {
        // A link to a symbolic link would still depend on the other folder.
        let source =
            source.local_path(source_name).ok_or(ErrorKind::CrossesDevices)?.canonicalize()?;
        self.hard_link(&source, &self.path(name))
    }

    fn publish(&self, marker: &str, name: &str, bytes: &[u8], replace: bool) -> io::Result<()> {
        let (from, to) = (self.path(marker), self.path(name));
        let mut file = File::options().write(true).open(&from)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        drop(file);
        if replace {
            return fs::rename(from, to);
        }
        self.rename_exclusively(&from, &to, || {
            // An empty file claims the name. Readers take it for an unfinished save.
            File::create_new(&to)?;
            fs::rename(&from, &to).inspect_err(|_| drop(fs::remove_file(&to)))
        })
    }

    fn swap(&self, name: &str, expected: Option<&[u8]>, bytes: &[u8]) -> io::Result<bool> {
        swap::swap(&self.path(name), expected, bytes)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        match fs::remove_file(self.path(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }
}
