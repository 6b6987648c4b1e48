//! `shardkeep ls` on a host's local folder.

use std::collections::HashSet;

use serde_json::{Value as Json, json};
use shardkeep::Result;
use shardkeep::engine::format::native::Root;
use shardkeep::engine::{HeldStep, Inspection, Location, shares_of};

use crate::exit::{self, Outcome};
use crate::session::Session;
use crate::text;
use crate::usage::{Files, Usage};

struct Row<'a> {
    held: &'a HeldStep,
    found: Inspection,
    /// On this host.
    bytes: u64,
}

pub fn list(session: &Session, folder: &Location, steps: &[HeldStep]) -> Outcome {
    let read = |held| Row::read(folder, held);
    let rows = steps.iter().map(read).collect::<Result<Vec<_>>>()?;
    let total: u64 = rows.iter().map(|row| row.bytes).sum();
    let json = || json!({"steps": Vec::from_iter(rows.iter().map(Row::json)), "disk_bytes": total});
    session.print(json, || {
        let has_several_runs = rows.iter().map(Row::run).collect::<HashSet<_>>().len() > 1;
        let mut lines = text::table(
            &[
                ">step",
                ">size",
                ">here",
                "shares",
                "saved",
                "run",
                "state",
                ">nonfinite",
                "metrics",
            ],
            &rows.iter().map(|row| row.cells(has_several_runs)).collect::<Vec<_>>(),
        );
        lines.push("These are local steps. Other hosts hold the shares that are not here.".into());
        lines
    })?;
    Ok(exit::YES)
}

impl<'a> Row<'a> {
    fn read(folder: &Location, held: &'a HeldStep) -> Result<Self> {
        let files = Files::of(&folder.join(&held.step.name.to_string()));
        Ok(Self { held, found: held.inspect()?, bytes: Usage::of(&[&files]).bytes })
    }

    fn run(&self) -> String {
        format!("{:016x}", self.held.step.name.run)
    }

    fn state(&self) -> &'static str {
        match &self.found.root {
            _ if !self.held.has_root => "unfinished",
            Some(_) if self.found.damaged_shares.is_empty() => "committed",
            _ => "damaged",
        }
    }

    fn json(&self) -> Json {
        let root = self.found.root.as_ref();
        json!({
            "step": self.held.step.name.step,
            "state": self.state(),
            "format": "shardkeep",
            "nbytes": root.map(|root| root.manifest.nbytes()),
            "stored_bytes": root.map(Root::data_bytes),
            "own_bytes": self.bytes,
            "created": root.and_then(|root| text::date(root.created)),
            "metrics": text::entries_json(root.iter().flat_map(|root| &root.notes.metrics)),
            "nonfinite": root.and_then(|root| root.notes.nonfinite_total()),
            "folder": self.held.step.name.to_string(),
            "run": self.run(),
            "shares": self.held.shares,
            "share_count": root.map(share_count),
        })
    }

    fn cells(&self, shows_run: bool) -> Vec<String> {
        let root = self.found.root.as_ref();
        let cells = [
            Some(self.held.step.name.step.to_string()),
            root.map(|root| text::size(root.manifest.nbytes())),
            Some(text::size(self.bytes)),
            root.map(|root| format!("{} of {}", self.held.shares.len(), share_count(root))),
            root.and_then(|root| text::date(root.created)),
            shows_run.then(|| self.run()),
            Some(self.state().into()).filter(|state| state != "committed"),
            text::unless_zero(root.and_then(|root| root.notes.nonfinite_total())),
            root.map(|root| text::assignments(&root.notes.metrics)),
        ];
        cells.map(Option::unwrap_or_default).into()
    }
}

fn share_count(root: &Root) -> usize {
    shares_of(root).len()
}
