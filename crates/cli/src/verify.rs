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
            session.watch("Verifying", |monitor| source.verify(&Reading::new(budget, monitor)))?;
            Ok(source)
        });
        match checked {
            Ok(source) => {
                session.warn(&source);
                let contents = source.contents();
                let nbytes = contents.arrays.iter().map(|a| a.nbytes() as u64).sum();
                let json = || json!({"ok": true, "format": contents.format.name(), "nbytes": nbytes, "unchecked": contents.unchecked});
                session.print(json, || {
                    let found =
                        format!("{}: no damage found in {}", source.place(), text::size(nbytes));
                    [found]
                        .into_iter()
                        .chain(contents.unchecked.iter().map(|gap| format!("Note: {gap}")))
                        .collect()
                })?;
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
