//! Fills targets from a [`Source`]: from its one copy, or from several in turn.

use shardkeep_array::Casting;
use shardkeep_store::sync::Mutex;

use super::loader::{Damage, Loader};
use super::reading::Reading;
use super::source::Source;
use super::spares::{Attempt, Copies, read_from_each};
use super::targets::{Target, Targets};
use crate::Result;

impl Source {
    /// Fills `targets`, reading each block that they need once. After an error they hold garbage.
    pub fn read(
        &self,
        mut targets: Vec<Target<'_>>,
        casting: Casting,
        reading: &Reading<'_>,
    ) -> Result<()> {
        let borrowed = targets.iter_mut().map(Target::reborrow).collect();
        self.read_from(&|_| true, borrowed, casting, reading)?;
        self.check_twins(&targets, casting, reading)
    }

    /// As [`read`](Self::read), of only the elements whose stored array is `chosen`. It checks no twins.
    pub(crate) fn read_from(
        &self,
        chosen: &dyn Fn(usize) -> bool,
        mut targets: Vec<Target<'_>>,
        casting: Casting,
        reading: &Reading<'_>,
    ) -> Result<()> {
        self.check_widening(targets.iter().map(|target| (target.array, target.dtype)))?;
        let is_stored = |array| chosen(array) && !self.is_computed(array);
        let borrowed = targets.iter_mut().map(Target::reborrow).collect();
        let result = self.read_stored(&is_stored, borrowed, casting, reading);
        if self.copies.is_some() { result } else { self.unless_gone(result) }?;
        self.compute(chosen, targets, casting, reading)
    }

    /// Reads the `chosen` arrays from the files. The caller checks that those are not gone.
    pub(super) fn read_stored(
        &self,
        chosen: &dyn Fn(usize) -> bool,
        targets: Vec<Target<'_>>,
        casting: Casting,
        reading: &Reading<'_>,
    ) -> Result<()> {
        if let Some(copies) = &self.copies {
            return self.read_from_copies(&**copies, chosen, targets, casting, reading);
        }
        let targets = Targets::new(&self.place, &self.stored, &self.composites, targets, casting)?;
        let mut wanted = targets.wanted();
        wanted.retain(|&(array, _)| chosen(array));
        let mut found = self.find(&wanted, reading.budget)?;
        if self.has_composites() {
            found.blocks.retain(|block| targets.need(block));
        }
        if let Some(damage) = found.damage.pop() {
            return Err(damage);
        }
        self.loader().run(&mut found, targets, reading)?;
        self.catalog.note_intact(&found);
        Ok(())
    }

    fn read_from_copies(
        &self,
        copies: &dyn Copies,
        chosen: &dyn Fn(usize) -> bool,
        mut targets: Vec<Target<'_>>,
        casting: Casting,
        reading: &Reading<'_>,
    ) -> Result<()> {
        let describe = |found: &Damage| {
            format!("{}: {} {}", self.place, self.stored.name_of(found.array), found.message)
        };
        read_from_each(copies, describe, |copy, is_needed| {
            let targets = targets.iter_mut().map(Target::reborrow).collect();
            let targets =
                Targets::new(&self.place, &self.stored, &self.composites, targets, casting)?;
            let mut wanted = targets.wanted();
            wanted.retain(|&(array, _)| chosen(array));
            let threads = reading.budget.threads + copy.store.tuning().in_flight;
            let mut asked = copy.catalog.blocks(&wanted, threads)?;
            asked.blocks.retain(|block| targets.need(block) && is_needed(block));
            let survey = Some(Mutex::default());
            let loader = Loader { store: &copy.store, survey, ..self.loader() };
            let damage = loader.run(&mut asked, targets, reading)?;
            Ok(Attempt { asked, damage })
        })
    }
}
