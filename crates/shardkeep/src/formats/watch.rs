//! Tells whether a checkpoint has been replaced or deleted since a reader began with it.
//!
//! The files of other formats have fixed names, so a reader that races with a writer may get some
//! of each save, or miss some. So it takes a [`Watch`] before it reads, and asks that afterwards.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::SystemTime;

use shardkeep_format::Hash;
use shardkeep_format::native::{ROOT, SaveId};
use shardkeep_format::orbax::{BACKUP, COMMIT_MARKER, STEP_METADATA};
use shardkeep_store::sync::Mutex;

use crate::commit::read_summary;
use crate::folder::ReadFolder;
use crate::runtime::Location;
use crate::{Error, Result};

/// Files that change whenever a checkpoint does, and their state when they were first seen. Clones
/// share one list.
#[derive(Clone, Default)]
pub struct Watch {
    watched: Arc<Mutex<Vec<WatchedFile>>>,
}

#[derive(Clone)]
struct WatchedFile {
    files: ReadFolder,
    file: String,
    state: Seen,
}

/// What a file was like when the watch began.
#[derive(Clone, Copy)]
enum Seen {
    Present,
    Absent,
    Modified(SystemTime),
    /// This also tells apart two saves within a second, which a bucket's times do not.
    Contents(Hash),
    /// The root of a checkpoint in our own format.
    Root(SaveId),
}

impl Watch {
    /// Watches whatever is at `location`. If that is neither one of our checkpoints nor a step of
    /// Orbax's, `open` opens it, and so adds the files that it reads.
    pub(super) fn of<T>(
        location: &Location,
        open: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<Self> {
        let files = location.folder()?;
        let watch = Self::of_orbax_step(location)?;
        if unless_outage(&files, is_present(&files, ROOT))? == Some(true) {
            if let Some(summary) = unless_outage(&files, read_summary(&files))? {
                watch.add(&files, ROOT, Seen::Root(summary.id));
            }
        } else if watch.identity().is_empty() {
            watch.add(&files, ROOT, Seen::Absent);
            watch.add(&files, STEP_METADATA, Seen::Absent);
            unless_outage(&files, open(&watch))?;
        }
        Ok(watch)
    }

    /// Watches the step of Orbax's that `location` is, or is an item of. The folder of anything else
    /// is only watched for its removal.
    pub(super) fn of_orbax_step(location: &Location) -> Result<Self> {
        let watch = Self::default();
        let files = location.folder()?;
        if files.local_path("").is_some_and(|folder| folder.is_dir()) {
            watch.add(&files, "", Seen::Present);
        }
        if !watch.add_step(&files)?
            && let Some(store) = location.split().and_then(|(parent, _)| parent.folder().ok())
        {
            watch.add_step(&store)?;
        }
        Ok(watch)
    }

    /// Returns whether the folder is a step. Its metadata has the time at which its save began. In
    /// a bucket, its marker is the first file that a deletion removes. A step with a backup is the
    /// old checkpoint for as long as that is there.
    fn add_step(&self, step: &ReadFolder) -> Result<bool> {
        if let Some(index) = unless_outage(step, step.read(BACKUP))?.flatten() {
            self.add(step, BACKUP, Seen::Contents(Hash::of(&index)));
            return Ok(true);
        }
        let Some(metadata) = unless_outage(step, step.read(STEP_METADATA))?.flatten() else {
            return Ok(false);
        };
        self.add(step, BACKUP, Seen::Absent);
        self.add(step, STEP_METADATA, Seen::Contents(Hash::of(&metadata)));
        if let Some(is_marked) = unless_outage(step, is_present(step, COMMIT_MARKER))? {
            self.add(step, COMMIT_MARKER, if is_marked { Seen::Present } else { Seen::Absent });
        }
        Ok(true)
    }

    /// Watches the time of a file, and returns it.
    pub(super) fn add_file(&self, files: &ReadFolder, file: &str) -> Option<SystemTime> {
        let time = files.modified(file).ok()?;
        self.add(files, file, Seen::Modified(time));
        Some(time)
    }

    fn add(&self, files: &ReadFolder, file: &str, state: Seen) {
        self.watched.lock().push(WatchedFile { files: files.clone(), file: file.into(), state });
    }

    /// Names the save, in the same way on every host. Empty if its format has no such name.
    pub fn identity(&self) -> String {
        let name = |watched: &WatchedFile| match watched.state {
            Seen::Contents(hash) => Some(hash.to_string()),
            Seen::Root(id) => Some(id.to_string()),
            _ => None,
        };
        self.watched.lock().iter().filter_map(name).collect()
    }

    /// A file that cannot be examined counts as unchanged.
    pub fn has_changed(&self) -> bool {
        let watched = self.watched.lock().clone();
        watched.iter().any(WatchedFile::has_changed)
    }
}

impl WatchedFile {
    fn has_changed(&self) -> bool {
        let Self { files, file, state } = self;
        match *state {
            Seen::Present => matches!(is_present(files, file), Ok(false)),
            Seen::Absent => matches!(is_present(files, file), Ok(true)),
            Seen::Modified(time) => match files.modified(file) {
                Ok(now) => now != time,
                Err(error) => error.kind() == ErrorKind::NotFound,
            },
            Seen::Contents(hash) => match files.read(file) {
                Ok(contents) => contents.map(|contents| Hash::of(&contents)) != Some(hash),
                Err(error) => error.kind() == ErrorKind::StaleNetworkFileHandle,
            },
            Seen::Root(id) => match read_summary(files) {
                Ok(summary) => summary.id != id,
                Err(error) => matches!(error, Error::NotFound(_)),
            },
        }
    }
}

fn is_present(files: &ReadFolder, file: &str) -> Result<bool> {
    match files.modified(file) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(false)
        }
        result => result.map(|_| true),
    }
}

/// Turns an error into `None`, since a reader that needs the file will meet the same error. A
/// bucket's outage stays an error: it may end, and the reader would then go on unchecked.
pub(super) fn unless_outage<T>(files: &ReadFolder, result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Cancelled) => Err(Error::Cancelled),
        Err(error @ Error::Storage { .. })
            if files.is_bucket() && error.kind() != ErrorKind::PermissionDenied =>
        {
            Err(error)
        }
        result => Ok(result.ok()),
    }
}
