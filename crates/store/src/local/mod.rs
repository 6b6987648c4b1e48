//! A folder on a local or mounted file system.

mod access;
mod folders;
mod os;
mod reader;
mod rename;
mod staged;
mod swap;
mod writer;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::SystemTime;

use access::Access;
use os::FileSystem;
pub use rename::is_partial;
use tracing::debug;

use crate::sync::Mutex;
use crate::{
    Capabilities, IfExists, ListStore, ReadStore, Reader, RenameStore, Store, Tuning, Writer,
    optional,
};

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
    file_system: FileSystem,
    /// Whether the mount has been seen to rename a file. All children share this.
    can_rename: Arc<AtomicBool>,
    /// Set if what is created here must be private. Children start without it.
    access: Arc<Mutex<Option<Access>>>,
}

impl LocalStore {
    /// `folder` is absolute, so that a change of directory does not move the store.
    pub fn new(folder: PathBuf, mut features: Features) -> Self {
        let file_system = FileSystem::of(&folder);
        features.direct_io &= file_system != FileSystem::Memory;
        Self { folder, features, file_system, can_rename: Arc::default(), access: Arc::default() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    fn access(&self) -> Option<Access> {
        *self.access.lock()
    }

    fn hard_link(&self, from: &Path, to: &Path) -> io::Result<()> {
        if self.features.hard_links {
            fs::hard_link(from, to)
        } else {
            Err(ErrorKind::Unsupported.into())
        }
    }
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder).and_then(|folder| os::sync(&folder)) {
        // Some mounts cannot sync a folder, and a parent may be closed to reading.
        Err(error) if os::is_refusal(&error) => {
            debug!("the folder {folder:?} cannot be synced: {error}");
            Ok(())
        }
        result => result,
    }
}

fn write_durably(mut file: File, bytes: &[u8]) -> io::Result<()> {
    if !bytes.is_empty() {
        file.write_all(bytes)?;
        os::sync(&file)?;
    }
    os::close(file)
}

/// Explains an error that says that the mount lacks a call on which every commit depends.
fn cannot_commit(action: &str, error: io::Error) -> io::Error {
    if !os::is_refusal(&error) {
        return error;
    }
    let message = format!(
        "this file system cannot {action}, which a commit needs ({error}). If it is a mount of a \
         bucket, such as Mountpoint for S3, use the bucket's own URL: s3://, gs:// or az://"
    );
    io::Error::new(ErrorKind::Unsupported, message)
}

impl ReadStore for LocalStore {
    fn location(&self) -> String {
        self.folder.display().to_string()
    }

    fn tuning(&self) -> Tuning {
        let in_flight = if self.file_system == FileSystem::Memory { 0 } else { 4 };
        Tuning { write_size: 4 << 20, read_size: 4 << 20, read_gap: 0, in_flight, part_size: 0 }
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { has_exact_listings: true, ..Capabilities::default() }
    }

    fn as_list_store(&self) -> Option<&dyn ListStore> {
        Some(self)
    }

    fn read_child(&self, name: &str) -> Arc<dyn ReadStore> {
        self.child(name)
    }

    fn local_path(&self, name: &str) -> Option<PathBuf> {
        Some(self.path(name))
    }

    fn refresh(&self) {
        // gcsfuse can keep a file's metadata for ever, but updates it from each listing.
        if self.file_system == FileSystem::Fuse {
            let _ = self.list();
        }
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn Reader>> {
        Ok(Box::new(reader::LocalReader::open(&self.path(name), self.features.direct_io)?))
    }
}

impl ListStore for LocalStore {
    fn list(&self) -> io::Result<Vec<String>> {
        let entries = fs::read_dir(&self.folder)?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn modified(&self, name: &str) -> io::Result<SystemTime> {
        fs::metadata(self.path(name))?.modified()
    }
}

impl Store for LocalStore {
    fn as_rename_store(&self) -> Option<&dyn RenameStore> {
        Some(self)
    }

