//! The commit protocol: a save becomes a checkpoint when its marker turns into the root.

pub(crate) mod claim;
pub(crate) mod debris;
pub(crate) mod delete;
pub(crate) mod file_set;
pub(crate) mod hold;
pub(crate) mod metrics;
pub(crate) mod owner;
mod save_files;

use std::io::ErrorKind;
use std::time::Duration;

use crossbeam_channel::Sender;
pub use debris::{reclaim, take_part};
pub use save_files::read_summary;
pub(crate) use save_files::{SaveFiles, read_root};
use shardkeep_format::Hash;
use shardkeep_format::native::{FileName, ROOT, Root, SaveId};
use shardkeep_store::{IfExists, Stop};

use crate::error::Hint;
use crate::folder::Folder;
use crate::{Error, Result};

pub(crate) const HEARTBEAT: Duration = Duration::from_secs(60);

/// Bytes in a new checkpoint's arrays, in all its files, and in its root.
#[derive(Clone, Copy, Debug)]
pub struct Committed {
    pub nbytes: u64,
    pub stored_bytes: u64,
    pub root_bytes: u64,
}

/// One attempt to put a checkpoint in a folder. The primary process holds it, and ends it with
/// [`finish`](Self::finish) or [`abort`](Self::abort). Dropping it is like being killed.
pub struct Transaction {
    folder: Folder,
    id: SaveId,
    marker: String,
    if_exists: IfExists,
    made_folder: bool,
    _heartbeat: Sender<()>,
}

impl Transaction {
    pub fn begin(folder: Folder, if_exists: IfExists) -> Result<Self> {
        Self::begin_as(folder, if_exists, None)
    }

    /// As [`begin`](Self::begin), with a random `id` that the caller has drawn.
    pub fn begin_as(folder: Folder, if_exists: IfExists, id: Option<SaveId>) -> Result<Self> {
        let id = id.unwrap_or(SaveId(Hash(owner::random()?)));
        let marker = FileName::Pending { id, owner: owner::this_process() }.to_string();
        if let Some(listing) = SaveFiles::list_for_writing(&folder)? {
            // The room that killed saves hold may be the room that this one needs.
            let reclaimed = debris::reclaim_dead(&folder, &listing).unwrap_or(true);
            if if_exists == IfExists::Fail {
                let fresh = if reclaimed { SaveFiles::list(&folder)? } else { Some(listing) };
                fresh.map_or(Ok(()), |listing| listing.ensure_free(&folder))?;
            }
        }
        if if_exists == IfExists::Replace {
            keep_private(&folder)?;
        }
        let _heartbeat = owner::heartbeat(folder.clone(), marker.clone(), HEARTBEAT)?;
        let mut this = Self { folder, id, marker, if_exists, made_folder: false, _heartbeat };
        match this.put_marker() {
            Ok(()) => Ok(this),
            Err(error) => {
                this.abort();
                Err(error)
            }
        }
    }

    /// Makes the commit fail if the folder has a checkpoint by then, even after a `begin` that may
    /// replace one. So a save can go beside other files, and still replace nothing.
    pub fn forbid_overwrite(&mut self) {
        self.if_exists = IfExists::Fail;
    }

    fn put_marker(&mut self) -> Result<()> {
        let folder = &self.folder;
        let mut tries = 0;
        loop {
            self.made_folder |= folder.create()?;
            match folder.create_marker(&self.marker) {
                // Another process's clean-up removed the folder while it was still empty.
                Err(error) if error.kind() == ErrorKind::NotFound && tries < 3 => tries += 1,
                result => return result,
            }
        }
    }

    pub fn id(&self) -> SaveId {
        self.id
    }

    /// The file that is in the folder for as long as this save may still commit.
    pub fn marker(&self) -> &str {
        &self.marker
    }

