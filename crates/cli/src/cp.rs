//! `shardkeep cp`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use serde_json::{Value as Json, json};
use shardkeep::engine::format::native::RUN_FILE;
use shardkeep::engine::format::printable;
use shardkeep::engine::format::recipe::Recipe;
use shardkeep::engine::{
    Copied, Copier, Entry, Location, NamedFolder, Run, Source, Steps, note_saved, read_run_file,
};
use shardkeep::{Error, Result};

use crate::exit::{self, Outcome};
use crate::hub::Need;
use crate::session::{Opened, Session};
use crate::{signals, text};

/// The folder in which Orbax's managers describe a run, and the file that shows it to be that.
const RUN_METADATA: (&str, &str) = ("metadata", "_ROOT_METADATA");
/// How many steps to open in search of a finite one. A run with a mask of infinities has none.
const MOST_SEARCHED: usize = 100;

#[derive(clap::Args)]
pub struct Cp {
    /// A run, or a checkpoint of any format
    source: PathBuf,
    /// The path of the copy itself, and not a folder to put it in
    target: PathBuf,
    /// Copy only the latest N steps of the run
    #[arg(long, value_name = "N")]
    last: Option<NonZeroUsize>,
}

/// What became of one checkpoint.
struct Row {
    step: Option<u64>,
    target: Location,
    outcome: Result<Copied>,
}

impl Cp {
    pub fn run(self, session: &Session) -> Outcome {
        let target = session.locate(&self.target)?;
        if self.source.to_str().is_some_and(|text| !matches!(Recipe::parse(text), Ok(None))) {
            return Err(Error::mismatch("a mean or a merge has no files to copy. Use `convert`."));
        }
        let fetched = session.fetch(&self.source, Need::Model)?;
        let path = fetched.as_ref().map_or(&self.source, |fetched| &fetched.path);
        let source = session.locate(path)?;
        let (rows, left_out) = match session.open_or_list(path)? {
            Opened::Checkpoint(_) if self.last.is_some() => {
                return Err(Error::mismatch(format!(
                    "{source} is one checkpoint, and --last applies only to a run"
                )));
            }
            Opened::Checkpoint(_) => {
                let entry = NamedFolder::at(&target).map_err(|_| {
                    Error::mismatch(format!(
                        "{target} must end in the name that the copy is to have"
                    ))
                })?;
                let copied = signals::watch(session, "Copying", |monitor| {
                    let copier = match &fetched {
                        Some(fetched) => Copier::of_files(monitor, &fetched.files),
                        None => Copier::new(monitor),
                    };
                    copier.copy(&source, &entry)
                })?;
                (vec![Row { step: None, target: target.clone(), outcome: Ok(copied) }], Vec::new())
            }
            Opened::Run(_, steps) => {
                let count = self.last.map_or(usize::MAX, usize::from);
                let rows = signals::watch(session, "Copying", |monitor| {
                    copy_run(&Copier::new(monitor), &source, &target, &steps, count)
                })?;
                warn_of_local_steps(session, &source, &steps);
                warn_of_divergence(session, &source, &steps, count);
                (rows, other_entries(&source)?)
            }
        };
        let errors = || rows.iter().filter_map(|row| row.outcome.as_ref().err());
        errors().for_each(|error| session.tell(&exit::message(error)));
        let whole = || rows.iter().filter_map(|row| row.outcome.as_ref().ok());
        let written: u64 = whole().map(|copied| copied.written_bytes).sum();
        let json = || {
            let checkpoints = Vec::from_iter(rows.iter().map(Row::json));
            json!({"checkpoints": checkpoints, "written_bytes": written, "left_out": left_out})
        };
        session.print(json, || {
            let cells = Vec::from_iter(rows.iter().map(Row::cells));
            let mut lines = text::table(&[">written", "checkpoint", "state"], &cells);
            if let Some(name) = left_out.first() {
                let count = text::count(left_out.len(), "entry", "entries");
                lines.push(format!(
                    "Left out {count} besides the steps, such as {}",
                    printable(name)
                ));
            }
            let all = text::count(rows.len(), "checkpoint", "checkpoints");
            lines.push(format!(
                "{target}: {} of {all} whole, {} written",
                whole().count(),
                text::size(written)
            ));
            lines
        })?;
        Ok(errors().next().map_or(exit::YES, |error| exit::classify(error).0))
    }
}