    fn child(&self, name: &str) -> Arc<dyn Store> {
        Arc::new(Self {
            folder: self.path(name),
            can_rename: Arc::clone(&self.can_rename),
            access: Arc::default(),
            ..*self
        })
    }

    fn create_folder(&self) -> io::Result<bool> {
        let missing: Vec<_> = self.folder.ancestors().take_while(|path| !path.exists()).collect();
        match self.access().zip(self.folder.parent()) {
            Some((access, parent)) => {
                fs::create_dir_all(parent)?;
                access.create_folder(&self.folder)?;
            }
            None => fs::create_dir_all(&self.folder)?,
        }
        missing.iter().filter_map(|path| path.parent()).try_for_each(sync_folder)?;
        Ok(!missing.is_empty())
    }

    fn remove_folder(&self) -> io::Result<()> {
        fs::remove_dir(&self.folder)
    }

    fn sync_folder(&self) -> io::Result<()> {
        sync_folder(&self.folder)
    }

    fn restrict_like(&self, model: &dyn ReadStore, name: &str) -> io::Result<()> {
        let Some(path) = model.local_path(name) else { return Ok(()) };
        let found = Access::of_private(&path)?;
        let mut access = self.access.lock();
        *access = Access::stricter(*access, found);
        Ok(())
    }

    fn create(&self, name: &str, size_hint: u64) -> io::Result<Box<dyn Writer>> {
        Ok(Box::new(writer::LocalWriter::create(self, name, size_hint, self.access())?))
    }

    fn stage(
        &self,
        name: &str,
        size_hint: u64,
        if_exists: IfExists,
    ) -> io::Result<Box<dyn Writer>> {
        Ok(Box::new(staged::Staged::new(self, name, size_hint, if_exists)?))
    }

    fn put(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        write_durably(access::create_file(&self.path(name), self.access())?, bytes)
    }

    fn touch(&self, name: &str) -> io::Result<()> {
        let file = File::options().write(true).open(self.path(name))?;
        file.set_modified(SystemTime::now())?;
        os::close(file)
    }

    fn link(&self, name: &str, source: &dyn ReadStore, source_name: &str) -> io::Result<()> {
        // A link to a symbolic link would still depend on the other folder.
        let source =
            source.local_path(source_name).ok_or(ErrorKind::CrossesDevices)?.canonicalize()?;
        self.hard_link(&source, &self.path(name))
    }

    fn create_marker(&self, marker: &str) -> io::Result<()> {
        self.check_rename("")?;
        self.put(marker, &[])?;
        let reopened = File::options().write(true).open(self.path(marker));
        os::close(reopened.map_err(|error| cannot_commit("write to an existing file", error))?)
    }

    fn publish(
        &self,
        marker: &str,
        name: &str,
        bytes: &[u8],
        if_exists: IfExists,
    ) -> io::Result<()> {
        let (from, to) = (self.path(marker), self.path(name));
        write_durably(File::options().write(true).open(&from)?, bytes)?;
        let has_arrived = || rename::holds(&to, bytes);
        if if_exists == IfExists::Replace {
            return rename::confirmed(fs::rename(&from, &to), has_arrived);
        }
        let renamed = self.rename_exclusively(&from, &to, || {
            // An empty file claims the name. Readers take it for an unfinished save.
            let claim = File::create_new(&to)?;
            os::close(claim).and_then(|()| fs::rename(&from, &to)).inspect_err(|_| {
                // A rename that reports a failure may still have replaced the claim.
                if to.metadata().is_ok_and(|found| found.len() == 0) {
                    let _ = fs::remove_file(&to);
                }
            })
        });
        rename::confirmed(renamed, has_arrived)?;
        // If it arrived as a hard link, the marker is still there.
        let _ = fs::remove_file(&from);
        Ok(())
    }

    fn swap(&self, name: &str, expected: Option<&[u8]>, bytes: &[u8]) -> io::Result<bool> {
        swap::swap(&self.path(name), expected, bytes)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        optional(fs::remove_file(self.path(name))).map(drop)
    }
}
