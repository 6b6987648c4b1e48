//! An open checkpoint of any format.

use std::sync::Arc;

use shardkeep_array::{Casting, Region};
use shardkeep_format::{Hash, abridge, printable};
use shardkeep_store::ReadStore;
use shardkeep_store::sync::Mutex;

use super::Format;
use super::catalog::{Blocks, Catalog, Split};
use super::contents::Contents;
use super::loader::Loader;
use super::reading::Reading;
use super::targets::{Target, Targets};
use crate::runtime::Budget;
use crate::runtime::fetch::open_exactly;
use crate::{Error, Result};

/// Lines of damage that one error lists.
const MOST_LISTED: usize = 50;

#[derive(Clone)]
pub struct Source {
    store: Arc<dyn ReadStore>,
    place: String,
    catalog: Arc<dyn Catalog>,
    /// What the files hold. Messages name arrays as it does.
    stored: Arc<Contents>,
    /// What callers see, which in a view is something else.
    shown: Arc<Contents>,
    warnings: Arc<Mutex<Vec<String>>>,
}

impl Source {
    pub(crate) fn new(
        store: Arc<dyn ReadStore>,
        place: String,
        contents: Contents,
        catalog: Arc<dyn Catalog>,
    ) -> Self {
        let stored = Arc::new(contents);
        let shown = Arc::clone(&stored);
        Self { store, place, catalog, stored, shown, warnings: Arc::default() }
    }

    /// The same checkpoint with other contents, whose arrays keep their numbers.
    pub(crate) fn showing(&self, shown: Contents) -> Self {
        Self { shown: Arc::new(shown), ..self.clone() }
    }

    pub fn contents(&self) -> &Contents {
        &self.shown
    }

    pub(crate) fn store(&self) -> &dyn ReadStore {
        &*self.store
    }

    /// Where the checkpoint is, fit for a message.
    pub fn place(&self) -> String {
        self.place.clone()
    }

    /// For a caller that is about to plan by the sizes of these arrays, which are only a file's word.
    pub(crate) fn ensure_plausible(&self, arrays: &[usize]) -> Result<()> {
        self.catalog.ensure_plausible(arrays)
    }

    /// For each axis of an array, the indices at which a read can be cut without reading a block twice.
    pub fn edges(&self, array: usize) -> Vec<Vec<usize>> {
        self.catalog.edges(array)
    }

    pub fn layout(&self, array: usize) -> Split {
        self.catalog.split(array)
    }

    /// Milliseconds from 1970.
    pub fn created(&self) -> Option<u64> {
        self.stored.created
    }

    /// Bytes in the files of array data.
    pub fn stored_bytes(&self) -> Result<u64> {
        self.catalog.stored_bytes(self.index_threads(Budget::new(None)?))
    }

    /// The regions of an array for whose elements the format has a hash.
    pub fn hashes(&self, array: usize) -> Result<Vec<(Region, Hash)>> {
        if self.stored.format != Format::Shardkeep {
            return Ok(Vec::new());
        }
        let mut found =
            self.find(&[(array, &self.stored.arrays[array].region())], Budget::new(None)?)?;
        let hashes = found.blocks.into_iter().filter_map(|block| Some((block.region, block.hash?)));
        found.damage.pop().map_or_else(|| Ok(hashes.collect()), Err)
    }

