//! An open checkpoint of any format.

use std::collections::BTreeSet;
use std::sync::Arc;

use shardkeep_array::Casting;
use shardkeep_store::Store;

use super::catalog::{Catalog, Contents};
use super::loader::{Loader, Target};
use super::native::{Native, open_exactly};
use crate::control::{Budget, Monitor};
use crate::error::place;
use crate::location::Location;
use crate::{Error, Result};

/// Lines of damage that one error lists.
const MOST_LISTED: usize = 50;

/// What bounds and watches one read.
pub struct Reading<'a> {
    pub budget: Budget,
    pub monitor: &'a Monitor,
}

pub struct Source {
    store: Arc<dyn Store>,
    catalog: Box<dyn Catalog>,
    contents: Contents,
}

impl Source {
    /// Opens the checkpoint at `location`, which is a folder or a file.
    pub fn open(location: &Location) -> Result<Self> {
        Self::in_store(location.store()?)
    }

    pub fn in_store(store: Arc<dyn Store>) -> Result<Self> {
        let native = Native::open(Arc::clone(&store))?;
        Ok(Self { store, contents: native.contents(), catalog: Box::new(native) })
    }

    pub fn contents(&self) -> &Contents {
        &self.contents
    }

    /// Where the checkpoint is, fit for a message.
    pub fn place(&self) -> String {
        place(&*self.store)
    }

    /// For each axis of an array, the indices at which a read can be cut without reading a block twice.
    pub fn edges(&self, array: usize) -> Vec<Vec<usize>> {
        self.catalog.edges(array)
    }

    /// Fills `targets`, reading each block that they need once. After an error they hold garbage.
    pub fn read(
        &self,
        targets: Vec<Target<'_>>,
        casting: Casting,
        reading: &Reading<'_>,
    ) -> Result<()> {
        let read = || {
            let loader = Loader::new(&*self.store, &self.contents, targets, casting)?;
            let mut found = self.catalog.blocks(&loader.wanted(), self.index_threads(reading))?;
            match found.damage.pop() {
                Some(damage) => Err(damage),
                None => loader.run(found, reading).map(drop),
            }
        };
        read().map_err(|error| self.unless_gone(error))
    }

    /// Checks every block, and lists all that are damaged in one error.
    pub fn verify(&self, reading: &Reading<'_>) -> Result<()> {
        self.survey(reading).map_err(|error| self.unless_gone(error))
    }

    /// Checks that every file is there at its full size, without reading the data.
    pub fn ensure_complete(&self, reading: &Reading<'_>) -> Result<()> {
        let regions: Vec<_> = self.contents.arrays.iter().map(|info| info.region()).collect();
        let wanted: Vec<_> = regions.iter().enumerate().collect();
        let mut found = self.catalog.blocks(&wanted, self.index_threads(reading))?;
        // An index also lists the packs of its base that it had no use for.
        let used: BTreeSet<_> = found.blocks.iter().map(|block| block.file).collect();
        for file in used.into_iter().filter_map(|file| found.files.get(file)) {
            if let Err(why) = open_exactly(&*self.store, &file.name, file.size)? {
                let name = shardkeep_format::printable(&file.name);
                return Err(Error::Corrupt(format!("{}: {name} {why}", self.place())));
            }
        }
        found.damage.pop().map_or(Ok(()), Err)
    }

    fn survey(&self, reading: &Reading<'_>) -> Result<()> {
        let regions: Vec<_> = self.contents.arrays.iter().map(|info| info.region()).collect();
        let wanted: Vec<_> = regions.iter().enumerate().collect();
        let mut found = self.catalog.blocks(&wanted, self.index_threads(reading))?;
        let prefix = format!("{}: ", self.place());
        let mut lines: Vec<_> =
            found.damage.drain(..).map(|e| e.to_string().replacen(&prefix, "", 1)).collect();
        let mut damage = Loader::surveyor(&*self.store, &self.contents).run(found, reading)?;
        damage.sort_by(|a, b| (a.array, &a.message).cmp(&(b.array, &b.message)));
        damage.dedup_by(|a, b| (a.array, &a.message) == (b.array, &b.message));
        let count = lines.len() + damage.len();
        if count == 0 {
            return Ok(());
        }
        let listed = damage.iter().take(MOST_LISTED);
        lines.extend(
            listed.map(|found| format!("{} {}", self.contents.name_of(found.array), found.message)),
        );
        lines.truncate(MOST_LISTED);
        if count > MOST_LISTED {
            lines.push(format!("(and {} more)", count - MOST_LISTED));
        }
        Err(Error::Corrupt(format!("{} is damaged:\n  {}", self.place(), lines.join("\n  "))))
    }

    fn index_threads(&self, reading: &Reading<'_>) -> usize {
        reading.budget.threads + self.store.tuning().in_flight
    }

    /// Files that vanish because the checkpoint was deleted or replaced are no damage.
    fn unless_gone(&self, error: Error) -> Error {
        match error {
            Error::Corrupt(_) | Error::Storage { .. } if self.catalog.is_gone() => Error::NotFound(
                format!("{} was deleted or replaced while it was being read", self.place()),
            ),
            error => error,
        }
    }
}
