//! The numbered steps in the folder of a training run.

use std::collections::BTreeMap;
use std::io::ErrorKind;

use shardkeep_format::native::ROOT;
use shardkeep_store::Store;

use crate::commit::read_summary;
use crate::error::During;
use crate::formats::orbax::step::{is_finished_step, step_number};
use crate::runtime::{Location, map_in_parallel};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepState {
    /// It has a root, which has not been read.
    Committed,
    /// It has data but no root, and no sign of a save or a deletion under way.
    Damaged,
    /// Orbax saved it, and finished.
    Foreign,
    /// A save or a deletion that has not finished, or something that is not ours.
    Other,
}

/// The entries of `run` that are named by a number, and Orbax's steps under other names, ascending.
pub fn list_steps(run: &Location) -> Result<Vec<(u64, StepState)>> {
    Ok(named_steps(run)?.into_iter().map(|(step, (state, _))| (step, state)).collect())
}

/// Where a step is, or would be.
pub fn locate_step(run: &Location, step: u64) -> Result<Location> {
    let plain = step.to_string();
    if classify(&*run.store()?, &plain)? != StepState::Other {
        return Ok(run.join(&plain));
    }
    Ok(run.join(&named_steps(run)?.remove(&step).map_or(plain, |(_, name)| name)))
}

/// Those steps, each with the name of its folder.
pub fn named_steps(run: &Location) -> Result<BTreeMap<u64, (StepState, String)>> {
    let store = run.store()?;
    let names = match store.list() {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        result => result.during("list", &*store, "")?,
    };
    let numbered = names.iter().filter_map(|name| Some((step_number(name)?, name)));
    let (plain, mut others): (Vec<_>, Vec<_>) =
        numbered.partition(|((_, step), name)| step.to_string() == **name);
    let threads = if store.capabilities().has_high_latency { store.tuning().in_flight } else { 1 };
    let states = map_in_parallel(&plain, threads, |&((_, step), name)| {
        Ok((step, (classify(&*store, name)?, name.clone())))
    })?;
    let mut steps = BTreeMap::from_iter(states);

    // Orbax can name steps `000100` or `checkpoint_100`. They are this run's if all have one prefix,
    // and come before its plain steps: `export_500` in a run of plain steps is something else.
    let first =
        steps.iter().find(|(_, (state, _))| *state != StepState::Other).map(|(&step, _)| step);
    others.retain(|((_, step), _)| first.is_none_or(|first| *step < first));
    let finished = map_in_parallel(&others, threads, |&(number, name)| {
        Ok(is_finished_step(store.child(name))?.then_some((number, name)))
    })?;
    let finished: Vec<_> = finished.into_iter().flatten().collect();
    if finished.windows(2).all(|pair| pair[0].0.0 == pair[1].0.0) {
        let entry =
            |((_, step), name): ((&str, u64), &String)| (step, (StepState::Foreign, name.clone()));
        steps.extend(finished.into_iter().map(entry));
    }
    Ok(steps)
}

fn classify(run: &dyn Store, name: &str) -> Result<StepState> {
    let root = format!("{name}/{ROOT}");
    match run.open(&root) {
        Ok(root) if root.size() > 0 => return Ok(StepState::Committed),
        // An object store has been asked for long enough.
        Err(error)
            if run.capabilities().retries_requests && error.kind() != ErrorKind::NotFound =>
        {
            return Err(error).during("open", run, &root);
        }
        _ => {}
    }
    match read_summary(&*run.child(name)) {
        Ok(_) => Ok(StepState::Committed),
        Err(Error::Corrupt(_)) => Ok(StepState::Damaged),
        Err(Error::NotFound(_)) if is_finished_step(run.child(name))? => Ok(StepState::Foreign),
        Err(Error::NotFound(_)) => Ok(StepState::Other),
        Err(error) => Err(error),
    }
}
