//! Reads and changes the run file: whether a run has saved, and which of its local steps count.

use std::fs;
use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use shardkeep_format::native::{LocalName, RUN_FILE, RunFile};

use crate::commit::owner;
use crate::folder::Folder;
use crate::runtime::Location;
use crate::{Error, Result};

/// How often a change starts again, because another process changed the file first.
const ATTEMPTS: usize = 40;

/// What is under the run file's name.
enum Stored {
    Intact(RunFile),
    Missing,
    Damaged(Error),
}

impl Stored {
    fn read(directory: &Folder) -> Result<(Self, Option<Vec<u8>>)> {
        directory.refresh();
        let bytes = directory.read(RUN_FILE)?;
        let decoded = bytes.as_deref().map(RunFile::decode).transpose();
        let stored = match decoded.map_err(|error| Error::decoding(directory, RUN_FILE, error)) {
            Err(damage @ Error::Corrupt(_)) => Self::Damaged(damage),
            result => result?.map_or(Self::Missing, Self::Intact),
        };
        Ok((stored, bytes))
    }

    fn unless_damaged(self) -> Result<Option<RunFile>> {
        match self {
            Self::Intact(file) => Ok(Some(file)),
            Self::Missing => Ok(None),
            Self::Damaged(damage) => Err(damage),
        }
    }
}

/// The run's file, if it has one. That of a copied folder has a new id, which is not stored yet.
pub fn read_run_file(run: &Location) -> Result<Option<RunFile>> {
    let found = Stored::read(&run.folder()?)?.0.unless_damaged()?;
    found.map(|file| forked_if_copy(file, run)).transpose()
}

/// Whether the file was stored for this folder, and has not been moved or copied to it.
pub fn is_at_home(file: &RunFile, run: &Location) -> bool {
    file.path.as_ref() == Some(&canonical(run))
}

/// Readies the file for a save, and creates it if it is missing.
pub fn ensure_run_file(run: &Location) -> Result<RunFile> {
    change_at_home(run, |_| {})
}

/// Notes that a step is committed. A run without the file gets one.
pub fn note_saved(run: &Location) -> Result<RunFile> {
    change_at_home(run, |file| file.has_saved = true)
}

/// Tells the local steps that are saved from now on from earlier ones, which still count.
pub fn begin_epoch(run: &Location) -> Result<RunFile> {
    change_at_home(run, |file| file.epoch = file.epoch.saturating_add(1))
}

/// Notes that a step of `epoch` has taken the place of all earlier local steps from `first` up.
pub fn abandon_local_steps(run: &Location, first: u64, epoch: u64) -> Result<RunFile> {
    change_at_home(run, |file| {
        file.remove_before(epoch, first, u64::MAX);
        if file.newest_local_step.is_none() {
            file.expect_no_local_step();
        }
        file.has_saved = true;
    })
}

/// Notes that the hosts have this step, unless it has been disowned or its run has been removed.
pub fn note_local_step(run: &Location, name: &LocalName) -> Result<Option<RunFile>> {
    change(&run.folder()?, |stored| {
        let mut found = stored.unless_damaged()?.filter(|file| is_at_home(file, run));
        if let Some(file) = &mut found {
            file.note_local_step(name);
        }
        Ok(found)
    })
}

/// Replaces a file that is missing or damaged. No local step counts afterwards, but for those
/// that belong with `kept`.
pub fn renew_run_file(run: &Location, kept: Option<&LocalName>) -> Result<RunFile> {
    let mut renewed = new_file()?;
    make_home(&mut renewed, run);
    renewed.has_saved = true;
    if let Some(name) = kept {
        renewed.id = name.run;
        renewed.epoch = name.epoch;
        renewed.note_local_step(name);
    }
    let directory = run.folder()?;
    directory.create()?;
    let stored = change(&directory, |stored| match stored {
        Stored::Intact(file) => Ok(Some(file)),
        Stored::Missing | Stored::Damaged(_) => Ok(Some(renewed.clone())),
    })?;
    Ok(stored.unwrap_or(renewed))
}

/// Whether the hosts are expected to have local steps besides those that are disowned.
#[derive(Clone, Copy, PartialEq)]
pub enum OtherLocalSteps {
    Expected,
    /// Then it is no loss if they have none, and a damaged run file can be replaced.
    NotExpected,
}