/// Copies the last `count` steps.
///
/// The latest step goes first, so that a job on a half-made copy never resumes from an earlier one.
/// A step that is damaged, or differs at the target, does not keep the others from being copied.
fn copy_run(
    copier: &Copier<'_>,
    run: &Location,
    target: &Location,
    steps: &Steps,
    count: usize,
) -> Result<Vec<Row>> {
    if Source::open(target).is_ok() {
        return Err(Error::already_exists(format!(
            "{target} is a checkpoint, and not the folder of a run. Choose another target."
        )));
    }
    let (from, to) = (run.folder()?, target.folder()?);
    copier.create_run(&from, &to)?;
    // The copy gets a run file of its own, since the original's names local steps that it must not
    // share. That comes first, so that a job on a copy without a step yet does not start afresh.
    note_saved(target)?;
    if has_run_metadata(run)? {
        copier.copy_plain(&from.child(RUN_METADATA.0), &to.child(RUN_METADATA.0))?;
    }
    let mut rows = Vec::new();
    for (&number, step) in steps.iter().rev().take(count) {
        let source = run.join(&step.name);
        let outcome =
            copier.copy(&source, &NamedFolder { parent: to.clone(), name: step.name.clone() });
        let outcome = match outcome {
            Err(Error::Cancelled) => return Err(Error::Cancelled),
            // Retention has deleted it since the listing, and a later step has been copied.
            Err(_) if !rows.is_empty() && !Entry::at(&source)?.was_saved() => continue,
            Err(error @ Error::Storage { .. }) => return Err(error),
            outcome => outcome,
        };
        rows.push(Row { step: Some(number), target: target.join(&step.name), outcome });
    }
    rows.reverse();
    Ok(rows)
}

fn warn_of_local_steps(session: &Session, run: &Location, steps: &Steps) {
    let newest = read_run_file(run).ok().flatten().and_then(|file| file.newest_local_step);
    if let Some(newest) = newest.filter(|&newest| steps.keys().all(|&step| step < newest)) {
        session.tell(&format!(
            "warning: step {newest} of {run} is only on its hosts' local storage, and is not copied"
        ));
    }
}

/// In a copy without the last finite step, the steps after it would pass for finite.
fn warn_of_divergence(session: &Session, run: &Location, steps: &Steps, count: usize) {
    if count >= steps.len() {
        return;
    }
    let open = |step: &Entry| Source::open(&run.join(&step.name)).ok();
    let nonfinite_leaves = |step: Source| Some(step.contents().notes.nonfinite.as_ref()?.len());
    let mut earlier = steps.iter().rev();
    let copied = earlier.by_ref().take(count).filter_map(|(_, step)| open(step));
    // A copied step whose save did not count may be the last finite one.
    let counts = copied.map(|step| nonfinite_leaves(step).unwrap_or(0));
    let Some(fewest @ 1..) = counts.min() else { return };
    let has_fewer = |step| open(step).and_then(nonfinite_leaves).is_some_and(|n| n < fewest);
    if let Some((finite, _)) = earlier.take(MOST_SEARCHED).find(|(_, step)| has_fewer(step)) {
        session.tell(&format!(
            "warning: {run} diverged after step {finite}, which is not copied. Raise --last."
        ));
    }
}

fn has_run_metadata(run: &Location) -> Result<bool> {
    Ok(run.join(RUN_METADATA.0).folder()?.names()?.iter().any(|name| name == RUN_METADATA.1))
}

/// What a run's folder holds besides its steps and its own records.
fn other_entries(run: &Location) -> Result<Vec<String>> {
    let steps = Run::new(run)?.saved_steps()?;
    let has_metadata = has_run_metadata(run)?;
    let mut found = run.folder()?.names()?;
    found.retain(|name| {
        let is_record = name == RUN_FILE || (has_metadata && name == RUN_METADATA.0);
        let is_step = steps.values().any(|step| step.name == *name);
        !name.is_empty() && !is_record && !is_step
    });
    Ok(found)
}

impl Row {
    fn state(&self) -> &'static str {
        match &self.outcome {
            Ok(copied) if copied.was_there => "present",
            Ok(_) => "copied",
            Err(_) => "failed",
        }
    }

    fn written_bytes(&self) -> u64 {
        self.outcome.as_ref().map_or(0, |copied| copied.written_bytes)
    }

    fn json(&self) -> Json {
        json!({
            "step": self.step,
            "path": self.target.spelling().to_string_lossy(),
            "state": self.state(),
            "written_bytes": self.written_bytes(),
            "problem": self.outcome.as_ref().err().map(exit::message),
        })
    }

    fn cells(&self) -> Vec<String> {
        vec![text::size(self.written_bytes()), self.target.to_string(), self.state().into()]
    }
}
