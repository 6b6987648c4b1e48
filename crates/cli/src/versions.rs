//! What `shardkeep ls` shows of a folder of live weights.

use serde_json::{Value as Json, json};
use shardkeep::engine::format::live::{FullName, Patch};
use shardkeep::engine::{Log, LogListing, Source, map_in_parallel};
use shardkeep::{Error, Result};

use crate::exit::{self, Outcome};
use crate::session::Session;
use crate::text;

#[derive(Default)]
struct Row {
    version: Option<u64>,
    nbytes: Option<u64>,
    patch_bytes: Option<u64>,
    /// The folder of its full version, if that is whole, and the bytes there.
    full: Option<String>,
    full_bytes: Option<u64>,
    created: Option<String>,
    problem: Option<String>,
}

/// Lists the versions in the order in which they were published.
pub fn list(session: &Session, log: &Log, listing: &LogListing) -> Outcome {
    let positions = Vec::from_iter(listing.positions.iter().copied());
    let read = |&position: &u64| {
        let damaged = |error| Some(Row { problem: Some(exit::message(&error)), ..Row::default() });
        Ok(Row::read(log, position, &listing.fulls).unwrap_or_else(damaged))
    };
    let rows = map_in_parallel(&positions, log.folder.threads(), read)?;
    let rows = Vec::from_iter(rows.into_iter().flatten());
    let json = || json!({"versions": Vec::from_iter(rows.iter().map(Row::json))});
    session.print(json, || {
        if rows.is_empty() {
            return vec![format!("{} has no versions", log.folder)];
        }
        let headings =
            [">version", ">size", ">patch", ">full", "published", "checkpoint", "problem"];
        text::table(&headings, &Vec::from_iter(rows.iter().map(Row::cells)))
    })?;
    Ok(exit::YES)
}

impl Row {
    /// `None` for a record that is gone, or has no version.
    fn read(log: &Log, position: u64, fulls: &[FullName]) -> Result<Option<Self>> {
        let Some(record) = log.record(position)? else { return Ok(None) };
        let Some(version) = record.weights else { return Ok(None) };
        let name = FullName { position, id: version.id };
        let open = || Source::in_store(log.full(name).read_only())?.stored_bytes();
        let is_needed = version.patch.is_none() || fulls.contains(&name);
        let (full_bytes, problem) = match is_needed.then(open).transpose() {
            // It is still being written.
            Err(Error::NotFound(_)) if version.patch.is_some() => (None, None),
            Err(error) => (None, Some(exit::message(&error))),
            Ok(bytes) => (bytes, None),
        };
        Ok(Some(Self {
            version: Some(version.number),
            nbytes: Some(version.nbytes),
            patch_bytes: version.patch.as_ref().map(Patch::size),
            full: full_bytes.map(|_| name.to_string()),
            full_bytes,
            created: text::date(record.created),
            problem,
        }))
    }

    fn json(&self) -> Json {
        json!({
            "version": self.version,
            "nbytes": self.nbytes,
            "patch_bytes": self.patch_bytes,
            "full_bytes": self.full_bytes,
            "created": self.created,
            "checkpoint": self.full,
            "problem": self.problem,
        })
    }

    fn cells(&self) -> Vec<String> {
        let cells = [
            self.version.map(|number| number.to_string()),
            self.nbytes.map(text::size),
            self.patch_bytes.map(text::size),
            self.full_bytes.map(text::size),
            self.created.clone(),
            self.full.clone(),
            self.problem.clone(),
        ];
        cells.map(Option::unwrap_or_default).into()
    }
}
