//! `shardkeep ls`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::{Value as Json, json};
use shardkeep::engine::{Entry, Location, Log, Run, Source, State, held_steps, map_in_parallel};
use shardkeep::{Error, Format, Result, Value};

use crate::exit::{self, Outcome};
use crate::session::Session;
use crate::usage::{Files, Usage};
use crate::{clean, local, text, versions};

/// Steps that are opened at once, which hides the latency of an object store.
const READERS: usize = 8;

#[derive(clap::Args)]
pub struct Ls {
    /// The folder of a run, by Shardkeep or by Orbax, of a host's local steps, or of live weights
    run: PathBuf,
}

#[derive(Default)]
struct StepRow {
    number: u64,
    state: &'static str,
    format: Option<Format>,
    nbytes: Option<u64>,
    stored_bytes: Option<u64>,
    created: Option<String>,
    metrics: BTreeMap<String, Value>,
    nonfinite: Option<u64>,
    problem: Option<String>,
    files: Files,
    own_bytes: u64,
}

impl Ls {
    pub fn run(self, session: &Session) -> Outcome {
        let run = session.locate(&self.run)?;
        let found = Run::new(&run)?.steps().or_else(|error| ensure_is_run(&run).and(Err(error)))?;
        if found.is_empty() {
            let held = held_steps(&run.folder()?)?;
            if !held.is_empty() {
                return local::list(session, &run, &held);
            }
            let log = Log::new(run.folder()?);
            let listing = log.list()?;
            if !listing.positions.is_empty() {
                return versions::list(session, &log, &listing);
            }
            ensure_is_run(&run)?;
        }
        let read = |(number, entry): &(u64, Entry)| Ok(StepRow::read(&run, *number, entry));
        let mut steps = map_in_parallel(&Vec::from_iter(found), READERS, read)?;
        let usage = Usage::of(&Vec::from_iter(steps.iter().map(|step| &step.files)));
        steps.iter_mut().zip(&usage.own_bytes).for_each(|(step, &own)| step.own_bytes = own);
        let json = || {
            let mut answer = json!({"steps": Vec::from_iter(steps.iter().map(StepRow::json))});
            if !steps.is_empty() {
                answer["disk_bytes"] = usage.bytes.into();
            }
            answer
        };
        session.print(json, || {
            if steps.is_empty() {
                return vec![format!("{run} has no steps")];
            }
            let shares = usage.bytes < usage.unshared_bytes;
            let mut lines = text::table(
                &[
                    ">step",
                    ">size",
                    ">stored",
                    ">own",
                    "saved",
                    "format",
                    "state",
                    ">nonfinite",
                    "metrics",
                ],
                &steps.iter().map(|step| step.row(shares)).collect::<Vec<_>>(),
            );
            if shares {
                let [real, apart] = [usage.bytes, usage.unshared_bytes].map(text::size);
                lines.push(format!("The steps share files, and take {real} on disk, not {apart}."));
            }
            lines
        })?;
        Ok(exit::YES)
    }
}

/// Fails if `run` is something other than a folder that steps could be in.
fn ensure_is_run(run: &Location) -> Result<()> {
    match Source::open(run) {
        Ok(_) => Err(Error::mismatch(format!(
            "{run} is a checkpoint, and not the folder of a run. `shardkeep show` lists its leaves."
        ))),
        Err(_) => clean::list(run).map(drop),
    }
}

impl StepRow {
    fn read(run: &Location, number: u64, entry: &Entry) -> Self {
        let location = &run.join(&entry.name);
        let files = Files::of(location);
        match Source::open(location).and_then(|source| Ok((source.metrics()?, source))) {
            Ok((metrics, source)) => Self {
                number,
                state: "committed",
                format: Some(source.contents().format),
                nbytes: Some(source.contents().arrays.iter().map(|a| a.nbytes() as u64).sum()),
                stored_bytes: source.stored_bytes().ok(),
                created: source.created().and_then(text::date),
                metrics,
                nonfinite: source.contents().notes.nonfinite_total(),
                files,
                ..Self::default()
            },
            Err(error) => {
                let state = match error {
                    Error::NotFound(_) if entry.state == State::Other => "other",
                    Error::NotFound(_) => "unfinished",
                    Error::Corrupt(_) => "damaged",
                    _ => "unreadable",
                };
                Self {
                    number,
                    state,
                    files,
                    problem: Some(exit::message(&error)),
                    ..Self::default()
                }
            }
        }
    }

    fn json(&self) -> Json {
        json!({
            "step": self.number,
            "state": self.state,
            "format": self.format.map(Format::name),
            "nbytes": self.nbytes,
            "stored_bytes": self.stored_bytes,
            "own_bytes": self.own_bytes,
            "created": self.created,
            "metrics": text::entries_json(&self.metrics),
            "nonfinite": self.nonfinite,
            "problem": self.problem,
        })
    }

    fn row(&self, shares: bool) -> Vec<String> {
        let cells = [
            Some(self.number.to_string()),
            self.nbytes.map(text::size),
            self.stored_bytes.map(text::size),
            shares.then(|| text::size(self.own_bytes)),
            self.created.clone(),
            self.format.map(|format| format.to_string()),
            self.problem.as_ref().map(|_| self.state.into()),
            text::unless_zero(self.nonfinite),
            Some(text::assignments(&self.metrics)),
        ];
        cells.map(Option::unwrap_or_default).into()
    }
}
