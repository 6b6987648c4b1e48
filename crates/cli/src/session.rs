//! What all subcommands share: their common options, their output and their progress bar.

use std::io::{self, Write};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value as Json;
use shardkeep::engine::format::printable;
use shardkeep::engine::format::recipe::Recipe;
use shardkeep::engine::{Location, LogSink, Monitor, Run, Severity, Source, Steps, log_to};
use shardkeep::{Error, Result};

use crate::hub::{self, Fetch, Fetched, Need};
use crate::text;

const REDRAW: Duration = Duration::from_millis(100);
const BAR: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta} left";

#[derive(clap::Args)]
#[command(next_help_heading = "Common options")]
pub struct Session {
    /// Print one JSON object
    #[arg(long, global = true)]
    json: bool,
    /// A setting of an object store, such as its endpoint; may be repeated
    #[arg(long = "storage-option", global = true, value_name = "KEY=VALUE")]
    storage_options: Vec<String>,
    /// Log what the engine does, such as retries, to standard error
    #[arg(long, short, global = true)]
    verbose: bool,
    #[arg(skip)]
    pub fetch: Option<Fetch>,
}

pub enum Opened {
    Checkpoint(Source),
    /// A run, and its saved steps. It has at least one.
    Run(Location, Steps),
}

/// Writes each event to standard error, after the seconds since this instant.
struct Verbose(Instant);

impl LogSink for Verbose {
    fn wants(&self, _: Severity) -> bool {
        true
    }

    fn write(&self, _: Severity, line: String) {
        let _ = writeln!(io::stderr(), "shardkeep: [{:.3}] {line}", self.0.elapsed().as_secs_f64());
    }
}

fn recipe(path: &Path) -> Result<Option<Recipe>> {
    let Some(text) = path.to_str() else { return Ok(None) };
    Recipe::parse(text).map_err(|why| Error::mismatch(format!("{} {why}", printable(text))))
}

impl Session {
    pub const CANNOT_PRINT: &str = "cannot write to standard output";

    pub fn start_logging(&self) {
        if self.verbose {
            log_to(Verbose(Instant::now()));
        }
    }

    pub fn is_verbose(&self) -> bool {
        self.verbose
    }

    /// An option that was given, and that means something only to a command that opens checkpoints.
    pub fn option_for_checkpoints(&self) -> Option<&'static str> {
        if self.json {
            return Some("--json");
        }
        (!self.storage_options.is_empty()).then_some("--storage-option")
    }

    pub fn storage_options(&self) -> Result<Vec<(String, String)>> {
        // The option may be a secret, so the error does not repeat it.
        let split = |option: &String| match option.split_once('=') {
            Some((key, value)) => Ok((key.to_owned(), value.to_owned())),
            None => Err(Error::mismatch("--storage-option takes KEY=VALUE")),
        };
        self.storage_options.iter().map(split).collect()
    }

    pub fn locate(&self, path: &Path) -> Result<Location> {
        Location::new(path, &self.storage_options()?)
    }

    /// Fetches from the Hub, if `path` names a model there.
    pub fn fetch(&self, path: &Path, need: Need<'_>) -> Result<Option<Fetched>> {
        hub::url(path).zip(self.fetch).map(|(url, fetch)| fetch(url, need)).transpose()
    }

    /// As [`locate`](Self::locate), for a checkpoint that is only read.
    fn locate_source(&self, path: &Path) -> Result<Location> {
        self.locate(self.fetch(path, Need::Weights)?.as_ref().map_or(path, |found| &found.path))
    }

    /// Opens a checkpoint, or the mean or the merge that `path` spells.
    pub fn open(&self, path: &Path) -> Result<Source> {
        match recipe(path)? {
            Some(recipe) => self.compute(&recipe),
            None => Source::open(&self.locate_source(path)?),
        }
    }

    fn compute(&self, recipe: &Recipe) -> Result<Source> {
        match recipe {
            Recipe::Path(path) => Source::open(&self.locate_source(path.as_ref())?),
            Recipe::Merged(parts) => self.compute(&parts[0])?.merged(&self.compute(&parts[1])?),
            Recipe::Average(parts) => {
                let weights: Vec<_> = parts.iter().map(|(weight, _)| *weight).collect();
                let sources = parts.iter().map(|(_, part)| self.compute(part));
                Source::average(&sources.collect::<Result<Vec<_>>>()?, &weights)
            }
        }
    }

    /// Opens a checkpoint, or else lists the steps of the run that is at `path`.
    pub fn open_or_list(&self, path: &Path) -> Result<Opened> {
        if let Some(recipe) = recipe(path)? {
            return self.compute(&recipe).map(Opened::Checkpoint);
        }
        let run = self.locate_source(path)?;
        let error = match Source::open(&run) {
            Err(error @ Error::NotFound(_)) => error,
            result => return result.map(Opened::Checkpoint),
        };
        let steps = Run::new(&run)?.saved_steps().unwrap_or_default();
        if steps.is_empty() { Err(error) } else { Ok(Opened::Run(run, steps)) }
    }

    /// Prints the result in the form that was asked for. Names in `lines` must be printable.
    pub fn print(
        &self,
        json: impl FnOnce() -> Json,
        lines: impl FnOnce() -> Vec<String>,
    ) -> Result<()> {
        let lines = if self.json { vec![text::json(&json())] } else { lines() };
        let mut out = io::BufWriter::new(io::stdout().lock());
        (lines.iter().try_for_each(|line| writeln!(out, "{line}")).and_then(|()| out.flush()))
            .map_err(|source| Error::Storage { context: Self::CANNOT_PRINT.into(), source })
    }

    /// Writes to standard error.
    pub fn tell(&self, message: &str) {
        let _ = writeln!(io::stderr(), "shardkeep: {message}");
    }

    /// Passes on what reading `source` has found amiss.
    pub fn warn(&self, source: &Source) {
        source.take_warnings().iter().for_each(|warning| self.tell(&format!("warning: {warning}")));
    }

    /// Runs `work`, and shows its progress if standard error is a terminal.
    pub fn watch<T>(&self, verb: &'static str, work: impl FnOnce(&Monitor) -> T) -> T {
        self.watch_with(verb, |_| (), work)
    }

    /// As [`watch`](Self::watch), and calls `poll` now and then.
    pub fn watch_with<T>(
        &self,
        verb: &'static str,
        poll: impl Fn(&Monitor) + Send,
        work: impl FnOnce(&Monitor) -> T,
    ) -> T {
        let style = ProgressStyle::with_template(BAR).unwrap_or(ProgressStyle::default_bar());
        let bar = ProgressBar::new(0).with_style(style).with_message(verb);
        let monitor = &Monitor::default();
        let (running, ended) = mpsc::channel::<()>();
        thread::scope(|scope| {
            scope.spawn(move || {
                let mut wait = Duration::ZERO;
                while ended.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
                    poll(monitor);
                    let (done, total) = monitor.progress();
                    bar.set_length(total);
                    bar.set_position(done);
                    wait = REDRAW;
                }
                bar.finish_and_clear();
            });
            let _running = running;
            work(monitor)
        })
    }
}
