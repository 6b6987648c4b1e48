//! `shardkeep clean`.

use std::io::ErrorKind;
use std::path::PathBuf;

use serde_json::json;
use shardkeep::engine::format::native::{FileName, LocalName, ROOT};
use shardkeep::engine::format::printable;
use shardkeep::engine::{Cleanup, LocalStep, Location, TemporaryName};
use shardkeep::{Error, Result};

use crate::exit::{self, Outcome};
use crate::session::Session;
use crate::text;

#[derive(clap::Args)]
pub struct Clean {
    /// A checkpoint, or a folder of them such as a run or a host's local folder
    path: PathBuf,
    /// Only list what would be removed
    #[arg(long, short = 'n')]
    dry_run: bool,
}

impl Clean {
    pub fn run(self, session: &Session) -> Outcome {
        let top = session.locate(&self.path)?;
        let mut debris = Vec::new();
        let mut busy = Vec::new();
        let mut failure = None;
        for folder in folders(&top)? {
            let place = folder.spelling().to_string_lossy().into_owned();
            match self.clean(&folder) {
                Ok(found) => {
                    let files = found.files.into_iter();
                    debris.extend(files.map(|(name, size)| (format!("{place}/{name}"), size)));
                    busy.extend(found.is_busy.then_some(place));
                }
                // One folder that cannot be cleaned must not keep the others full.
                Err(error) => {
                    session.tell(&exit::message(&error));
                    failure = Some(exit::classify(&error).0);
                }
            }
        }
        let total = debris.iter().map(|(_, size)| size).sum();
        let json = || {
            let files = debris.iter().map(|(path, size)| json!({"path": path, "bytes": size}));
            json!({"dry_run": self.dry_run, "debris": Vec::from_iter(files), "bytes": total, "busy": busy})
        };
        session.print(json, || {
            let row = |(path, size): &(String, u64)| vec![text::size(*size), printable(path)];
            let mut lines =
                text::table(&[">size", "file"], &debris.iter().map(row).collect::<Vec<_>>());
            lines.extend(busy.iter().map(|place| {
                format!("A save may be running in {}: its files stay", printable(place))
            }));
            let verb = if self.dry_run { "Would remove" } else { "Removed" };
            lines.push(format!(
                "{verb} {}, {}",
                text::count(debris.len(), "file", "files"),
                text::size(total)
            ));
            lines
        })?;
        Ok(failure.unwrap_or(exit::YES))
    }

    /// The plan for one folder. After a real run, it lists only the files that have gone.
    fn clean(&self, folder: &Location) -> Result<Cleanup> {
        let store = folder.folder()?;
        let mut plan = match folder.split().and_then(|(_, name)| LocalName::parse(&name)) {
            Some(name) => LocalStep { name, store }.plan_cleanup()?,
            None => Cleanup::plan(&store)?,
        };
        if !self.dry_run {
            plan.run()?;
            plan.forget_files_that_stay();
        }
        Ok(plan)
    }
}

/// The folders in `top`, unless it is a checkpoint, and `top`. What a link leads to is someone else's.
fn folders(top: &Location) -> Result<Vec<Location>> {
    let mut names = list(top)?;
    if names.iter().any(|name| name == ROOT) {
        names.clear();
    }
    // A temporary folder of a save in Orbax's format goes as a whole, when `top` is cleaned.
    names.retain(|name| FileName::parse(name).is_none() && !TemporaryName::is_unfinished(name));
    names.sort();
    let is_folder = |child: &Location| {
        child.local().is_none_or(|path| path.symlink_metadata().is_ok_and(|entry| entry.is_dir()))
    };
    Ok(names.iter().map(|name| top.join(name)).filter(is_folder).chain([top.clone()]).collect())
}

/// The names in a folder that must exist.
pub fn list(folder: &Location) -> Result<Vec<String>> {
    folder.folder()?.list().map_err(|error| match error.kind() {
        ErrorKind::NotFound => Error::not_found(format!("{folder} does not exist")),
        ErrorKind::NotADirectory => Error::not_found(format!("{folder} is not a folder")),
        _ => error,
    })
}
