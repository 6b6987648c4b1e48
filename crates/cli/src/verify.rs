//! `shardkeep verify`.

use std::path::PathBuf;

use serde_json::json;
use shardkeep::Error;
use shardkeep::engine::{Budget, Reading};

use crate::exit::{self, Outcome};
use crate::session::Session;
use crate::text;

#[derive(clap::Args)]
pub struct Verify {
    /// A checkpoint of any format
    path: PathBuf,
}

impl Verify {
    pub fn run(self, session: &Session) -> Outcome {
        let budget = Budget::new(None)?;
        let checked = session.open(&self.path).and_then(|source| {
            session.watch("Verifying", |monitor| source.verify(&Reading { budget, monitor }))?;
            Ok(source)
        });
        match checked {
            Ok(source) => {
                let nbytes = source.contents().arrays.iter().map(|a| a.nbytes() as u64).sum();
                session.print(
                    || json!({"ok": true, "nbytes": nbytes}),
                    || vec![format!("{} is whole: {} read", source.place(), text::size(nbytes))],
                )?;
                Ok(exit::YES)
            }
            Err(error @ Error::Corrupt(_)) => {
                let damage = exit::message(&error);
                session
                    .print(|| json!({"ok": false, "damage": damage}), || vec![damage.clone()])?;
                Ok(exit::NO)
            }
            Err(error) => Err(error),
        }
    }
}
