//! `shardkeep verify`.

use std::path::PathBuf;

use serde_json::{Value as Json, json};
use shardkeep::engine::format::native::NonfiniteLeaf;
use shardkeep::engine::format::{abridge, printable};
use shardkeep::engine::{Budget, Location, Reading, Source, Steps};
use shardkeep::{Error, Result};

use crate::exit::{self, Outcome};
use crate::options::AbsentChunks;
use crate::session::{Opened, Session};
use crate::text;

#[derive(clap::Args)]
pub struct Verify {
    /// A checkpoint of any format, or a run for all its steps
    path: PathBuf,
    #[command(flatten)]
    absent_chunks: AbsentChunks,
}

/// What was found, in both forms of output.
struct Report {
    code: u8,
    json: Json,
    lines: Vec<String>,
}

impl Verify {
    pub fn run(self, session: &Session) -> Outcome {
        let Report { code, json, lines } = match session.open_or_list(&self.path) {
            Ok(Opened::Run(run, steps)) => check_run(session, &run, &steps, &self.absent_chunks),
            Ok(Opened::Checkpoint(source)) => check(session, Ok(self.absent_chunks.apply(source)))?,
            Err(error) => check(session, Err(error))?,
        };
        session.print(|| json, || lines)?;
        Ok(code)
    }
}

fn check(session: &Session, opened: Result<Source>) -> Result<Report> {
    let budget = Budget::new(None)?;
    let checked = opened.and_then(|source| {
        session.watch("Verifying", |monitor| source.verify(&Reading::new(budget, monitor)))?;
        source.metrics().map(|_| source)
    });
    let source = match checked {
        Err(error @ Error::Corrupt(_)) => {
            let damage = exit::message(&error);
            let json = json!({"ok": false, "damage": damage});
            return Ok(Report { code: exit::NO, json, lines: vec![damage] });
        }
        result => result?,
    };
    session.warn(&source);
    let contents = source.contents();
    let format = contents.format.name();
    let unchecked = &contents.unchecked;
    let nbytes = contents.arrays.iter().map(|array| array.nbytes() as u64).sum();
    let place = source.place();
    let size = text::size(nbytes);
    let checked = if unchecked.is_none() { ", and all checksums match" } else { "" };
    let mut lines = vec![format!("{place}: no damage found in {size}{checked}")];
    lines.extend(unchecked.iter().map(|gap| format!("Note: {gap}")));
    lines.extend(nonfinite_lines(contents.notes.nonfinite.as_deref().unwrap_or_default()));
    let json = json!({
        "ok": true,
        "format": format,
        "nbytes": nbytes,
        "unchecked": unchecked,
        "nonfinite": contents.notes.nonfinite_total(),
    });
    Ok(Report { code: exit::YES, json, lines })
}

/// NaNs and infinities are no damage: a mask may have them, and they are stored as they were given.
fn nonfinite_lines(leaves: &[NonfiniteLeaf]) -> Vec<String> {
    const MOST_NAMED: usize = 10;
    let describe = |leaf: &NonfiniteLeaf| {
        let name = if leaf.name.is_empty() { "the tree".into() } else { printable(&leaf.name) };
        format!("Note: {name} has NaNs or infinities: {}", leaf.count)
    };
    abridge(leaves.iter().map(describe), leaves.len(), MOST_NAMED)
}

/// One step that cannot be read does not keep the others from being checked.
fn check_run(session: &Session, run: &Location, steps: &Steps, absent: &AbsentChunks) -> Report {
    let mut codes = Vec::new();
    let mut entries = Vec::new();
    let mut lines = Vec::new();
    for (&number, entry) in steps {
        let opened = Source::open(&run.join(&entry.name)).map(|source| absent.apply(source));
        let mut found = match check(session, opened) {
            Ok(found) => found,
            // Retention has deleted it since the listing.
            Err(Error::NotFound(_)) => continue,
            Err(error) => {
                let code = exit::classify(&error).0;
                let problem = exit::message(&error);
                Report {
                    code,
                    json: json!({"ok": false, "problem": problem}),
                    lines: vec![problem],
                }
            }
        };
        found.json["step"] = number.into();
        codes.push(found.code);
        entries.push(found.json);
        lines.append(&mut found.lines);
    }
    let whole = codes.iter().filter(|&&code| code == exit::YES).count();
    lines.push(format!("{run}: {whole} of {} whole", text::count(codes.len(), "step", "steps")));
    // Damage has the lowest code of a failure, and matters most.
    let code = codes.into_iter().filter(|&code| code != exit::YES).min().unwrap_or(exit::YES);
    Report { code, json: json!({"ok": code == exit::YES, "steps": entries}), lines }
}
