//! Checks all of a [`Source`], and keeps none of its elements.

use shardkeep_array::Casting;
use shardkeep_format::{abridge, printable};
use shardkeep_store::sync::Mutex;

use super::catalog::Blocks;
use super::loader::Loader;
use super::reading::Reading;
use super::source::Source;
use super::targets::Targets;
use crate::error::Hint;
use crate::runtime::Budget;
use crate::{Error, Result};

/// Lines of damage that one error lists.
const MOST_LISTED: usize = 50;

impl Source {
    /// Checks every block, and lists all that are damaged in one error.
    pub fn verify(&self, reading: &Reading<'_>) -> Result<()> {
        self.inputs().iter().try_for_each(|input| input.unless_gone(input.survey(reading)))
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
            let why = match self.store.open_exactly(&file.name, file.size)? {
                Ok(reader) if reader.size() >= end => continue,
                Ok(reader) => format!("is truncated to {} bytes", reader.size()),
                Err(why) => why,
            };
            return Err(Error::corrupt(format!("{}: {} {why}", self.place, printable(&file.name))));
        }
        found.damage.pop().map_or(Ok(()), Err)
    }

    fn find_all(&self, budget: Budget) -> Result<Blocks> {
        let arrays = self.stored.arrays.iter().enumerate();
        let checked =
            arrays.filter(|(_, info)| info.as_unreadable().is_none_or(|why| why.is_damage));
        let regions: Vec<_> = checked.map(|(array, info)| (array, info.region())).collect();
        self.find(&Vec::from_iter(regions.iter().map(|(array, region)| (*array, region))), budget)
    }

    fn survey(&self, reading: &Reading<'_>) -> Result<()> {
        let mut found = self.find_all(reading.budget)?;
        let prefix = format!("{}: ", self.place);
        let messages: Vec<_> = found.damage.drain(..).map(|error| error.message()).collect();
        let mut lines: Vec<_> =
            messages.iter().map(|message| message.text.replacen(&prefix, "", 1)).collect();
        lines.sort_unstable();
        lines.dedup();
        let loader = Loader { survey: Some(Mutex::default()), ..self.loader() };
        let nowhere = Targets::new(&self.place, &self.stored, &[], Vec::new(), Casting::Checked)?;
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
        let error =
            Error::corrupt(format!("{} is damaged:\n  {}", self.place(), lines.join("\n  ")));
        let hint = Hint::FillAbsentChunks;
        let may_fill = messages.iter().any(|message| message.hints.contains(&hint));
        Err(if may_fill { error.with_hint(hint) } else { error })
    }
}
