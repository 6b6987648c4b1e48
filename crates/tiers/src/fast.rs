//! The fast tier: a folder in which a step appears and vanishes by one rename.

use std::fs;
use std::path::{Path, PathBuf};

use shardkeep::engine::format::Hash;
use shardkeep::engine::format::native::{ROOT, SideFile};
use shardkeep::engine::store::Store;
use shardkeep::engine::{
    self, Budget, During, Inventory, Location, Monitor, Reading, Source, StepState, Transfer,
    if_there,
};
use shardkeep::{Error, Result};

use crate::key::Key;
use crate::native;
use crate::step::StepRecord;

pub(crate) struct Fast {
    pub location: Location,
    pub folder: PathBuf,
}

impl Fast {
    pub fn open(path: &Path) -> Result<Self> {
        let location = Location::new(path, &Vec::new())?;
        let Some(folder) = location.local().map(Path::to_owned) else {
            return Err(Error::mismatch(format!("--fast must be a folder, not {location}")));
        };
        location.store()?.create_folder().during_at("create", &location)?;
        Ok(Self { location, folder })
    }

    pub fn step(&self, key: &Key) -> Location {
        self.location.join(&key.to_string())
    }

    fn path(&self, key: &Key, suffix: &str) -> PathBuf {
        self.folder.join(format!("{key}{suffix}"))
    }

    /// False only if the step is known not to be there.
    pub fn may_have(&self, key: &Key) -> bool {
        !matches!(if_there(fs::symlink_metadata(self.path(key, ""))), Ok(None))
    }

    pub fn files(&self, key: &Key) -> Result<Inventory> {
        let store = self.step(key).store()?;
        Inventory::list(&*store)?.without_debris(&*store)
    }

    /// Fails unless the step is committed, and has all its files at their full sizes.
    pub fn ensure_complete(&self, key: &Key) -> Result<()> {
        let unwatched = Monitor::default();
        let reading = Reading::new(Budget::new(None)?, &unwatched);
        open(&self.step(key))?.ensure_complete(&reading)
    }

    /// The step's folder, and those that Orbax writes to before it renames one into place.
    fn drafts(&self, key: &Key) -> Result<Vec<Location>> {
        let run = self.location.join(&key.execution);
        let prefix = format!("{}{}", key.step, engine::format::orbax::TEMPORARY);
        let names = engine::names(&*run.store()?)?;
        let others = names.iter().filter(|name| name.starts_with(&prefix));
        Ok(others.map(|name| run.join(name)).chain([self.step(key)]).collect())
    }

    /// When a save of the step last wrote anything, in seconds from 1970. Zero unless that is
    /// later than all of `known`.
    pub fn last_write(&self, key: &Key, known: &Inventory) -> Result<i64> {
        let mut latest = 0;
        for draft in self.drafts(key)? {
            match Inventory::list(&*draft.store()?) {
                Err(Error::Unsupported(_)) => {}
                found => latest = latest.max(found?.modified()),
            }
        }
        Ok(if latest > known.modified() { (latest / 1_000_000_000) as i64 } else { 0 })
    }

    /// Whether steps have gone from here to `durable`. It outlives the database, so that an empty
    /// mount point is not then taken for a new tier.
    pub fn has_fed(&self, durable: &Location) -> bool {
        self.receipt(durable).exists()
    }

    pub fn note_fed(&self, durable: &Location) {
        // A full fast tier must not hold up the copies that will empty it.
        let _ = fs::File::create_new(self.receipt(durable));
    }

    fn receipt(&self, durable: &Location) -> PathBuf {
        self.folder.join(format!(".shardkeep-fed-{}", Hash::of(durable.to_string().as_bytes())))
    }

    /// Deletes the step for good. Beside a step in our own format, users' files stay.
    pub fn delete(&self, key: &Key, record: &StepRecord) -> Result<()> {
        let store = self.step(key).store()?;
        let names = engine::names(&*store)?;
        if names.iter().all(|name| native::is_ours(name)) {
            return self.remove(key);
        }
        if names.iter().any(|name| native::is_sign(name)) {
            return native::delete(&*store);
        }
        let is_unfinished_save =
            record.finalized == 0 && !record.in_durable && !record.is_inherited;
        if is_unfinished_save || engine::step_state(&self.step(key))? == StepState::Foreign {
            return self.remove(key);
        }
        // Only users' files are left.
        Ok(())
    }

    /// Removes the step's folder, with all that a save or a fetch of it may have left.
    pub fn remove(&self, key: &Key) -> Result<()> {
        let (path, scrap) = (self.path(key, ""), self.path(key, SCRAP));
        remove_tree(&scrap)?;
        if_there(fs::rename(&path, &scrap)).during_at("remove", path.display())?;
        remove_tree(&scrap)?;
        self.drafts(key)?.iter().filter_map(Location::local).try_for_each(remove_tree)
    }

    pub fn set_aside(&self, key: &Key) -> Result<()> {
        engine::set_aside(&self.step(key), "damaged").map(drop)
    }

    /// Brings the step from `source`, checks it, and returns its files.
    pub fn fetch(&self, key: &Key, source: &dyn Store, monitor: &Monitor) -> Result<Inventory> {
        self.remove(key)?;
        let scrap = self.location.join(&format!("{key}{SCRAP}"));
        let fetch = || {
            let target = scrap.store()?;
            keep_private(source, &*target)?;
            let transfer = Transfer { from: source, to: &*target, monitor };
            let mut files = Inventory::list(source)?;
            // Added metrics follow later, and a hold is on one copy only.
            files.files.retain(|file| SideFile::parse(&file.name).is_none());
            transfer.copy(&files)?;
            verify(&scrap, monitor)?;
            fs::rename(self.path(key, SCRAP), self.path(key, "")).during_at("rename", &scrap)?;
            let run = self.location.join(&key.execution);
            run.store()?.sync_folder().during_at("sync", run)?;
            self.files(key)
        };
        fetch().inspect_err(|_| drop(self.remove(key)))
    }
}

/// Ends the name of a step that is on its way in or out.
pub(crate) const SCRAP: &str = ".shardkeep-scrap";

/// Makes the copy of a step no more open than the step, its run and its tier are.
pub(crate) fn keep_private(step: &dyn Store, copy: &dyn Store) -> Result<()> {
    for name in [ROOT, "", "..", "../.."] {
        copy.restrict_like(step, name).during("look at", step, name)?;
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

pub(crate) fn remove_tree(path: &Path) -> Result<()> {
    let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    if_there(removed).map(drop).during_at("remove", path.display())
}
