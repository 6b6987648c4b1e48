//! `shardkeep run`: starts a program whose Python processes all put the engine under Orbax.
//!
//! The program takes this process's place, so signals, the terminal and the exit code are its own.

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use shardkeep::{Error, Result};

use crate::exit::{self, Outcome};
use crate::session::Session;

/// Python imports a module of this name as it starts.
const STARTUP_FILE: &str = "sitecustomize.py";
const STARTUP_CODE: &str = include_str!("../../../python/shardkeep/_startup/sitecustomize.py");

#[derive(clap::Args)]
#[command(after_help = "The exit code is the program's: 127 if it is not found, and 126 if it \
                        cannot be started.")]
pub struct Run {
    /// Raise an error wherever a save or a restore would be left to Orbax's own code
    #[arg(long)]
    strict: bool,
    /// The program and its arguments, such as `python -m train`
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Run {
    /// Returns only if the program does not start.
    pub fn run(self, session: &Session, startup_folder: Option<PathBuf>) -> Outcome {
        let Some((program, arguments)) = self.command.split_first() else {
            return Ok(exit::USAGE);
        };
        if let Some(option) = session.option_for_checkpoints() {
            session.tell(&format!("`run` does not take {option}"));
            return Ok(exit::USAGE);
        }
        let startup_folder = startup_folder.map_or_else(cached_startup_folder, Ok)?;
        let mut command = Command::new(program);
        command.args(arguments).env("PYTHONPATH", python_path(startup_folder)?);
        if self.strict {
            command.env("SHARDKEEP_RUN_STRICT", "1");
        }
        if session.is_verbose() {
            command.env("SHARDKEEP_RUN_VERBOSE", "1");
        }
        let error = command.exec();
        session.tell(&format!("cannot run {program:?}: {error}"));
        Ok(if error.kind() == ErrorKind::NotFound { exit::NO_PROGRAM } else { exit::CANNOT_START })
    }
}

/// `PYTHONPATH`, with `folder` first and nowhere else.
fn python_path(folder: PathBuf) -> Result<OsString> {
    // An empty value has no entries, whereas an empty entry would mean the working directory.
    let inherited = env::var_os("PYTHONPATH").filter(|value| !value.is_empty());
    let others = inherited.iter().flat_map(env::split_paths).filter(|entry| *entry != folder);
    env::join_paths([folder.clone()].into_iter().chain(others)).map_err(|_| {
        Error::unsupported(format!("{folder:?} cannot be on PYTHONPATH, since it has a colon"))
    })
}

/// The binary comes without the Python package, so it keeps the startup file in the user's cache.
fn cached_startup_folder() -> Result<PathBuf> {
    let named = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let in_home = || env::home_dir().map(|home| home.join(".cache"));
    let cache = named.or_else(in_home).ok_or_else(|| {
        Error::not_found("`run` needs a folder for its startup file. Set XDG_CACHE_HOME.")
    })?;
    let folder = cache.join("shardkeep").join(concat!("startup-", env!("CARGO_PKG_VERSION")));
    write_startup_file(&folder).map_err(|source| Error::Storage {
        context: format!("cannot write to {folder:?} (XDG_CACHE_HOME chooses another folder)"),
        source,
    })?;
    Ok(folder)
}

/// Many ranks may start at once, so the file appears whole.
fn write_startup_file(folder: &Path) -> io::Result<()> {
    let path = folder.join(STARTUP_FILE);
    if fs::read(&path).is_ok_and(|found| found == STARTUP_CODE.as_bytes()) {
        return Ok(());
    }
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(STARTUP_CODE.as_bytes())?;
    file.persist(path)?;
    Ok(())
}
