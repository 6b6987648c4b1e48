//! The numbered steps in the folder of a training run.

use std::io::ErrorKind;

use shardkeep_format::native::ROOT;

use crate::commit::read_summary;
use crate::error::During;
use crate::location::Location;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepState {
    /// It has a root, which has not been read.
    Committed,
    /// It has data but no root, and no sign of a save or a deletion under way.
    Damaged,
    /// A save or a deletion that has not finished, or something that is not ours.
    Other,
}

/// The entries of `run` that are named by a number, ascending.
pub fn list_steps(run: &Location) -> Result<Vec<(u64, StepState)>> {
    let store = run.store()?;
    let names = match store.list() {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        result => result.during("list", &*store, "")?,
    };
    let number = |name: &String| name.parse().ok().filter(|step: &u64| step.to_string() == *name);
    let mut steps: Vec<_> = names.iter().filter_map(number).collect();
    steps.sort_unstable();
    let classify = |step: u64| {
        if store.open(&format!("{step}/{ROOT}")).is_ok_and(|root| root.size() > 0) {
            return Ok((step, StepState::Committed));
        }
        match read_summary(&*store.child(&step.to_string())) {
            Ok(_) => Ok((step, StepState::Committed)),
            Err(Error::Corrupt(_)) => Ok((step, StepState::Damaged)),
            Err(Error::NotFound(_)) => Ok((step, StepState::Other)),
            Err(error) => Err(error),
        }
    };
    steps.into_iter().map(classify).collect()
}
