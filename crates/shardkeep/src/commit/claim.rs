//! Exclusive use of a folder for a format whose files have fixed names, and the removal of what a
//! conversion leaves there.
//!
//! A claim is a save's marker that has no other beside it. Under it a conversion puts a flag, writes
//! its files, and commits with the one that readers start from. While the flag is there, every file
//! of the format that no such commit needs is garbage, which the holder of any later claim removes.

use std::fmt::Display;
use std::time::Duration;

use shardkeep_format::native::FileName;
use shardkeep_store::{IfExists, Stop, is_partial};

use super::{Transaction, file_set};
use crate::folder::Folder;
use crate::{Error, Result};

/// Two that claim a folder at once both step back, each for a random time.
const ATTEMPTS: u32 = 4;

/// The file that says that a conversion to `format` has not finished.
pub(crate) fn flag(format: impl Display) -> String {
    format!(".shardkeep-{format}.unfinished")
}

/// Lists what conversions that have ended left among the names in a folder, in the order in which
/// to remove it. A name that ends in `/` is an empty folder.
pub(crate) type FindLeftovers = fn(&Folder, &[String]) -> Result<Vec<String>>;

/// Removes the leftovers, unless a save or a conversion is running in the folder.
pub(crate) fn remove_leftovers(folder: Folder, leftovers: FindLeftovers) -> Result<()> {
    match Claim::take(folder, leftovers) {
        Ok(claim) => {
            let removed = claim.remove_abandoned();
            claim.transaction.abort();
            removed
        }
        Err(Error::AlreadyExists(_)) => Ok(()),
        Err(error) => Err(error),
    }
}

pub(crate) struct Claim {
    folder: Folder,
    transaction: Transaction,
    leftovers: FindLeftovers,
}

impl Claim {
    /// Runs `write` with the folder to itself, if `admit` accepts the visible names that are there.
    /// Whatever comes of it, only a committed checkpoint stays.
    pub fn run<T>(
        folder: Folder,
        format: impl Display,
        leftovers: FindLeftovers,
        admit: impl FnOnce(&Folder, Vec<String>) -> Result<T>,
        write: impl FnOnce(&Self, T) -> Result<u64>,
    ) -> Result<u64> {
        let (claim, admitted) = Self::begin(folder, format, leftovers, admit)?;
        let written = write(&claim, admitted).and_then(|bytes| claim.sync().map(|()| bytes));
        claim.end();
        written
    }

    /// The first half of [`run`](Self::run). Dropping the claim without [`end`](Self::end) is like
    /// being killed.
    pub fn begin<T>(
        folder: Folder,
        format: impl Display,
        leftovers: FindLeftovers,
        admit: impl FnOnce(&Folder, Vec<String>) -> Result<T>,
    ) -> Result<(Self, T)> {
        let claim = Self::take(folder, leftovers)?;
        let flag = flag(format);
        let admitted = claim.remove_abandoned().and_then(|()| {
            let mut found = claim.folder.names()?;
            found.retain(|name| !name.starts_with('.') && FileName::parse(name).is_none());
            admit(&claim.folder, found)
        });
        let admitted = match admitted {
            Ok(admitted) => admitted,
            Err(error) => {
                claim.transaction.abort();
                return Err(error);
            }
        };
        match claim.folder.put(&flag, &[]) {
            Ok(()) => Ok((claim, admitted)),
            Err(error) => {
                claim.end();
                Err(error)
            }
        }
    }

    /// Gives the folder up, and removes all that no commit needs.
    pub fn end(self) {
        // What cannot be removed now goes with the next conversion here.
        super::debris::best_effort(Stop::briefly(|| self.remove_all(|_| false)));
        self.transaction.abort();
    }

    /// The file that is in the folder for as long as the claim holds.
    pub fn marker(&self) -> &str {
        self.transaction.marker()
    }

    fn take(folder: Folder, leftovers: FindLeftovers) -> Result<Self> {
        for _ in 0..ATTEMPTS {
            let transaction = Transaction::begin(folder.clone(), IfExists::Replace)?;
            let is_rival = |name: &String| {
                matches!(FileName::parse(name), Some(FileName::Pending { .. }))
                    && name != transaction.marker()
            };
            let is_contested = folder.names().map(|names| names.iter().any(is_rival));
            if matches!(is_contested, Ok(false)) {
                return Ok(Self { folder, transaction, leftovers });
            }
            let pause = Duration::from_millis((transaction.id().0.0 % 100) as u64);
            transaction.abort();
            is_contested?;
            std::thread::sleep(pause);
        }
        Err(Error::already_exists(format!("another save or conversion is writing to {folder}")))
    }

    pub fn store(&self) -> &Folder {
        &self.folder
    }

    /// Random digits, for names that must be new.
    pub fn id(&self) -> String {
        self.transaction.id().to_string()
    }

    /// Makes the folder's entries durable. Fails if the claim has been taken for dead, since the
    /// files written under it may then be gone.
    pub fn sync(&self) -> Result<()> {
        self.folder.sync()?;
        self.folder.modified(self.marker()).map(drop)
    }

    /// Clears up after a conversion that was killed.
    fn remove_abandoned(&self) -> Result<()> {
        self.remove_all(is_partial)
    }

    /// Installs what has been committed. If there are leftovers, removes them and the files that
    /// `also` picks.
    fn remove_all(&self, also: fn(&str) -> bool) -> Result<()> {
        let mut names = self.folder.names()?;
        if file_set::is_committed(&names) {
            self.sync()?;
            file_set::install(&self.folder)?;
            names = self.folder.names()?;
        }
        let doomed = (self.leftovers)(&self.folder, &names)?;
        if doomed.is_empty() {
            return Ok(());
        }
        // Until this sync a power cut could bring back the commit that needs these files.
        self.sync()?;
        for name in names.iter().filter(|name| also(name)).chain(&doomed) {
            match name.strip_suffix('/') {
                Some(inner) => drop(self.folder.child(inner).remove_empty()),
                None => self.folder.remove(name)?,
            }
        }
        Ok(())
    }
}
