//! What a process keeps from one published version to the next, and the primary's place in the log.

use std::sync::Arc;

use shardkeep_format::Hash;
use shardkeep_format::live::Version;
use shardkeep_format::native::{ObjectNotes, SaveId};
use shardkeep_store::sync::Mutex;

use super::host_copy::HostCopy;
use super::log::Log;
use super::sweep::Sweeper;
use crate::commit::debris::best_effort;
use crate::commit::owner;
use crate::folder::Folder;
use crate::formats::native::write::Plan;
use crate::{Error, Result};

/// By default, someone who joins late has at most about so many patches to apply.
const LONGEST_CHAIN: u64 = 100;

pub struct Publisher {
    pub(super) log: Log,
    id: SaveId,
    full_every: Option<u64>,
    sweeper: Sweeper,
    writing: Mutex<Writing>,
    /// The last version, unless a publication has taken it since, to turn it into the next.
    pub(super) previous: Mutex<Option<Previous>>,
}

pub(super) struct Previous {
    pub id: SaveId,
    pub plan: Arc<Plan>,
    pub objects: ObjectNotes,
    pub copy: HostCopy,
}

/// What only the primary knows.
#[derive(Default)]
struct Writing {
    has_claimed: bool,
    /// The position of the last version, unless another has been begun since.
    committed: Option<u64>,
    /// Bytes in that version's arrays.
    nbytes: u64,
    /// The positions and sizes of the patches after the newest full version.
    patches: Vec<(u64, u64)>,
}

impl Publisher {
    /// It touches no storage.
    pub fn new(folder: Folder, full_every: Option<u64>) -> Result<Self> {
        let (sweeper, writing, previous) = Default::default();
        let id = SaveId(Hash(owner::random()?));
        Ok(Self { log: Log::new(folder), id, full_every, sweeper, writing, previous })
    }

    /// On the primary: the position of the next version.
    ///
    /// After a failure it claims the folder again, since the failed version's record may have been
    /// written after all, or may yet arrive.
    pub fn begin(&self) -> Result<u64> {
        let mut writing = self.writing.lock();
        if let Some(position) = writing.committed.take() {
            return Ok(position + 1);
        }
        self.previous.lock().take();
        self.log.patches.create()?;
        let mut end = self.log.list()?.end();
        loop {
            if writing.has_claimed && self.author(end)?.is_some_and(|author| author != self.id) {
                return Err(self.replaced());
            }
            end += 1;
            match self.log.append(end, self.id, None) {
                Err(Error::AlreadyExists(_)) => end = end.max(self.log.list()?.end()),
                result => break result.map(drop)?,
            }
        }
        writing.has_claimed = true;
        // The room that a killed publisher holds may be the room that this one needs.
        self.sweep();
        Ok(end + 1)
    }

    /// On the primary: fails if the folder has been emptied, and another publisher has begun in it.
    /// That one's positions are below `position`, so a commit would not meet them. This misses a
    /// rival that claims an emptied folder between this call and that commit.
    pub(super) fn ensure_unrivalled(&self, position: u64) -> Result<()> {
        let author = match self.author(position - 1)? {
            None => self.author(self.log.list()?.end())?,
            found => found,
        };
        if author.is_some_and(|author| author != self.id) { Err(self.replaced()) } else { Ok(()) }
    }

    /// Who wrote the record at `position`, if there is an intact one.
    fn author(&self, position: u64) -> Result<Option<SaveId>> {
        match self.log.record(position) {
            Err(Error::Corrupt(_)) => Ok(None),
            found => Ok(found?.map(|record| record.publisher)),
        }
    }

    /// On the primary: makes `version` the newest, and returns the size of its record.
    pub(super) fn commit(&self, position: u64, version: Version) -> Result<u64> {
        let nbytes = version.nbytes;
        let patch = version.patch.as_ref().map(|patch| (position, patch.size()));
        let size = match self.log.append(position, self.id, Some(version)) {
            Err(Error::AlreadyExists(_)) => return Err(self.replaced()),
            result => result?,
        };
        let mut writing = self.writing.lock();
        writing.committed = Some(position);
        writing.nbytes = nbytes;
        writing.patches.extend(patch);
        Ok(size)
    }

    /// On the primary, after a commit: sweeps, and says whether that version should be written in
    /// full too.
    pub fn tidy(&self) -> Result<bool> {
        let mut writing = self.writing.lock();
        let Some(position) = writing.committed else { return Ok(false) };
        let swept = self.log.list().and_then(|listing| {
            // The successor may have swept its own claim away, so that the commit met no record.
            if listing.end() > position {
                writing.committed = None;
                return Err(self.replaced());
            }
            self.sweeper.sweep(&self.log, &listing)
        });
        let newest_full = match swept {
            Ok(Some(newest_full)) => newest_full,
            Ok(None) => return Ok(true),
            Err(error @ Error::Storage { .. }) => {
                best_effort(Err(error));
                return Ok(false);
            }
            Err(error) => return Err(error),
        };
        writing.patches.retain(|&(position, _)| position > newest_full);
        let count = writing.patches.len() as u64;
        let bytes: u64 = writing.patches.iter().map(|(_, size)| size).sum();
        Ok(match self.full_every {
            Some(every) => count >= every,
            None => count >= LONGEST_CHAIN || 2 * bytes > writing.nbytes,
        })
    }

    /// Removes what no subscriber can need, as far as the storage lets it.
    pub fn sweep(&self) {
        let swept = self.log.list().and_then(|listing| self.sweeper.sweep(&self.log, &listing));
        best_effort(swept.map(drop));
    }

    fn replaced(&self) -> Error {
        Error::already_exists(format!(
            "another publisher has taken over {}, so this one can publish no more. Give each \
             trainer a folder of its own.",
            self.log.folder
        ))
    }
}
