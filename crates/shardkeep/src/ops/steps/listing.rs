//! Finds a run's steps, and tells what state each is in.

use std::collections::{BTreeMap, HashSet};
use std::io::ErrorKind;

use shardkeep_format::native::{FileName, ROOT, Summary};
use shardkeep_store::Stop;

use super::names::{NumberedName, plain_step_number, step_name};
use crate::commit::read_summary;
use crate::error::if_there;
use crate::folder::ReadFolder;
use crate::formats::detect;
use crate::formats::orbax::step::is_finished_step;
use crate::runtime::{Location, map_in_parallel};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepState {
    /// It has a root, which has not been read.
    Committed,
    /// It has data but no root, and no sign of a save or a deletion under way.
    Damaged,
    /// Another library saved it, and finished. Shardkeep reads it, but never moves or deletes it.
    Foreign,
    /// A save or a deletion of ours that has not finished.
    Unfinished,
    /// Files that are not ours, and no finished checkpoint.
    Other,
    /// There are no files under its name.
    Empty,
}

impl StepState {
    /// Whether the step was once saved whole, so that its run is not a fresh one.
    pub fn was_saved(self) -> bool {
        matches!(self, Self::Committed | Self::Damaged | Self::Foreign)
    }
}

/// An entry in the folder of a run.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub number: u64,
    pub name: String,
    pub state: StepState,
    /// What a link leads to belongs to someone else, such as the run that this one continues.
    pub is_link: bool,
}

impl Step {
    fn new(run: &ReadFolder, number: u64, name: &str, state: StepState) -> Self {
        let is_link = run.is_link(name);
        Self { number, name: name.into(), state, is_link }
    }
}

/// The entries of `run` that are named by a number, and other libraries' steps, ascending.
pub fn list_steps(run: &Location) -> Result<Vec<Step>> {
    list_steps_except(run, &HashSet::new())
}

/// As [`list_steps`] would, if the entries in `ignored` were not there.
pub fn list_steps_except(run: &Location, ignored: &HashSet<String>) -> Result<Vec<Step>> {
    let store = run.folder()?;
    let mut names = entries(&store, ignored)?;
    let mut plain = plain_steps(&store, &names, &HashSet::new())?;
    // A listing is no snapshot. Retention may have deleted every step that it showed, in favour of
    // one that it did not, and such a run must not look fresh.
    while !plain.is_empty() && !plain.iter().any(|step| step.state.was_saved()) {
        names = entries(&store, ignored)?;
        let earlier = std::mem::replace(&mut plain, plain_steps(&store, &names, &HashSet::new())?);
        if earlier == plain {
            break;
        }
    }
    let foreign = foreign_steps(run, &store, &names, &plain)?;
    let by_number: BTreeMap<_, _> =
        plain.into_iter().chain(foreign).map(|step| (step.number, step)).collect();
    Ok(by_number.into_values().collect())
}

/// The entries that are named as our steps are, ascending. Those in `skip` cost no request.
pub fn list_plain_steps(run: &Location, skip: &HashSet<u64>) -> Result<Vec<Step>> {
    let store = run.folder()?;
    plain_steps(&store, &entries(&store, &HashSet::new())?, skip)
}

/// The highest step, if it is above `number`. A damaged one does not count. As a rule this takes one
/// request, and it never waits long, since a training loop waits for it.
pub fn step_above(run: &Location, number: u64, ignored: &HashSet<String>) -> Result<Option<u64>> {
    Stop::briefly(|| {
        let is_later = |name: &String| NumberedName::parse(name).is_some_and(|n| n.number > number);
        if !entries(&run.folder()?.read_only(), ignored)?.iter().any(is_later) {
            return Ok(None);
        }
        let is_whole =
            |step: &Step| matches!(step.state, StepState::Committed | StepState::Foreign);
        let highest = list_steps_except(run, ignored)?.into_iter().rfind(is_whole);
        Ok(highest.map(|step| step.number).filter(|&highest| highest > number))
    })
}

/// Where a step is, or would be.
pub fn find_step(run: &Location, number: u64, ignored: &HashSet<String>) -> Result<Location> {
    let plain = step_name(number);
    if classify(&run.folder()?.read_only(), &plain)?.was_saved() {
        return Ok(run.join(&plain));
    }
    let listed = list_steps_except(run, ignored)?.into_iter().find(|step| step.number == number);
    Ok(run.join(&listed.map_or(plain, |step| step.name)))
}

/// The state of one step, in any format and whatever lies beside it.
pub fn step_state(step: &Location) -> Result<StepState> {
    let Some((run, name)) = step.split() else {
        return Err(Error::mismatch(format!("{step} is not in the folder of a run")));
    };
    Ok(match classify(&run.folder()?.read_only(), &name)? {
        StepState::Other | StepState::Empty if is_in_other_format(step)? => StepState::Foreign,
        state => state,
    })
}

/// What the root of each step says. `None` for a root that is gone, or cannot be decoded.
pub fn summarize_steps(steps: &[Location]) -> Result<Vec<Option<Summary>>> {
    read_each(steps, |step| step, |store, _| read_summary(store))
}

