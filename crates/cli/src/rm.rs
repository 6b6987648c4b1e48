//! `shardkeep rm`.

use std::path::{Path, PathBuf};

use serde_json::json;
use shardkeep::Result;
use shardkeep::engine::{Deletion, OtherLocalSteps, Run, disown_local_steps, plain_step_number};

use crate::exit::{self, Outcome};
use crate::session::Session;
use crate::text;

#[derive(clap::Args)]
pub struct Rm {
    /// Shardkeep's checkpoints, such as run/500; with --after, the folders of runs
    #[arg(required = true)]
    paths: Vec<PathBuf>,
    /// Roll the run back: delete all its steps above this one
    #[arg(long, value_name = "STEP")]
    after: Option<u64>,
    /// Only list what would be removed
    #[arg(long, short = 'n')]
    dry_run: bool,
}

impl Rm {
    pub fn run(self, session: &Session) -> Outcome {
        // Nothing goes unless all of it can.
        let deletions = self.plan(session)?;
        if !self.dry_run {
            self.paths.iter().try_for_each(|path| self.disown_local_steps(session, path))?;
            deletions.iter().try_for_each(Deletion::run)?;
        }
        let total = deletions.iter().map(Deletion::bytes).sum();
        let json = || {
            let entry = |deletion: &Deletion| {
                json!({
                    "path": deletion.location.spelling().to_string_lossy(),
                    "is_link": deletion.is_link(),
                    "bytes": deletion.bytes(),
                    "files": Vec::from_iter(deletion.files.keys()),
                })
            };
            let removed = Vec::from_iter(deletions.iter().map(entry));
            json!({"dry_run": self.dry_run, "removed": removed, "bytes": total})
        };
        session.print(json, || {
            let row = |deletion: &Deletion| {
                let what = match deletion.is_link() {
                    true => "only the link".into(),
                    false => text::count(deletion.files.len(), "file", "files"),
                };
                vec![text::size(deletion.bytes()), deletion.location.to_string(), what]
            };
            let rows: Vec<_> = deletions.iter().map(row).collect();
            let mut lines = text::table(&[">size", "checkpoint", "removed"], &rows);
            let verb = if self.dry_run { "Would remove" } else { "Removed" };
            let count = text::count(rows.len(), "checkpoint", "checkpoints");
            lines.push(format!("{verb} {count}, {}", text::size(total)));
            lines
        })?;
        Ok(exit::YES)
    }

    /// Hosts may hold copies of the steps that go, or later steps. No job must resume from those.
    fn disown_local_steps(&self, session: &Session, path: &Path) -> Result<()> {
        let location = session.locate(path)?;
        if let Some(kept) = self.after {
            let later = kept.saturating_add(1)..=u64::MAX;
            disown_local_steps(&location.folder()?, later, OtherLocalSteps::NotExpected)?;
        } else if let Some((run, name)) = location.split()
            && let Some(step) = plain_step_number(&name)
        {
            disown_local_steps(&run.folder()?, step..=step, OtherLocalSteps::Expected)?;
        }
        Ok(())
    }

    fn plan(&self, session: &Session) -> Result<Vec<Deletion>> {
        let mut deletions = Vec::new();
        for path in &self.paths {
            let location = session.locate(path)?;
            match self.after {
                Some(step) => deletions.extend(Run::new(&location)?.plan_rollback(step)?),
                None => deletions.push(Deletion::plan(&location)?),
            }
        }
        Ok(deletions)
    }
}
