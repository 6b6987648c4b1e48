//! A reader's hold on a step, which retention honours for as long as the reader lives.

use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use shardkeep_format::Hash;
use shardkeep_format::native::{FileName, Holder, SaveId, SideFile, SideKind};
use shardkeep_format::orbax::TOMBSTONE;
use shardkeep_store::Stop;

use super::debris::{best_effort, remove_side_files};
use super::{SaveFiles, owner, read_summary};
use crate::error::if_there;
use crate::folder::{Folder, ReadFolder};
use crate::{Error, Result};

const HEARTBEAT: Duration = Duration::from_secs(30);
/// It leaves room for missed heartbeats, and for clocks that differ between hosts.
const EXPIRY: Duration = Duration::from_secs(300);
/// A tombstone that stays beside the root for this long is that of a deletion that was killed.
const LONGEST_DECISION: Duration = Duration::from_secs(5);

/// Stands for the save's id in a hold on a step in Orbax's format, which has none.
pub(crate) const NO_SAVE: SaveId = SaveId(Hash(0));

/// A name for a new hold of this process.
pub fn new_holder() -> Result<Holder> {
    Ok(Holder { owner: owner::this_process(), nonce: owner::random()? as u64 })
}

/// Whether this is the hold of a reader that has died.
pub(crate) fn is_expired(folder: &ReadFolder, file: &SideFile) -> bool {
    matches!(file.kind, SideKind::Hold(holder)
        if owner::has_ended(holder.owner) || owner::is_older_than(folder, &file.name, EXPIRY))
}

pub(crate) fn is_held(folder: &ReadFolder, listing: &SaveFiles, id: SaveId) -> bool {
    let is_hold = |file: &&SideFile| file.id == id && matches!(file.kind, SideKind::Hold(_));
    listing.side.iter().filter(is_hold).any(|file| !is_expired(folder, file))
}

/// Whether a live reader holds the step in `folder`, whatever its format.
pub(crate) fn has_live_hold(folder: &ReadFolder) -> Result<bool> {
    let listing = SaveFiles::of(folder)?;
    Ok(listing.side.iter().any(|file| is_held(folder, &listing, file.id)))
}

/// It ends with [`release`](Self::release). One that is only dropped expires.
pub struct Hold {
    folder: Folder,
    file: SideFile,
    _heartbeat: Sender<()>,
}

impl Hold {
    /// Fails with `NotFound` if the checkpoint is gone, or retention got to it first.
    pub fn take(folder: Folder) -> Result<Self> {
        let id = read_summary(&folder)?.id;
        Self::take_while(folder.clone(), id, || Ok(read_summary(&folder)?.id == id))
    }

    /// As [`take`](Self::take), for save `id` of any format. `is_there` says if it still is.
    pub(crate) fn take_while(
        folder: Folder,
        id: SaveId,
        is_there: impl Fn() -> Result<bool>,
    ) -> Result<Self> {
        let file = SideFile::hold(id, new_holder()?);
        let _heartbeat = owner::heartbeat(folder.clone(), file.name.clone(), HEARTBEAT)?;
        // A reader that may not write must find that out soon.
        Stop::briefly(|| if_there(folder.put(&file.name, &[])))?;
        let hold = Self { folder, file, _heartbeat };
        match hold.confirm(is_there) {
            Ok(()) => Ok(hold),
            Err(error) => {
                hold.release();
                Err(error)
            }
        }
    }

    /// Waits for a deletion that has begun to see this hold and give up, or to go through.
    fn confirm(&self, is_there: impl Fn() -> Result<bool>) -> Result<()> {
        let folder = &self.folder;
        let id = self.file.id;
        let began = Instant::now();
        loop {
            let listing = SaveFiles::of(folder)?;
            if !is_there()? {
                return Err(Error::not_found("the checkpoint has been deleted or replaced"));
            }
            let is_contested = listing.ours.contains(&FileName::Discarded { id })
                || listing.foreign.iter().any(|name| name == TOMBSTONE);
            if !is_contested || began.elapsed() > LONGEST_DECISION {
                let expired = listing.side.iter().filter(|file| is_expired(folder, file));
                best_effort(remove_side_files(folder, expired));
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(2) + began.elapsed() / 4);
        }
    }

    pub fn release(self) {
        let folder = &self.folder;
        Stop::briefly(|| {
            best_effort(remove_side_files(folder, [&self.file].into_iter()));
            // This file may have been all that kept a deleted step's folder.
            if folder.capabilities().has_exact_listings {
                let _ = folder.remove_empty();
            }
        });
    }
}
