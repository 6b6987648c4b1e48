//! The `shardkeep` command, for its binary and for the Python package.

mod clean;
mod convert;
mod cp;
mod diff;
mod distance;
mod exit;
mod fold;
mod grid;
mod hub;
mod local;
mod ls;
mod numbers;
mod options;
mod rm;
mod run;
mod session;
mod show;
mod signals;
mod stats;
mod text;
mod usage;
mod verify;
mod versions;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Parser, Subcommand};

use crate::exit::Outcome;
pub use crate::hub::{Fetch, Fetched, Need};
use crate::session::Session;

/// Looks at, checks, compares and converts checkpoints: Shardkeep's, Orbax's, zarr arrays,
/// safetensors, PyTorch's files, Flax's msgpack files and T5X's.
#[derive(Parser)]
#[command(name = "shardkeep", version, after_help = exit::CODES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    session: Session,
}

#[derive(Subcommand)]
enum Command {
    /// List the steps of a run, with their sizes, dates and metrics
    Ls(ls::Ls),
    /// List the leaves of a checkpoint, with their dtypes, shapes, sizes and saved shardings
    Show(show::Show),
    /// Read a whole checkpoint or run, and list any damage
    Verify(verify::Verify),
    /// List the leaves in which two checkpoints differ, and by how much
    Diff(diff::Diff),
    /// Write a checkpoint in another format, atomically and within bounded memory
    Convert(convert::Convert),
    /// Copy a run or a checkpoint between folders and buckets, and verify the copy
    Cp(cp::Cp),
    /// Delete checkpoints, or roll a run back to a step
    Rm(rm::Rm),
    /// Remove what killed saves, deletions and conversions left
    Clean(clean::Clean),
    /// Run an unedited program, and its child processes, with Shardkeep's engine under Orbax
    Run(run::Run),
    /// Run the service that copies checkpoints from a fast tier to a durable one
    Serve(shardkeep_tiers::Args),
}

impl Command {
    fn run(self, session: &Session, startup_folder: Option<PathBuf>) -> Outcome {
        match self {
            Self::Ls(command) => command.run(session),
            Self::Show(command) => command.run(session),
            Self::Verify(command) => command.run(session),
            Self::Diff(command) => command.run(session),
            Self::Convert(command) => command.run(session),
            Self::Cp(command) => command.run(session),
            Self::Rm(command) => command.run(session),
            Self::Clean(command) => command.run(session),
            Self::Run(command) => command.run(session, startup_folder),
            Self::Serve(args) => {
                shardkeep_tiers::run(args, &session.storage_options()?).map(|()| exit::YES)
            }
        }
    }
}

/// Runs the command with the words that follow its name, and returns its exit code. It is meant to
/// be all that a process does: it may take over signals, or put another program in its place.
///
/// `startup_folder` is where the Python package has the `sitecustomize.py` of `shardkeep run`.
/// That package also has the `fetch` for `hf://` names.
pub fn run(
    words: impl IntoIterator<Item = OsString>,
    startup_folder: Option<PathBuf>,
    fetch: Option<Fetch>,
) -> u8 {
    match Arguments::try_parse_from(["shardkeep".into()].into_iter().chain(words)) {
        Ok(Arguments { command, mut session }) => {
            session.fetch = fetch;
            session.start_logging();
            let outcome = command.run(&session, startup_folder);
            outcome.unwrap_or_else(|error| exit::report(&error, &session))
        }
        Err(error) => {
            let _ = error.print();
            if error.use_stderr() { exit::USAGE } else { exit::YES }
        }
    }
}