    /// Publishes the root that `write` returns, whose files are all durable. If either step fails,
    /// the save is aborted.
    pub fn finish(self, write: impl FnOnce(SaveId) -> Result<Root>) -> Result<Committed> {
        let published = write(self.id).and_then(|root| {
            let root_bytes = self.publish(&root)?;
            let stored_bytes = root_bytes + root.data_bytes();
            Ok(Committed { nbytes: root.manifest.nbytes(), stored_bytes, root_bytes })
        });
        if published.is_err() {
            self.abort();
            return published;
        }
        // Until this sync a power cut could bring the old root back, so the old files must stay.
        self.folder.sync()?;
        // The checkpoint is safe. What cannot be removed now goes with the next save here.
        debris::best_effort(debris::sweep(&self.folder, self.id));
        published
    }

    fn publish(&self, root: &Root) -> Result<u64> {
        let folder = &self.folder;
        let bytes = root.encode().map_err(|why| Error::unsupported(format!("the root {why}")))?;
        folder.sync()?;
        match folder.publish(&self.marker, ROOT, &bytes, self.if_exists) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                // On a network file system a resent request can collide with its own success.
                if read_summary(folder).is_ok_and(|summary| summary.id == self.id) {
                    return Ok(bytes.len() as u64);
                }
                Err(Error::already_exists(format!("another save committed {folder} first."))
                    .with_hint(Hint::Overwrite))
            }
            result => result.map(|()| bytes.len() as u64),
        }
    }

    /// Removes this save's files, as far as the storage lets it.
    pub fn abort(self) {
        debris::best_effort(Stop::briefly(|| {
            if self.folder.store().has_writes_in_doubt() && self.has_no_root() {
                debris::discard_with_late_files(&self.folder, self.id, &self.marker)
            } else {
                debris::discard(&self.folder, self.id, Some(&self.marker))
            }
        }));
        if self.made_folder {
            let _ = self.folder.remove_empty();
        }
    }

    /// As [`abort`](Self::abort), while other processes may still be writing. If that leaves a
    /// tombstone which can go once they have all stopped, this returns it.
    pub fn abort_during_writes(self) -> Option<Tombstone> {
        if !Stop::briefly(|| self.has_no_root()) {
            self.abort();
            return None;
        }
        let Self { folder, id, marker, made_folder, .. } = self;
        debris::best_effort(Stop::briefly(|| {
            debris::discard_with_late_files(&folder, id, &marker)
        }));
        Tombstone::removable(folder, id).map(|tombstone| Tombstone { made_folder, ..tombstone })
    }

    fn has_no_root(&self) -> bool {
        self.folder.modified(ROOT).is_err()
    }
}

/// The file that disowns whatever the processes of an aborted save still write.
pub struct Tombstone {
    folder: Folder,
    id: SaveId,
    made_folder: bool,
}

impl Tombstone {
    /// The tombstone that save `id` has if it is aborted. `None` in a bucket, where it must stay,
    /// since a request can land after the process that sent it has stopped.
    pub fn removable(folder: Folder, id: SaveId) -> Option<Self> {
        (!folder.capabilities().retries_requests).then_some(Self { folder, id, made_folder: false })
    }

    /// Once all processes have stopped: removes what they wrote, and then the tombstone.
    ///
    /// Without a tombstone the save may have committed. This host may not see its root yet, since a
    /// mount can remember that a file was missing.
    pub fn remove(self) {
        if self.folder.modified(&FileName::Discarded { id: self.id }.to_string()).is_ok() {
            debris::best_effort(debris::discard(&self.folder, self.id, None));
        }
        if self.made_folder {
            let _ = self.folder.remove_empty();
        }
    }
}

/// Makes the files of a save as private as the checkpoint that it replaces.
pub(crate) fn keep_private(folder: &Folder) -> Result<()> {
    folder.restrict_like(folder, ROOT)
}

/// Whether another process's `marker` is in the folder as this process sees it.
pub fn sees_marker(folder: &Folder, marker: &str) -> Result<bool> {
    keep_private(folder)?;
    // Creating the folder gets past a network file system's memory that it did not exist.
    let made_folder = folder.create()?;
    let found = folder.has(marker)?;
    if made_folder && !found {
        let _ = folder.remove_empty();
    }
    Ok(found)
}