/// Makes sure that no job resumes from these local steps. A run without the file stays so.
pub fn disown_local_steps(
    directory: &Folder,
    steps: RangeInclusive<u64>,
    others: OtherLocalSteps,
) -> Result<Option<RunFile>> {
    let leaves_none = others == OtherLocalSteps::NotExpected;
    change(directory, |stored| {
        let mut file = match stored {
            Stored::Intact(file) => file,
            Stored::Damaged(_) if leaves_none => {
                let mut file = new_file()?;
                file.has_saved = true;
                file
            }
            Stored::Damaged(_) | Stored::Missing => return Ok(None),
        };
        file.remove(*steps.start(), *steps.end());
        if leaves_none {
            file.expect_no_local_step();
        }
        Ok(Some(file))
    })
}

fn new_file() -> Result<RunFile> {
    Ok(RunFile::new(owner::random()? as u64))
}

/// The same for all spellings of a folder's path.
fn canonical(run: &Location) -> String {
    let resolved = run.local().and_then(|path| fs::canonicalize(path).ok());
    resolved.map_or_else(|| run.spelling(), Into::into).to_string_lossy().into_owned()
}

fn make_home(file: &mut RunFile, run: &Location) {
    file.path = Some(canonical(run));
    file.inode = run.local().and_then(identity).map(|(_, inode)| inode);
}

/// A folder's device and inode.
fn identity(folder: &Path) -> Option<(u64, u64)> {
    folder.metadata().ok().map(|found| (found.dev(), found.ino()))
}

/// A copy and its original may both go on, on the same hosts, so they must not share an id.
fn forked_if_copy(mut file: RunFile, run: &Location) -> Result<RunFile> {
    if is_at_home(&file, run) {
        return Ok(file);
    }
    // A bucket is not asked, since the caller may have no credentials for it.
    let home = file.path.as_deref().map(Path::new).filter(|path| path.is_absolute());
    let here = run.local().and_then(identity);
    let is_other_mount = here.is_some() && home.and_then(identity) == here;
    let is_original_gone = home.is_some_and(|home| has_left(home, file.id));
    // Hosts number one shared device in different ways, so only the inode is compared.
    let is_renamed = is_original_gone && here.is_some_and(|(_, inode)| file.inode == Some(inode));
    if !is_other_mount && !is_renamed {
        file.fork(new_file()?.id, is_original_gone);
    }
    Ok(file)
}

/// Whether the run with this id is known to be no longer at `home`.
fn has_left(home: &Path, id: u64) -> bool {
    let read = || Stored::read(&Location::new(home, &Vec::new())?.folder()?)?.0.unless_damaged();
    read().is_ok_and(|found| found.is_none_or(|file| file.id != id))
}

/// As [`change`], for a job that saves: the file is created if need be, and becomes this folder's.
fn change_at_home(run: &Location, edit: impl Fn(&mut RunFile)) -> Result<RunFile> {
    let directory = run.folder()?;
    directory.create()?;
    let fresh = new_file()?;
    let stored = change(&directory, |stored| {
        let mut file = match stored.unless_damaged()? {
            Some(file) => forked_if_copy(file, run)?,
            None => fresh.clone(),
        };
        make_home(&mut file, run);
        edit(&mut file);
        Ok(Some(file))
    })?;
    Ok(stored.unwrap_or(fresh))
}

/// Durably stores what `edit` makes of the file, unless that is `None`.
fn change(
    directory: &Folder,
    edit: impl Fn(Stored) -> Result<Option<RunFile>>,
) -> Result<Option<RunFile>> {
    for _ in 0..ATTEMPTS {
        let (stored, old) = Stored::read(directory)?;
        let Some(new) = edit(stored)? else { return Ok(None) };
        let bytes = new.encode().map_err(|error| Error::decoding(directory, RUN_FILE, error))?;
        if old.as_ref() == Some(&bytes) || directory.swap(RUN_FILE, old.as_deref(), &bytes)? {
            return directory.sync().map(|()| Some(new));
        }
    }
    Err(Error::already_exists(format!("other processes keep changing {directory}/{RUN_FILE}")))
}
