//! Lists, reads and appends the records of a folder of live weights.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::time::{SystemTime, UNIX_EPOCH};

use shardkeep_format::live::{FullName, PATCHES, Record, RecordName, Version};
use shardkeep_format::native::SaveId;
use shardkeep_store::{IfExists, is_partial};

use crate::error::if_there;
use crate::folder::Folder;
use crate::{Error, Result};

/// A folder of live weights, which need not exist.
#[derive(Clone)]
pub struct Log {
    pub folder: Folder,
    pub(super) patches: Folder,
}

/// What the names in the folder say.
#[derive(Default)]
pub struct LogListing {
    pub positions: BTreeSet<u64>,
    /// By position. Some may be unfinished, or of versions that were never committed.
    pub fulls: Vec<FullName>,
    /// Files that are being written, or whose writers were killed.
    pub(super) partial: Vec<String>,
}

impl LogListing {
    /// The highest position, or 0 if there is none.
    pub(super) fn end(&self) -> u64 {
        self.positions.last().copied().unwrap_or(0)
    }
}

impl Log {
    pub fn new(folder: Folder) -> Self {
        Self { patches: folder.child(PATCHES), folder }
    }

    pub fn list(&self) -> Result<LogListing> {
        let mut listing = LogListing::default();
        for name in if_there(self.folder.list())?.unwrap_or_default() {
            listing.positions.extend(RecordName::parse(&name).map(|record| record.0));
            listing.fulls.extend(FullName::parse(&name));
            listing.partial.extend(is_partial(&name).then_some(name));
        }
        Ok(listing)
    }

    /// `None` if it is not there.
    pub fn record(&self, position: u64) -> Result<Option<Record>> {
        match self.folder.decode(&RecordName(position).to_string(), Record::decode) {
            // It was removed while it was being read.
            Err(e)
                if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle) =>
            {
                Ok(None)
            }
            result => result,
        }
    }

    /// Whether an empty file only claims the record's name, as on a file system that has no
    /// exclusive rename. Its writer is about to replace it, or has been killed.
    pub(super) fn is_reserved(&self, position: u64) -> Result<bool> {
        if self.folder.is_bucket() {
            return Ok(false);
        }
        let record = self.folder.open_if_there(&RecordName(position).to_string())?;
        Ok(record.is_some_and(|record| record.size() == 0))
    }

    pub fn full(&self, name: FullName) -> Folder {
        self.folder.child(&name.to_string())
    }

    /// Commits `position`, and returns the record's size. Fails with `AlreadyExists` if it is taken.
    pub(super) fn append(
        &self,
        position: u64,
        publisher: SaveId,
        weights: Option<Version>,
    ) -> Result<u64> {
        let age = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let bytes = Record::new(publisher, age.as_millis() as u64, weights).encode();
        let bytes = bytes.map_err(|why| Error::unsupported(format!("the record {why}")))?;
        let size = self.folder.write(&RecordName(position).to_string(), &bytes, IfExists::Fail)?;
        self.folder.sync().map(|()| size)
    }
}
