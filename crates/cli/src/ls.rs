//! `shardkeep ls`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::{Value as Json, json};
use shardkeep::engine::{Location, Source, list_steps, map_in_parallel};
use shardkeep::{Error, Format, Result, Value};

use crate::exit::{self, Outcome};
use crate::session::Session;
use crate::{clean, text};

/// Steps that are opened at once, which hides the latency of an object store.
const READERS: usize = 8;

#[derive(clap::Args)]
pub struct Ls {
    /// The folder of a run, by Shardkeep or by Orbax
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
    problem: Option<String>,
}

impl Ls {
    pub fn run(self, session: &Session) -> Outcome {
        let run = session.locate(&self.run)?;
        let found = list_steps(&run).or_else(|error| ensure_is_run(&run).and(Err(error)))?;
        if found.is_empty() {
            ensure_is_run(&run)?;
        }
        let steps = map_in_parallel(&found, READERS, |step| {
            Ok(StepRow::read(step.number, &run.join(&step.name)))
        })?;
        let json = || json!({"steps": Vec::from_iter(steps.iter().map(StepRow::json))});
        session.print(json, || match &steps[..] {
            [] => vec![format!("{run} has no steps")],
            steps => text::table(
                &[">step", ">size", ">stored", "saved", "format", "state", "metrics"],
                &steps.iter().map(StepRow::row).collect::<Vec<_>>(),
            ),
        })?;
        Ok(exit::YES)
    }
}

/// Fails if `run` is something other than a folder that steps could be in.
fn ensure_is_run(run: &Location) -> Result<()> {
    match Source::open(run) {
        Ok(_) => Err(Error::Mismatch(format!(
            "{run} is a checkpoint, and not the folder of a run. `shardkeep show` lists its leaves."
        ))),
        Err(_) => clean::list(run).map(drop),
    }
}

impl StepRow {
    fn read(number: u64, location: &Location) -> Self {
        match Source::open(location) {
            Ok(source) => Self {
                number,
                state: "committed",
                format: Some(source.contents().format),
                nbytes: Some(source.contents().arrays.iter().map(|a| a.nbytes() as u64).sum()),
                stored_bytes: source.stored_bytes().ok(),
                created: source.created().and_then(text::date),
                metrics: source.contents().notes.metrics.clone(),
                problem: None,
            },
            Err(error) => {
                let state = match error {
                    Error::NotFound(_) => "unfinished",
                    Error::Corrupt(_) => "damaged",
                    _ => "unreadable",
                };
                Self { number, state, problem: Some(exit::message(&error)), ..Self::default() }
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
            "created": self.created,
            "metrics": text::entries_json(&self.metrics),
            "problem": self.problem,
        })
    }

    fn row(&self) -> Vec<String> {
        let cells = [
            Some(self.number.to_string()),
            self.nbytes.map(text::size),
            self.stored_bytes.map(text::size),
            self.created.clone(),
            self.format.map(|format| format.to_string()),
            self.problem.as_ref().map(|_| self.state.into()),
            Some(text::assignments(&self.metrics)),
        ];
        cells.map(Option::unwrap_or_default).into()
    }
}
