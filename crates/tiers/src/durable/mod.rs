//! The durable tier: a folder or a bucket with an ordinary run folder for each execution.
//!
//! While a step is copied or deleted, the file `<step>.incomplete` lies beside it. Without the
//! database, that is what tells a part from the whole in formats that have no commit marker.

use std::collections::HashSet;
use std::io;

use shardkeep::engine::format::native::{ROOT, SideFile};
use shardkeep::engine::store::Stop;
use shardkeep::engine::{
    During, Entry, Folder, Inventory, Location, Monitor, TemporaryName, Transfer, if_there,
    is_native_file, read_summary, set_aside,
};
use shardkeep::{Error, Result};

use crate::fast::{keep_private, verify};
use crate::key::Key;
use crate::log::log;
use crate::native;

/// Tells the tier from the empty folder that it is mounted on.
const SIGN: &str = ".shardkeep-tier";

pub(crate) struct Durable {
    pub location: Location,
    pub root: Folder,
}

impl Durable {
    pub fn open(location: Location) -> Result<Self> {
        Ok(Self { root: location.folder()?, location })
    }

    pub fn step(&self, key: &Key) -> Location {
        self.location.join(&key.to_string())
    }

    pub fn store(&self, key: &Key) -> Folder {
        self.root.child(&key.to_string())
    }

    /// Fails unless the tier answers. It is set up first, unless it should already hold steps.
    pub fn reach(&self, has_steps: bool) -> Result<()> {
        // Briefly, or an outage would go unreported for as long as the store retries.
        if Stop::briefly(|| self.root.has(SIGN))? {
            return Ok(());
        }
        if has_steps {
            let why = format!(
                "it lacks the file {SIGN}. Is it mounted? If it is meant to be empty, create that file"
            );
            return Err(io::Error::other(why)).during_at("use", &self.location);
        }
        put_sign(&self.root, SIGN)
    }

    /// Copies `files` from `source` to the step's folder. A checkpoint that is in the way is replaced
    /// if it `is_ours`, and otherwise kept under another name.
    pub fn publish(
        &self,
        key: &Key,
        (source, files): (&Folder, &Inventory),
        is_ours: bool,
        monitor: &Monitor,
        record_as_ours: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let target = self.store(key);
        let transfer = Transfer { from: source, to: &target, monitor };
        let old = Inventory::list(&target)?;
        let is_marked = self.is_marked(key)?;
        let is_in_the_way = old.is_committed() || !(is_marked || old.files.is_empty());
        let is_done = is_in_the_way && files.are_in(&old) && transfer.is_done(files)?;
        if is_in_the_way && !is_done {
            if !is_ours && !is_marked {
                log(format!("{key}: the durable tier has another, kept as {key}.replaced"));
                self.set_aside(key, "replaced", monitor)?;
            } else if !(old.has(ROOT) && files.has(ROOT)) {
                // Only native saves never share a file's name, so that the root alone switches them.
                self.remove(key)?;
            }
        }
        if !is_done {
            self.mark(key)?;
            keep_private(source, &target)?;
            transfer.copy(files)?;
        } else if !is_marked {
            return Ok(());
        }
        let wanted: HashSet<_> = files.files.iter().map(|f| &f.name).collect();
        let id = read_summary(&target).ok().map(|summary| summary.id);
        let is_wanted = |name: &String| {
            wanted.contains(name) || SideFile::parse(name).is_some_and(|file| Some(file.id) == id)
        };
        // Of a copy in another format that was cut short, any file may be left.
        let was_cut_short = is_marked && !old.files.iter().any(|file| is_native_file(&file.name));
        let is_stale = |name: &String| !is_wanted(name) && (was_cut_short || native::is_ours(name));
        for stale in Inventory::list(&target)?.files.iter().filter(|file| is_stale(&file.name)) {
            target.remove(&stale.name)?;
        }
        // A deletion spares a copy that neither a mark nor a record claims.
        record_as_ours()?;
        self.unmark(key)
    }

    /// Removes the step, its commit marker first. Beside a step in our own format, users' files stay.
    pub fn remove(&self, key: &Key) -> Result<()> {
        let store = self.store(key);
        if store.names()?.iter().any(|name| is_native_file(name)) {
            // This deletion has a tombstone of its own. A mark that outlasted it would claim the
            // users' files.
            self.unmark(key)?;
            return native::delete(&store);
        }
        if !self.is_marked(key)? && !Entry::at(&self.step(key))?.is_foreign() {
            return Ok(());
        }
        let files = Inventory::list(&store)?;
        // Deleting is how a full tier gets room again, so it goes on without the mark.
        let _ = self.mark(key);
        files.remove(&store)?;
        self.unmark(key)
    }

    /// Moves the step to `<step>.<why>`.
    pub fn set_aside(&self, key: &Key, why: &str, monitor: &Monitor) -> Result<()> {
        monitor.watching(|| set_aside(&self.step(key), why))?;
        self.unmark(key)
    }

    /// Whether the step is there whole, and passes its checks.
    pub fn is_sound(&self, key: &Key, monitor: &Monitor) -> Result<bool> {
        if !Inventory::list(&self.store(key))?.is_committed() && self.is_marked(key)? {
            return Ok(false);
        }
        match verify(&self.step(key), monitor) {
            Err(error @ (Error::Storage { .. } | Error::Cancelled)) => Err(error),
            outcome => Ok(outcome.is_ok()),
        }
    }

    /// Whether the step is committed, with files of these names and sizes.
    pub fn holds(&self, key: &Key, files: &Inventory) -> Result<bool> {
        Ok(files.is_committed() && files.are_in(&Inventory::list(&self.store(key))?))
    }

    pub fn is_marked(&self, key: &Key) -> Result<bool> {
        self.root.has(&TemporaryName::Incomplete.of(key))
    }

    fn mark(&self, key: &Key) -> Result<()> {
        put_sign(&self.root.child(&key.execution), &TemporaryName::Incomplete.of(key.step))
    }

    fn unmark(&self, key: &Key) -> Result<()> {
        let run = self.root.child(&key.execution);
        run.remove(&TemporaryName::Incomplete.of(key.step))?;
        if_there(run.sync()).map(drop)
    }
}

/// Makes sure, durably, that the folder has an empty file of this name.
fn put_sign(store: &Folder, name: &str) -> Result<()> {
    store.create()?;
    store.mark(name)?;
    store.sync()
}

#[cfg(test)]
mod tests;
