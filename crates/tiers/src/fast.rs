//! The fast tier: a folder in which a step appears and vanishes by one rename.

use std::path::Path;

use shardkeep::engine::format::Hash;
use shardkeep::engine::format::native::{ROOT, SideFile};
use shardkeep::engine::format::orbax::TEMPORARY;
use shardkeep::engine::{
    self, Budget, Entry, Folder, Inventory, Location, Monitor, Reading, Source, TemporaryName,
    Transfer, if_there, is_native_file,
};
use shardkeep::{Error, Result};

use crate::key::Key;
use crate::native;
use crate::step::StepRecord;

pub(crate) struct Fast {
    pub location: Location,
    pub folder: Folder,
}

impl Fast {
    pub fn open(path: &Path) -> Result<Self> {
        let location = Location::new(path, &Vec::new())?;
        if location.local().is_none() {
            return Err(Error::mismatch(format!("--fast must be a folder, not {location}")));
        }
        let folder = location.folder()?;
        folder.create()?;
        Ok(Self { location, folder })
    }

    pub fn step(&self, key: &Key) -> Location {
        self.location.join(&key.to_string())
    }

    /// False only if the step is known not to be there.
    pub fn may_have(&self, key: &Key) -> bool {
        let name = key.to_string();
        self.folder.is_link(&name) || self.folder.has(&name).unwrap_or(true)
    }

    pub fn files(&self, key: &Key) -> Result<Inventory> {
        let store = self.step(key).folder()?;
        Inventory::list(&store)?.without_debris(&store)
    }

    /// Fails unless the step is committed, and has all its files at their full sizes.
    pub fn ensure_complete(&self, key: &Key) -> Result<()> {
        let unwatched = Monitor::default();
        let reading = Reading::new(Budget::new(None)?, &unwatched);
        open(&self.step(key))?.ensure_complete(&reading)
    }

    /// The step's folder, and those that Orbax writes to before it renames one into place.
    fn drafts(&self, key: &Key) -> Result<Vec<String>> {
        let prefix = format!("{}{TEMPORARY}", key.step);
        let names = self.folder.child(&key.execution).names()?;
        let others = names.iter().filter(|name| TemporaryName::unhidden(name).starts_with(&prefix));
        Ok(others
            .map(|name| format!("{}/{name}", key.execution))
            .chain([key.to_string()])
            .collect())
    }

    /// When a save of the step last wrote anything, in seconds from 1970. Zero unless that is
    /// later than all of `known`.
    pub fn last_write(&self, key: &Key, known: &Inventory) -> Result<i64> {
        let mut latest = 0;
        for draft in self.drafts(key)? {
            match Inventory::list(&self.folder.child(&draft)) {
                Err(Error::Unsupported(_)) => {}
                found => latest = latest.max(found?.modified()),
            }
        }
        Ok(if latest > known.modified() { (latest / 1_000_000_000) as i64 } else { 0 })
    }

    /// Whether steps have gone from here to `durable`. It outlives the database, so that an empty
    /// mount point is not then taken for a new tier.
    pub fn has_copied_to(&self, durable: &Location) -> bool {
        self.folder.has(&receipt(durable)).unwrap_or(false)
    }

    pub fn note_copied_to(&self, durable: &Location) {
        // A full fast tier must not hold up the copies that will empty it.
        let _ = self.folder.mark(&receipt(durable));
    }

    /// Deletes the step for good. Beside a step in our own format, users' files stay.
    pub fn delete(&self, key: &Key, record: &StepRecord) -> Result<()> {
        let store = self.step(key).folder()?;
        let names = store.names()?;
        if names.iter().all(|name| native::is_ours(name)) {
            return self.remove(key);
        }
        if names.iter().any(|name| is_native_file(name)) {
            return native::delete(&store);
        }
        let is_unfinished_save =
            record.finalized == 0 && !record.in_durable && !record.is_inherited;
        if is_unfinished_save || Entry::at(&self.step(key))?.is_foreign() {
            return self.remove(key);
        }
        // Only users' files are left.
        Ok(())
    }

    /// Removes the step's folder, with all that a save or a fetch of it may have left.
    pub fn remove(&self, key: &Key) -> Result<()> {
        let folder = &self.folder;
        let scrap = TemporaryName::Scrap.of(key);
        folder.remove_tree(&scrap)?;
        if_there(folder.rename(&key.to_string(), folder, &scrap))?;
        folder.remove_tree(&scrap)?;
        self.drafts(key)?.iter().try_for_each(|draft| folder.remove_tree(draft))
    }

    pub fn set_aside(&self, key: &Key) -> Result<()> {
        engine::set_aside(&self.step(key), "damaged").map(drop)
    }

    /// Brings the step from `source`, checks it, and returns its files.
    pub fn fetch(&self, key: &Key, source: &Folder, monitor: &Monitor) -> Result<Inventory> {
        self.remove(key)?;
        let scrap = TemporaryName::Scrap.of(key);
        let fetch = || {
            let target = self.folder.child(&scrap);
            keep_private(source, &target)?;
            let transfer = Transfer { from: source, to: &target, monitor };
            let mut files = Inventory::list(source)?;
            // Added metrics follow later, and a hold is on one copy only.
            files.files.retain(|file| SideFile::parse(&file.name).is_none());
            transfer.copy(&files)?;
            verify(&self.location.join(&scrap), monitor)?;
            self.folder.commit_folder(&scrap, &key.to_string())?;
            self.folder.child(&key.execution).sync()?;
            self.files(key)
        };
        fetch().inspect_err(|_| drop(self.remove(key)))
    }
}

/// The file that says that steps have gone to `durable`.
fn receipt(durable: &Location) -> String {
    format!(".shardkeep-fed-{}", Hash::of(durable.to_string().as_bytes()))
}

/// Makes the copy of a step no more open than the step, its run and its tier are.
pub(crate) fn keep_private(step: &Folder, copy: &Folder) -> Result<()> {
    for name in [ROOT, "", "..", "../.."] {
        copy.restrict_like(step, name)?;
    }
    Ok(())
}

/// Whoever finalizes a step says that its save has finished, which JAX's pytree format cannot show.
fn open(location: &Location) -> Result<Source> {
    Ok(Source::open(location)?.filling_absent_chunks())
}

/// Reads all of a checkpoint, and checks it as far as its format allows.
pub(crate) fn verify(location: &Location, monitor: &Monitor) -> Result<()> {
    open(location)?.verify(&Reading::new(Budget::new(None)?, monitor))
}
