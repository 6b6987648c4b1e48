//! Lists the entries of a run, and tells which of them are its steps.

use std::collections::{BTreeMap, HashSet};

use shardkeep_store::Stop;

use super::Entry;
use super::names::{NumberedName, plain_step_number, step_name};
use crate::Result;
use crate::error::if_there;
use crate::folder::Folder;
use crate::formats::orbax::step::is_finished_step;
use crate::formats::state;
use crate::formats::verdict::State;
use crate::read::Format;
use crate::runtime::{Location, map_in_parallel};

/// Entries by the numbers of their steps.
pub type Steps = BTreeMap<u64, Entry>;

/// The folder of a run, which need not exist. Every call looks at storage anew.
pub struct Run {
    pub(super) location: Location,
    pub(super) folder: Folder,
    pub(super) ignored: HashSet<String>,
}

impl Run {
    pub fn new(location: &Location) -> Result<Self> {
        Ok(Self { location: location.clone(), folder: location.folder()?, ignored: HashSet::new() })
    }

    /// The same run, as if the entries with these names were not there.
    pub fn ignoring(self, ignored: HashSet<String>) -> Self {
        Self { ignored, ..self }
    }

    /// The entries with these names, for a manager that names its steps itself, as Orbax's do.
    /// Only folders can be checkpoints here.
    pub fn entries(&self, names: &[String]) -> Result<Vec<Entry>> {
        self.for_each(names, |name| match Entry::by_name_and_markers(&self.folder, name)? {
            entry if entry.state == State::Other => entry.or_opened(&self.location.join(name)),
            entry => Ok(entry),
        })
    }

    /// The entries that are named by a number, and other libraries' steps.
    pub fn steps(&self) -> Result<Steps> {
        let mut names = self.names()?;
        let mut steps = self.plain_among(&names, &HashSet::new())?;
        // A listing is no snapshot. Retention may have deleted every step that it showed, in favour
        // of one that it did not, and such a run must not look fresh.
        while !steps.is_empty() && !steps.values().any(Entry::was_saved) {
            names = self.names()?;
            let again = self.plain_among(&names, &HashSet::new())?;
            if again == steps {
                break;
            }
            steps = again;
        }
        steps.extend(self.foreign_steps(&names, &steps)?);
        Ok(steps)
    }

    /// Those of the [`steps`](Self::steps) that were once saved whole.
    pub fn saved_steps(&self) -> Result<Steps> {
        Ok(self.steps()?.into_iter().filter(|(_, entry)| entry.was_saved()).collect())
    }

    /// The entries that are named as our steps are. Those in `skip` cost no request.
    pub fn plain_steps(&self, skip: &HashSet<u64>) -> Result<Steps> {
        self.plain_among(&self.names()?, skip)
    }

    /// The highest step, if it is above `number`. A damaged one does not count. As a rule this takes
    /// one request, and it never waits long, since a training loop waits for it.
    pub fn step_above(&self, number: u64) -> Result<Option<u64>> {
        let is_later = |name: &String| NumberedName::parse(name).is_some_and(|n| n.number > number);
        Stop::briefly(|| {
            if !self.names()?.iter().any(is_later) {
                return Ok(None);
            }
            let highest = self.steps()?.into_iter().rfind(|(_, it)| it.state == State::Committed);
            Ok(highest.map(|(highest, _)| highest).filter(|&highest| highest > number))
        })
    }

    /// Where a step is, or would be.
    pub fn find(&self, number: u64) -> Result<Location> {
        let plain = step_name(number);
        if Entry::by_markers(&self.folder, &plain)?.was_saved() {
            return Ok(self.location.join(&plain));
        }
        let listed = self.steps()?.remove(&number);
        Ok(self.location.join(&listed.map_or(plain, |entry| entry.name)))
    }

    /// A file in the folder's place is an error.
    pub(super) fn names(&self) -> Result<Vec<String>> {
        let mut names = if_there(self.folder.list())?.unwrap_or_default();
        names.retain(|name| !self.ignored.contains(name));
        Ok(names)
    }

    /// Looks at several entries, side by side if storage is slow to answer.
    pub(super) fn for_each<I: Sync, T: Send>(
        &self,
        items: &[I],
        look: impl Fn(&I) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        map_in_parallel(items, self.folder.threads(), look)
    }

    fn plain_among(&self, names: &[String], skip: &HashSet<u64>) -> Result<Steps> {
        let numbers = names.iter().filter_map(|name| plain_step_number(name));
        let mut numbers: Vec<_> = numbers.filter(|number| !skip.contains(number)).collect();
        numbers.sort_unstable();
        let entries =
            self.for_each(&numbers, |&number| Entry::by_markers(&self.folder, &step_name(number)))?;
        Ok(numbers.into_iter().zip(entries).collect())
    }

    /// The steps that another library named in its own way, or wrote in a format without markers.
    ///
    /// They are this run's if all have one prefix, and come before its plain steps: `export_500` in
    /// a run of plain steps is something else. Formats other than Orbax's are what runs export too,
    /// so they count only while there is no plain step at all.
    fn foreign_steps(&self, names: &[String], plain: &Steps) -> Result<Steps> {
        let first = plain.iter().find(|(_, entry)| entry.was_saved()).map(|(&number, _)| number);
        let is_unexplained = |name: &str| {
            plain_step_number(name).is_none_or(|number| plain[&number].state == State::Other)
        };
        let candidates: Vec<_> = (names.iter().filter_map(|name| NumberedName::parse(name)))
            .filter(|it| first.is_none_or(|first| it.number < first) && is_unexplained(it.name))
            .collect();
        let by_orbax = self.for_each(&candidates, |it| {
            Ok(it.is_orbax_style() && is_finished_step(self.folder.child(it.name).read_only())?)
        })?;
        let candidates: Vec<_> = candidates.into_iter().zip(by_orbax).collect();
        let orbax_prefix = candidates.iter().find(|(_, by_orbax)| *by_orbax).map(|(n, _)| n.prefix);
        let found = self.for_each(&candidates, |&(it, by_orbax)| {
            let may_count = first.is_none()
                && it.has_step_prefix()
                && orbax_prefix.is_none_or(|prefix| prefix == it.prefix);
            let verdict = if by_orbax {
                Some((State::Committed, Some(Format::Orbax)))
            } else if may_count {
                state::by_opening(&self.location.join(it.name))?
            } else {
                None
            };
            Ok(verdict.map(|verdict| (it, Entry::new(&self.folder, it.name, verdict))))
        })?;
        let found: Vec<_> = found.into_iter().flatten().collect();
        let is_clear = found.first().is_some_and(|(one, _)| {
            found.iter().all(|(other, _)| other.prefix == one.prefix)
                && !names.iter().any(|other| one.has_fractional_sibling(other))
        });
        Ok(found.into_iter().filter(|_| is_clear).map(|(it, entry)| (it.number, entry)).collect())
    }
}