/// What `read` finds in each step's folder. `None` for what is gone, or cannot be decoded.
pub(super) fn read_each<S: Sync, T: Send>(
    steps: &[S],
    location: fn(&S) -> &Location,
    read: impl Fn(&ReadFolder, &S) -> Result<T> + Sync,
) -> Result<Vec<Option<T>>> {
    let remote = steps.iter().map(location).find(|step| step.local().is_none());
    let threads = remote.map(Location::folder).transpose()?.map_or(1, |store| store.threads());
    map_in_parallel(steps, threads, |step| match read(&*location(step).folder()?, step) {
        Err(Error::Corrupt(_) | Error::NotFound(_) | Error::Unsupported(_)) => Ok(None),
        result => result.map(Some),
    })
}

/// Whether a finished checkpoint is where a step is about to be saved. As a rule this takes one
/// request, and it never waits long, since a training loop waits for it.
pub fn is_taken(step: &Location) -> Result<bool> {
    Stop::briefly(|| {
        Ok(!step.folder()?.names()?.is_empty()
            && matches!(step_state(step)?, StepState::Committed | StepState::Foreign))
    })
}

/// The names in a run's folder, which need not exist. A file in its place is an error.
pub(super) fn entries(run: &ReadFolder, ignored: &HashSet<String>) -> Result<Vec<String>> {
    let mut names = if_there(run.list())?.unwrap_or_default();
    names.retain(|name| !ignored.contains(name));
    Ok(names)
}

fn plain_steps(run: &ReadFolder, names: &[String], skip: &HashSet<u64>) -> Result<Vec<Step>> {
    let numbers = names.iter().filter_map(|name| plain_step_number(name));
    let mut numbers: Vec<_> = numbers.filter(|number| !skip.contains(number)).collect();
    numbers.sort_unstable();
    map_in_parallel(&numbers, run.threads(), |&number| {
        let name = step_name(number);
        Ok(Step::new(run, number, &name, classify(run, &name)?))
    })
}

/// The steps that another library named in its own way, or wrote in a format without markers.
///
/// They are this run's if all have one prefix, and come before its plain steps: `export_500` in a
/// run of plain steps is something else. Formats other than Orbax's are what runs export too, so
/// they count only while there is no plain step at all.
fn foreign_steps(
    run: &Location,
    store: &ReadFolder,
    names: &[String],
    plain: &[Step],
) -> Result<Vec<Step>> {
    let first = plain.iter().find(|step| step.state.was_saved()).map(|step| step.number);
    let is_unexplained = |name: &str| match plain_step_number(name) {
        Some(number) => plain.iter().any(|s| s.number == number && s.state == StepState::Other),
        None => true,
    };
    let candidates: Vec<_> = (names.iter().filter_map(|name| NumberedName::parse(name)))
        .filter(|name| first.is_none_or(|first| name.number < first) && is_unexplained(name.name))
        .collect();
    let by_orbax = map_in_parallel(&candidates, store.threads(), |name| {
        Ok(name.is_orbax_style() && is_finished_step(store.child(name.name))?)
    })?;
    let candidates: Vec<_> = candidates.into_iter().zip(by_orbax).collect();
    let orbax_prefix = candidates.iter().find(|(_, by_orbax)| *by_orbax).map(|(n, _)| n.prefix);
    let found = map_in_parallel(&candidates, store.threads(), |&(name, by_orbax)| {
        let may_count = first.is_none()
            && name.has_step_prefix()
            && orbax_prefix.is_none_or(|prefix| prefix == name.prefix);
        let counts = by_orbax || (may_count && is_in_other_format(&run.join(name.name))?);
        Ok(counts.then_some(name))
    })?;
    let found: Vec<_> = found.into_iter().flatten().collect();
    let is_clear = found.first().is_some_and(|one| {
        found.iter().all(|other| other.prefix == one.prefix)
            && !names.iter().any(|other| one.has_fractional_sibling(other))
    });
    let step = |name: &NumberedName| Step::new(store, name.number, name.name, StepState::Foreign);
    Ok(if is_clear { found.iter().map(step).collect() } else { Vec::new() })
}

/// Whether a file or a folder is a finished checkpoint of another format that we read. It may have
/// been damaged since.
pub(super) fn is_in_other_format(location: &Location) -> Result<bool> {
    match detect::open(location, |_| Ok(None)) {
        Ok(source) => Ok(source.is_some()),
        Err(Error::Corrupt(_)) => Ok(true),
        Err(Error::NotFound(_) | Error::Unsupported(_)) => Ok(false),
        Err(error) => Err(error),
    }
}

/// The state of a folder in `run`, as far as our markers and Orbax's tell it.
pub(super) fn classify(run: &ReadFolder, name: &str) -> Result<StepState> {
    let root = format!("{name}/{ROOT}");
    match run.open(&root) {
        Ok(root) if root.size() > 0 => return Ok(StepState::Committed),
        // An object store has been asked for long enough.
        Err(error)
            if run.capabilities().retries_requests && error.kind() != ErrorKind::NotFound =>
        {
            return Err(error);
        }
        _ => {}
    }
    let step = run.child(name);
    let inside = step.names()?;
    if inside.is_empty() {
        return Ok(StepState::Empty);
    }
    let has_our_files = inside.iter().any(|name| name == ROOT || FileName::parse(name).is_some());
    if has_our_files {
        match read_summary(&step) {
            Ok(_) => return Ok(StepState::Committed),
            Err(Error::Corrupt(_)) => return Ok(StepState::Damaged),
            Err(Error::NotFound(_)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(match is_finished_step(step)? {
        true => StepState::Foreign,
        false if has_our_files => StepState::Unfinished,
        false => StepState::Other,
    })
}