    /// What the reads so far had to guess, which their caller should pass on.
    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.warnings.lock())
    }

    /// Fills `targets`, reading each block that they need once. After an error they hold garbage.
    pub fn read(
        &self,
        targets: Vec<Target<'_>>,
        casting: Casting,
        reading: &Reading<'_>,
    ) -> Result<()> {
        let read = || {
            let targets = Targets::new(&self.place, &self.stored, targets, casting)?;
            let mut found = self.find(&targets.wanted(), reading.budget)?;
            match found.damage.pop() {
                Some(damage) => Err(damage),
                None => {
                    self.loader().run(&mut found, targets, reading)?;
                    self.catalog.note_intact(&found);
                    Ok(())
                }
            }
        };
        self.unless_gone(read())
    }

    /// Checks every block, and lists all that are damaged in one error.
    pub fn verify(&self, reading: &Reading<'_>) -> Result<()> {
        self.unless_gone(self.survey(reading))
    }

    /// Checks that every file is there at its full size, without reading the data.
    pub fn ensure_complete(&self, reading: &Reading<'_>) -> Result<()> {
        let mut found = self.find_all(reading.budget)?;
        let mut ends = vec![0; found.files.len()];
        for (file, range) in found.blocks.iter().flat_map(|block| block.extents()) {
            ends[file] = ends[file].max(range.end);
        }
        // An index also lists the packs of its base that it had no use for.
        let used = found.files.iter().zip(ends).filter(|(f, end)| *end > 0 && f.content.is_none());
        for (file, end) in used {
            let why = match open_exactly(&*self.store, &file.name, file.size)? {
                Ok(reader) if reader.size() >= end => continue,
                Ok(reader) => format!("is truncated to {} bytes", reader.size()),
                Err(why) => why,
            };
            return Err(Error::Corrupt(format!("{}: {} {why}", self.place, printable(&file.name))));
        }
        found.damage.pop().map_or(Ok(()), Err)
    }

    fn loader(&self) -> Loader<'_> {
        Loader { store: &*self.store, place: &self.place, contents: &self.stored, survey: None }
    }

    fn find(&self, wanted: &[(usize, &Region)], budget: Budget) -> Result<Blocks> {
        let mut found = self.catalog.blocks(wanted, self.index_threads(budget))?;
        self.warnings.lock().append(&mut found.warnings);
        Ok(found)
    }

    fn find_all(&self, budget: Budget) -> Result<Blocks> {
        let arrays = self.stored.arrays.iter().enumerate();
        let readable = arrays.filter(|(_, info)| info.as_unreadable().is_none());
        let regions: Vec<_> = readable.map(|(array, info)| (array, info.region())).collect();
        self.find(&Vec::from_iter(regions.iter().map(|(array, region)| (*array, region))), budget)
    }

    fn survey(&self, reading: &Reading<'_>) -> Result<()> {
        let mut found = self.find_all(reading.budget)?;
        let prefix = format!("{}: ", self.place);
        let mut lines: Vec<_> =
            found.damage.drain(..).map(|e| e.to_string().replacen(&prefix, "", 1)).collect();
        lines.sort_unstable();
        lines.dedup();
        let loader = Loader { survey: Some(Mutex::default()), ..self.loader() };
        let nowhere = Targets::new(&self.place, &self.stored, Vec::new(), Casting::Checked)?;
        let mut damage = loader.run(&mut found, nowhere, reading)?;
        damage.sort_by(|a, b| (a.array, &a.message).cmp(&(b.array, &b.message)));
        damage.dedup_by(|a, b| (a.array, &a.message) == (b.array, &b.message));
        let count = lines.len() + damage.len();
        if count == 0 {
            self.catalog.note_intact(&found);
            return Ok(());
        }
        let in_arrays = damage
            .iter()
            .map(|found| format!("{} {}", self.stored.name_of(found.array), found.message));
        let lines = abridge(lines.into_iter().chain(in_arrays), count, MOST_LISTED);
        Err(Error::Corrupt(format!("{} is damaged:\n  {}", self.place(), lines.join("\n  "))))
    }

    fn index_threads(&self, budget: Budget) -> usize {
        budget.threads + self.store.tuning().in_flight
    }

    /// Files that vanish because the checkpoint was deleted or replaced are no damage. And without
    /// checksums, a read that went well may have mixed the old checkpoint with the new.
    fn unless_gone(&self, result: Result<()>) -> Result<()> {
        let is_damage = |error: &Error| matches!(error, Error::Corrupt(_) | Error::Storage { .. });
        let is_doubtful = match result {
            Ok(()) => self.stored.format != Format::Shardkeep,
            Err(ref error) => is_damage(error),
        };
        if is_doubtful && self.catalog.is_gone() {
            let why = "was deleted or replaced while it was being read";
            return Err(Error::NotFound(format!("{} {why}", self.place)));
        }
        if result.as_ref().is_err_and(is_damage) {
            self.catalog.note_damage();
        }
        result
    }
}
